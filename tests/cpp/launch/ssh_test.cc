#include "launch/ssh.h"

#include <gtest/gtest.h>

#include "config/support.h"
#include "launch/process.h"

namespace overspill::launch {
namespace {

TEST(Shell, EveryByteStaysText) {
  Words words{"printf", "<%s>", "", "it's", "$(echo a)", "`echo a`", "~", "a\\\nb", "{a,b}"};
  for (int byte = 1; byte < 256; ++byte) words.emplace_back(1, static_cast<char>(byte));
  std::string expected;
  for (size_t at = 2; at < words.size(); ++at) expected += "<" + words[at] + ">";
  EXPECT_EQ(output_of({"sh", "-c", shell_line(words)}), expected);
}

TEST(Ssh, TheUsersOptionsComeFirst) {
  Options options;
  options.launcher = "PDSH";
  options.ssh_port = 2222;
  options.launcher_args = R"(-Cq -i my\ key -o "SetEnv=A='b c'" -lme)";
  const Words command = ssh_command(options, {{"PDSH_SSH_ARGS_APPEND", "-4"}});
  EXPECT_EQ(
      Words(command.begin(), command.begin() + 10),
      (Words{"ssh", "-p", "2222", "-Cq", "-i", "my key", "-o", "SetEnv=A='b c'", "-lme", "-4"}));
  EXPECT_EQ(command.back(), "--");
}

TEST(Ssh, RefusesWhatIsMeantForAnotherLauncher) {
  Options options;
  const auto error = [&] { return error_of([&] { return ssh_command(options, {}); }); };
  for (const char* text : {"-f 32", "-n", "-tt", "--mca", "host", "-o", "''", "-o 'a"}) {
    options.launcher_args = text;
    EXPECT_TRUE(mentions(error(), {"--launcher_args"})) << text;
  }
  options.launcher = "slurm";
  EXPECT_TRUE(mentions(error(), {"slurm", "--no_ssh --node_rank"}));
}

}  // namespace
}  // namespace overspill::launch
