// The `overspill` program: picks the subcommand, and turns errors into the exit status.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include "base/spelling.h"
#include "cli/external.h"
#include "cli/flags.h"
#include "overspill/error.h"

namespace overspill::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

struct PythonCommand {
  const char* name;
  const char* summary;
};

// The Python package installs each of these as overspill-NAME.
constexpr std::array kPythonCommands{
    PythonCommand{"finetune", "Fine-tune a Hugging Face model on a text or JSONL file"},
    PythonCommand{"plan", "Work out the RAM, disk, step time and drive wear of a run"},
    PythonCommand{"launch", "Start a script on several GPUs or hosts, with DeepSpeed's flags"},
    PythonCommand{"run", "Run a program that was written for DeepSpeed, unchanged"},
};

// Returns only if `name` is built into this program. Any other subcommand gets its arguments
// unparsed, --help included.
void hand_over_unless_native(const CLI::App& app, const std::string& name,
                             std::span<char*> arguments) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  const std::string_view action = arguments.empty() ? "" : arguments[0];
  const bool converts = name == "checkpoint" && (action == "export" || action == "import");
  const bool python =
      converts || std::ranges::count(kPythonCommands, name, &PythonCommand::name) > 0;
  if (!python && std::ranges::count(names, name) > 0) return;
  run_external(name, arguments);
  if (python) {
    throw Error(
        fmt::format("overspill-{} is neither beside this program nor on PATH. Install Overspill's "
                    "Python package.",
                    name));
  }
  const auto distance = [&](const std::string& known) { return edit_distance(name, known); };
  throw ConfigError(
      fmt::format(R"("{}" is not a subcommand. The nearest is "{}"; --help lists them all.)", name,
                  std::ranges::min(names, {}, distance)));
}

int run(std::span<char*> argv) {
  CLI::App app("Train PyTorch models that do not fit in memory, from SSDs.", "overspill");
  app.set_version_flag("--version", "overspill " OVERSPILL_VERSION);
  app.footer("Run `overspill SUBCOMMAND --help` for the flags of each.");
  for (const auto& [name, summary] : kPythonCommands) {
    app.add_subcommand(name, summary)->callback([] {
      throw ConfigError("The subcommand must be the first argument.");
    });
  }
  add_checkpoint(app);
  add_doctor(app);
  add_tune(app);
  add_bench(app);

  if (argv.size() > 1 && argv[1][0] != '-') hand_over_unless_native(app, argv[1], argv.subspan(2));
  try {
    app.parse(static_cast<int>(argv.size()), argv.data());
  } catch (const CLI::RuntimeError& reported) {
    return reported.get_exit_code();
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) == 0) return 0;
    emit_json_error(argv, error.what());
    return kBadInput;
  }
  if (!app.get_subcommands().empty()) return 0;
  fmt::print(stderr, "{}", app.help());
  return kBadInput;
}

int report(std::span<char*> argv, const std::exception& error, int status) {
  emit_json_error(argv, error.what());
  fmt::print(stderr, "overspill: error: {}\n", error.what());
  return status;
}

}  // namespace
}  // namespace overspill::cli

int main(int argc, char** argv) {
  namespace cli = overspill::cli;
  const std::span arguments(argv, static_cast<size_t>(argc));
  try {
    const int status = cli::run(arguments);
    cli::finish_output();
    return status;
  } catch (const overspill::ConfigError& error) {
    return cli::report(arguments, error, cli::kBadInput);
  } catch (const std::exception& error) {
    return cli::report(arguments, error, cli::kFailed);
  }
}
