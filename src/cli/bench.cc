// `overspill bench io` and `overspill bench checkpoint`.
#include "dlio/bench.h"

#include <fmt/format.h>

#include <memory>

#include "cli/flags.h"
#include "dlio/presets.h"
#include "dlio/report.h"
#include "overspill/io_bench.h"

namespace overspill::cli {
namespace {

struct BenchFlags {
  IoBenchOptions options;
  std::vector<std::string> paths;
  std::string size = "1GiB";
  std::string block_size = "4MiB";
  bool json = false;
};

void print_json(const IoBenchOptions& options, const IoBenchResult& result) {
  Json drives = Json::array();
  for (const DriveStats& drive : result.drives) {
    drives.push_back({{"path", drive.path.string()},
                      {"stored_bytes", drive.stored_bytes},
                      {"bytes_per_second", or_null(drive.bytes_per_second)}});
  }
  const Json report{{"read_bytes_per_second", result.read_bytes_per_second},
                    {"write_bytes_per_second", result.write_bytes_per_second},
                    {"mixed_bytes_per_second", result.mixed_bytes_per_second},
                    {"size_bytes", result.size_bytes},
                    {"block_bytes", options.block_bytes},
                    {"threads", options.threads},
                    {"depth", options.depth},
                    {"io_backend", to_string(result.io_backend)},
                    {"direct_io", result.direct_io},
                    {"drives", drives}};
  emit_json(report);
}

void print_table(const IoBenchOptions& options, const IoBenchResult& result) {
  for (const DriveStats& drive : result.drives) {
    fmt::print("{} in {}\n", format_size(drive.stored_bytes), drive.path.string());
  }
  fmt::print("{}, {} I/O, blocks of {}, {} threads of depth {}\n\n", to_string(result.io_backend),
             result.direct_io ? "direct" : "buffered", format_size(options.block_bytes),
             options.threads, options.depth);
  const auto row = [](const char* name, double bytes_per_second, const char* meaning) {
    fmt::print("{:<5} {:8.1f} MB/s  {}\n", name, bytes_per_second / 1e6, meaning);
  };
  row("write", result.write_bytes_per_second, "a new file, flush included");
  row("read", result.read_bytes_per_second, "verified");
  row("mixed", result.mixed_bytes_per_second, "read plus overwritten, flush included");
}

void run(const BenchFlags& flags) {
  IoBenchOptions options = flags.options;
  options.size_bytes = size_flag("--size", flags.size);
  options.block_bytes = size_flag("--block-size", flags.block_size);
  options.paths = existing_folders(flags.paths);
  const IoBenchResult result = run_io_bench(options);
  for (const std::string& note : result.notes) fmt::print(stderr, "overspill: {}\n", note);
  flags.json ? print_json(options, result) : print_table(options, result);
}

struct ReplayFlags {
  dlio::Options options;
  std::string workload;
  std::optional<std::string> block_size;
  bool json = false;
};

void run_replay(const ReplayFlags& flags) {
  dlio::Options options = flags.options;
  options.workload = flags.workload;
  if (flags.block_size) options.block_bytes = size_flag("--block-size", *flags.block_size);
  options.say = [](const std::string& line) { fmt::print(stderr, "overspill: {}\n", line); };
  const std::optional<dlio::Json> report = dlio::run_bench(options);
  if (!report) return;
  flags.json ? emit_json(*report) : fmt::print("{}", dlio::format_report(*report));
}

// CLI11 alone would take an empty value for none, -1 for 2^64 - 1, and 010 for 8.
std::string decimal_count(std::string& text) {
  if (text.empty() || text.size() > 18 || text.find_first_not_of("0123456789") != text.npos) {
    return fmt::format("\"{}\" is not a count", text);
  }
  text = std::to_string(std::stoull(text));
  return "";
}

template <typename Count>
CLI::Option* add_count(CLI::App& command, const char* name, Count& count, const char* help) {
  return command.add_option(name, count, help)
      ->transform(CLI::Validator(decimal_count, ""))
      ->type_name("N");
}

void add_bench_checkpoint(CLI::App& bench) {
  CLI::App* command = bench.add_subcommand(
      "checkpoint", "Write and read back the checkpoints of a DLIO workload, with no GPU");
  command->footer("For several machines: mpirun -np N overspill bench checkpoint WORKLOAD ...");
  const auto flags = std::make_shared<ReplayFlags>();
  dlio::Options& options = flags->options;
  command
      ->add_option("workload", flags->workload,
                   "A DLIO workload in either key layout, or MLPerf's " + dlio::preset_names())
      ->type_name("FILE|NAME")
      ->required();
  command
      ->add_option("overrides", options.overrides,
                   "Such as model.num_layers=4, or ++workload.model.layer_parameters=[1024,4096]")
      ->type_name("KEY=VALUE");
  add_count(*command, "--ranks", options.ranks,
            "Processes on this machine (default: MLPerf's, or tensor times pipeline parallelism)");
  command->add_flag("--dry-run", options.dry_run, "Print who writes what, and write nothing");
  command
      ->add_option_function<std::string>(
          "--path", [flags](const std::string& path) { flags->options.folder = path; },
          "The folder to write in (default: checkpoint.checkpoint_folder)")
      ->type_name("DIR");
  command->add_flag_function(
      "--fsync,!--no-fsync", [flags](int64_t count) { flags->options.fsync = count > 0; },
      "Sync files and folders before the clock stops (default: checkpoint.fsync)");
  command->add_flag("--keep", options.keep, "Leave the files, for a later run that only reads");
  command->add_option("--block-size", flags->block_size, "One request")
      ->type_name("SIZE")
      ->default_str(format_size(options.block_bytes));
  add_count(*command, "--threads", options.threads,
            "For each rank (default: 2 to 8, by the rank count)");
  add_count(*command, "--depth", options.depth, "Requests in flight for each thread")
      ->capture_default_str();
  add_backend_flag(*command, options.io, "The back end");
  command->add_flag("--json", flags->json, "Print one JSON object");
  command->callback([flags] { run_replay(*flags); });
}

}  // namespace

void add_bench(CLI::App& app) {
  CLI::App* bench = app.add_subcommand("bench", "Measure the drives")->require_subcommand(1);
  CLI::App* io = bench->add_subcommand(
      "io", "Write random data past the page cache, read it back, then do both at once");
  const auto flags = std::make_shared<BenchFlags>();
  io->option_defaults()->always_capture_default();
  add_path_flag(*io, flags->paths);
  io->add_option("--size", flags->size, "The data in all; make it larger than the drive's cache")
      ->type_name("SIZE");
  io->add_option("--block-size", flags->block_size, "One request")->type_name("SIZE");
  add_count(*io, "--threads", flags->options.threads, "Threads that read and write");
  add_count(*io, "--depth", flags->options.depth, "Requests in flight for each thread");
  add_backend_flag(*io, flags->options.io, "The back end");
  io->add_flag("--json", flags->json, "Print one JSON object");
  io->callback([flags] { run(*flags); });
  add_bench_checkpoint(*bench);
}

}  // namespace overspill::cli
