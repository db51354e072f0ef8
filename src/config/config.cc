#include "overspill/config.h"

#include <cmath>
#include <utility>

#include "config/readers.h"

namespace overspill {
namespace {

double read_clipping(Settings& settings) {
  const Setting limit = settings.take("gradient_clipping");
  if (!limit.written() || limit.is_auto()) return Config().gradient_clipping;
  // Unlike other keys, it may not be null: that could mean off, or the default, which is on.
  const std::optional<double> number = limit.value().number();
  if (!number) limit.expected("a number, or 0 for no clipping");
  return *number > 0 && std::isfinite(*number) ? *number : 0;
}

std::optional<int64_t> read_steps_per_print(Settings& settings) {
  constexpr double kNever = 1e15;  // accelerate writes infinity
  const Setting steps = settings.take("steps_per_print");
  if (!steps.is_set()) return std::nullopt;
  const std::optional<double> number = steps.value().number();
  if (number && (*number <= 0 || *number >= kNever)) return std::nullopt;
  return steps.integer(1);
}

std::optional<double> read_rank_timeout(Settings& settings) {
  const Setting timeout = settings.take("overspill.rank_timeout");
  if (!timeout.is_set()) return std::nullopt;
  const std::optional<double> seconds = timeout.value().number();
  if (!seconds || !std::isfinite(*seconds) || *seconds <= 0) {
    timeout.expected("a number of seconds above 0");
  }
  return seconds;
}

Config build(std::vector<std::shared_ptr<const ConfigDocument>> documents, ConfigDocument last) {
  Config config;
  config.documents = std::move(documents);
  config.documents.push_back(std::make_shared<const ConfigDocument>(std::move(last)));
  Settings settings;
  for (const auto& document : config.documents) settings.add(*document);

  read_storage(settings, config);
  config.rank_timeout_seconds = read_rank_timeout(settings);
  read_precision(settings, config);
  config.batch = read_batch(settings);
  config.gradient_clipping = read_clipping(settings);
  config.managed_gradient_accumulation =
      settings.take("managed_gradient_accumulation").flag().value_or(true);
  config.dataloader_drop_last = settings.take("dataloader_drop_last").flag().value_or(false);
  config.steps_per_print = read_steps_per_print(settings);
  config.optimizer = read_optimizer(settings);
  config.schedule = read_schedule(settings);
  settings.refuse_unknown_keys();

  config.warnings = settings.warnings();
  config.needless_note = settings.needless_note();
  return config;
}

}  // namespace

Config read_config(const std::filesystem::path& file) { return build({}, read_document(file)); }

Config config_from_json(std::string_view json) {
  return build({}, parse_document(json, "config", /*has_lines=*/false));
}

Config with_overrides(const Config& base, std::string_view json) {
  return build(base.documents, parse_document(json, "overrides", /*has_lines=*/false));
}

}  // namespace overspill
