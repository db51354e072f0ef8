#include "dlio/bench.h"

#include <fmt/format.h>

#include "base/checksum.h"
#include "dlio/folder.h"
#include "dlio/presets.h"
#include "dlio/replay.h"
#include "dlio/report.h"
#include "overspill/error.h"

namespace overspill::dlio {
namespace {

constexpr uint64_t kMostLocalRanks = 1024;
constexpr uint64_t kMostThreadsOrDepth = 64;
constexpr uint64_t kLargestBlockBytes = 256 * kMiB;

void check_options(const Options& options) {
  if (options.block_bytes == 0 || options.block_bytes % kIoAlignment != 0 ||
      options.block_bytes > kLargestBlockBytes) {
    throw ConfigError(fmt::format("--block-size is {} bytes. Give a multiple of 4KiB, up to {}.",
                                  options.block_bytes, format_size(kLargestBlockBytes)));
  }
  for (const uint64_t count : {options.threads.value_or(1), options.depth}) {
    if (count >= 1 && count <= kMostThreadsOrDepth) continue;
    throw ConfigError(fmt::format("Give --threads and --depth from 1 to {}.", kMostThreadsOrDepth));
  }
  if (options.folder && options.folder->empty()) throw ConfigError("--path is empty. Give one.");
}

// As in MLPerf's own program, fewer ranks than the whole job's replay their part of it.
void fit_to_preset(Workload& workload, uint64_t ranks, uint64_t whole_ranks) {
  if (ranks >= whole_ranks || workload.subset_replicas > 0) return;
  workload.subset_replicas = divide_up(whole_ranks, workload.tensor * workload.pipeline);
  workload.notes.push_back(
      fmt::format("This is a subset run: the first {} of {} ranks.", ranks, whole_ranks));
}

Layout layout_for(const Options& options, std::optional<uint64_t> ranks, bool speaks) {
  check_options(options);
  const std::optional<Preset> preset = find_preset(options.workload);
  Workload workload =
      read_workload(preset ? preset->workload : read_document(options.workload), options.overrides);
  if (preset) {
    ranks = ranks.value_or(preset->ranks);
    fit_to_preset(workload, *ranks, preset->ranks);
  }
  workload.folder = options.folder.value_or(workload.folder);
  workload.fsync = options.fsync.value_or(workload.fsync);
  if (!options.dry_run && workload.writes == 0 && workload.reads == 0) {
    throw ConfigError(
        "The workload writes and reads no checkpoint. Set checkpoint.num_checkpoints_write.");
  }
  Layout layout(std::move(workload), ranks);
  if (speaks) {
    for (const std::string& note : layout.workload().notes) options.say(note);
  }
  return layout;
}

// Each machine reads its own copy of the file.
void check_same_plan(const Layout& layout, const Options& options, Team& team) {
  Json plan = plan_report(layout);
  for (const char* own : {"path", "notes"}) plan.erase(own);
  const std::string text = value_message({plan, options.dry_run, options.keep});
  const std::vector<Json> sums = team.share(checksum(std::as_bytes(std::span(text))));
  for (size_t rank = 1; rank < sums.size(); ++rank) {
    if (sums[rank] == sums.front()) continue;
    throw ConfigError(fmt::format(
        "Ranks 0 and {} have different workloads. Give all the same file and arguments.", rank));
  }
}

std::optional<Json> run_under_mpirun(const Options& options) {
  const Janitor janitor;  // before MPI starts its threads
  return run_as_mpi_rank([&](Team& team) {
    const uint64_t ranks = options.ranks.value_or(team.size());
    if (ranks != team.size() && !options.dry_run) {
      throw ConfigError(fmt::format("--ranks is {}, but mpirun started {}. Leave --ranks out.",
                                    ranks, team.size()));
    }
    const Layout layout = layout_for(options, ranks, team.rank() == 0);
    check_same_plan(layout, options, team);
    if (options.dry_run) return plan_report(layout);
    return run_report(layout, options, replay(layout, options, team, janitor));
  });
}

}  // namespace

std::optional<Json> run_bench(const Options& options) {
  if (started_by_mpirun()) return run_under_mpirun(options);
  const Layout layout = layout_for(options, options.ranks, /*speaks=*/true);
  if (options.dry_run) return plan_report(layout);
  if (layout.ranks() > kMostLocalRanks) {
    throw ConfigError(fmt::format(
        "{} ranks are too many for one machine, which takes {}. Use mpirun, subset mode or "
        "--dry-run.",
        layout.ranks(), kMostLocalRanks));
  }
  const HeldInterrupts interrupts;
  const Janitor janitor;
  if (layout.workload().writes > 0) {
    // Each rank checks the folder too, but starting a thousand ranks only to be refused is slow.
    const Folder folder(layout, janitor, *options.file_system);
    check_space(layout, std::vector(layout.ranks(), examine_site(folder.existing_part(), true)));
  }
  const auto work = [&](Team& team) {
    const Outcome outcome = replay(layout, options, team, janitor);
    return team.rank() == 0 ? run_report(layout, options, outcome) : Json();
  };
  return run_local_ranks(layout.ranks(), work, interrupts);
}

}  // namespace overspill::dlio
