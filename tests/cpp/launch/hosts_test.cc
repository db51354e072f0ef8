#include "launch/hosts.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "config/support.h"
#include "launch/cores.h"
#include "launch/environment.h"
#include "launch/lines.h"

namespace overspill::launch {
namespace {

constexpr std::string_view kClean = "a slots=2\nme@b.example slots=3\n";
const std::vector<Host> kHosts{{"a", {"0", "1"}}, {"me@b.example", {"0", "1", "2"}}};
const Warn kNoWarning = [](const std::string& text) { ADD_FAILURE() << text; };

std::vector<Host> parse(std::string_view bytes) { return parse_hostfile(bytes, "hosts"); }

std::string refused(std::string_view bytes) {
  return error_of([&] { return parse(bytes); });
}

TEST(Hostfile, ReadsAsPeopleSaveIt) {
  std::string utf16 = "\xFF\xFE";
  for (const char c : kClean) utf16 += {c, '\0'};
  for (const std::string& bytes : Words{
           std::string(kClean),
           utf16,
           "\xEF\xBB\xBF" + std::string(kClean),
           "a slots=2\r\n\r\nme@b.example slots=3",
           "a slots=2\rme@b.example slots=3\r",
           "# caf\xE9\n  a\tSLOTS = 02  # two\nidle slots=0\nme@b.example slots=3 max-slots=8\n",
           "a\xC2\xA0slots=2\nme@b.example slots=3\xC2\xA0\n",
       }) {
    EXPECT_EQ(parse(bytes), kHosts) << bytes;
  }
}

TEST(Hostfile, ErrorsNameTheFileTheLineAndTheCure) {
  for (const char* line : {"b", "b 4", "b:4", "b slots=", "b gpus=4", "b slots=4 c slots=4", "="}) {
    EXPECT_TRUE(mentions(refused(fmt::format("a slots=1\n\n{}\n", line)),
                         {"hosts, line 3", line, "worker-0 slots=4"}));
  }
  for (const char* count : {"-1", "1.5", "4,5", "two", "257", "99999999999"}) {
    EXPECT_TRUE(mentions(refused(fmt::format("a slots={}", count)), {"line 1", count, "256"}));
  }
  EXPECT_TRUE(mentions(refused("a slots=1\nme@A slots=1"), {"line 2", "twice"}));
  EXPECT_TRUE(mentions(refused("$(a) slots=1"), {"line 1", "not a host name"}));
  EXPECT_TRUE(mentions(refused("# none\na slots=0\n"), {"hosts has no host"}));
}

TEST(Hostfile, HasLimits) {
  std::string bytes(kClean);
  bytes.resize(kMaxFileBytes, ' ');
  EXPECT_EQ(parse(bytes), kHosts);
  EXPECT_TRUE(mentions(refused(bytes + " "), {"1 MiB"}));
  bytes.clear();
  for (size_t host = 0; host <= kMaxHosts; ++host) bytes += fmt::format("h{} slots=1\n", host);
  EXPECT_TRUE(mentions(refused(bytes), {"line 4097", "4096 hosts"}));
}

TEST(Filter, KeepsTheHostfilesOrder) {
  using Hosts = std::vector<Host>;
  EXPECT_EQ(filter_hosts(kHosts, Filter::kInclude, "B.example:2, 0@a@b.example:2"),
            (Hosts{kHosts[0], {"me@b.example", {"0", "2"}}}));
  EXPECT_EQ(filter_hosts(kHosts, Filter::kExclude, "a@b.example:1"),
            (Hosts{{"me@b.example", {"0", "2"}}}));
}

TEST(Filter, RefusesWhatIsNotThere) {
  const auto error = [](Filter filter, const char* list) {
    return error_of([&] { return filter_hosts(kHosts, filter, list); });
  };
  EXPECT_TRUE(mentions(error(Filter::kInclude, "b.exmaple"), {"--include", R"(is "b.example")"}));
  EXPECT_TRUE(mentions(error(Filter::kExclude, "a:2"), {"--exclude", R"("2")", "0,1"}));
  EXPECT_TRUE(mentions(error(Filter::kInclude, "a:"), {"no slot after"}));
  EXPECT_TRUE(mentions(error(Filter::kExclude, "a@b.example"), {"leaves no slot"}));
}

TEST(EnvironmentFile, ValuesAreText) {
  EXPECT_EQ(parse_environment_file("# c\r\nA=1=2\r\n\r\nexport B = \"x y\"\nC='$(z)'\nD=\nA=3=4",
                                   "env", kNoWarning),
            (Environment{{"A", "3=4"}, {"B", "x y"}, {"C", "$(z)"}, {"D", ""}}));
  std::string warning;
  EXPECT_EQ(parse_environment_file("P=/x:$P", "env", [&](const auto& text) { warning = text; }),
            (Environment{{"P", "/x:$P"}}));
  EXPECT_TRUE(mentions(warning, {"$ in P", "--venv_script"}));
  for (const char* bytes : {"\nA", "\nA;B=1", "\n1A=1", "\n=1", "\nA=caf\xE9"}) {
    EXPECT_TRUE(mentions(error_of([&] { return parse_environment_file(bytes, "env", kNoWarning); }),
                         {"env, line 2"}));
  }
}

TEST(Cores, AreSharedInEqualRuns) {
  const std::vector<int> cores = parse_core_list("1, 3-5,7");
  EXPECT_EQ(cores_of_rank(cores, 0, 2), (std::vector{1, 3}));
  EXPECT_EQ(cores_of_rank(cores, 1, 2), (std::vector{4, 5}));
  EXPECT_EQ(threads_per_rank("0-7", 3, std::nullopt), 2);
  EXPECT_EQ(threads_per_rank("0-63", 2, 8), 4);
  EXPECT_EQ(threads_per_rank("1000-2999", 4, 4096), 500);
  EXPECT_EQ(threads_per_rank("0", 3), 1);
  EXPECT_TRUE(mentions(error_of([&] { return cores_of_rank(cores, 0, 6); }), {"6 ranks", "5"}));
  for (const char* list : {"a", "3-1", "1,1", "-1", "1-", "0-99999"}) {
    EXPECT_TRUE(mentions(error_of([&] { return parse_core_list(list); }), {"1,3-5"})) << list;
  }
}

// Damaged input is refused with a ConfigError, or gives hosts that can be written and read again.
TEST(Fuzz, HostfilesAndFilters) {
  constexpr std::array kPieces{"slots", "=",        " ",        "\n",         "\r", "#",
                               "@",     ":",        ",",        "-",          "0",  "7",
                               "a",     "\xC2\xA0", "\xFF\xFE", "99999999999"};
  std::mt19937 random(1);
  const auto damaged = [&](std::string text) {
    for (size_t edits = random() % 4; edits > 0; --edits) {
      const size_t at = random() % (text.size() + 1);
      const std::string piece = random() % 4 == 0 ? std::string(1, static_cast<char>(random()))
                                                  : kPieces[random() % kPieces.size()];
      text.replace(at, random() % 4, piece);
    }
    return text;
  };
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    const std::string error = error_of([&] {
      const std::vector<Host> hosts = parse(damaged(std::string(kClean)));
      std::string written;
      for (const Host& host : hosts) {
        written += fmt::format("{} slots={}\n", host.name, host.slots.size());
      }
      EXPECT_EQ(parse(written), hosts);
      const Filter filter = round % 2 == 0 ? Filter::kInclude : Filter::kExclude;
      for (const Host& host : filter_hosts(hosts, filter, damaged("a:1@b.example:0,2"))) {
        EXPECT_FALSE(host.slots.empty());
      }
      return ++accepted;
    });
    EXPECT_EQ(error.find('\n'), std::string::npos) << error;
  }
  EXPECT_GT(accepted, 250);
}

}  // namespace
}  // namespace overspill::launch
