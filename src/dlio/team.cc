#include "dlio/team.h"

#include <fmt/format.h>

#include "overspill/error.h"

namespace overspill::dlio {
namespace {

// A message's first byte.
constexpr char kValueMark = 'v';
constexpr char kBadInputMark = 'i';
constexpr char kFailureMark = 'f';

}  // namespace

std::string value_message(const Json& value) {
  return kValueMark + value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string error_message(const std::exception& error, uint64_t rank, uint64_t ranks) {
  if (dynamic_cast<const ConfigError*>(&error) != nullptr) {
    return kBadInputMark + std::string(error.what());
  }
  return kFailureMark + (ranks > 1 ? fmt::format("Rank {}: ", rank) : "") + error.what();
}

Json open_message(const std::string& message) {
  const std::string body = message.substr(1);
  if (message.front() == kBadInputMark) throw ConfigError(body);
  if (message.front() == kFailureMark) throw RankError(body);
  return Json::parse(body);
}

}  // namespace overspill::dlio
