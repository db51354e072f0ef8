#include "dlio/report.h"

#include <cmath>
#include <numeric>

namespace overspill::dlio {
namespace {

Json stages_of(const Layout& layout) {
  const Workload& workload = layout.workload();
  Json stages = Json::array();
  for (uint64_t stage = 0; stage < workload.pipeline; ++stage) {
    const Range layers = layout.layers_of(stage);
    const Range ranks{stage * workload.tensor, workload.tensor};
    stages.push_back({{"stage", stage},
                      {"first_layer", layers.count > 0 ? Json(layers.first) : Json()},
                      {"last_layer", layers.count > 0 ? Json(layers.last()) : Json()},
                      {"first_rank", ranks.first},
                      {"last_rank", ranks.last()}});
  }
  return stages;
}

Json groups_of(const Layout& layout) {
  Json groups = Json::array();
  for (const auto& [ranks, copies, load] : layout.groups()) {
    Json runs = Json::array();
    for (const FileRun& run : layout.runs_of(ranks.first)) {
      runs.push_back({{"first_name", layout.name_of(run.kind, run.layers.first, ranks.first, 1)},
                      {"last_name", layout.name_of(run.kind, run.layers.last(), ranks.first, 1)},
                      {"count", run.layers.count},
                      {"size_bytes", run.size_bytes}});
    }
    groups.push_back({{"first_rank", ranks.first},
                      {"last_rank", ranks.last()},
                      {"copies", copies},
                      {"model_bytes", load.model_bytes},
                      {"optimizer_bytes", load.optimizer_bytes},
                      {"files", load.files},
                      {"first_rank_files", runs}});
  }
  return groups;
}

// As DLIO defines them: the deviation is the population's, and the speed a mean of ratios.
void add_metrics(Json& metric, const std::string& kind, std::vector<double> values, double gib) {
  const auto add = [&](const std::string& name, const char* unit) {
    const auto count = static_cast<double>(values.size());
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    double squares = 0;
    for (const double value : values) squares += (value - mean) * (value - mean);
    metric[kind + name + "_mean_" + unit] = mean;
    metric[kind + name + "_stdev_" + unit] = std::sqrt(squares / count);
  };
  if (values.empty()) return;
  add("_checkpoint_duration", "seconds");
  for (double& value : values) value = gib / value;
  add("_checkpoint_io", "GB_per_second");
}

}  // namespace

Json plan_report(const Layout& layout) {
  const Workload& workload = layout.workload();
  const Load& total = layout.total();
  const std::optional<uint64_t> parameters = layout.parameters();
  return {{"name", workload.name},
          {"layout", workload.old_layout ? "old" : "current"},
          {"dry_run", true},
          {"ranks", layout.ranks()},
          {"tensor_parallelism", workload.tensor},
          {"pipeline_parallelism", workload.pipeline},
          {"data_parallelism", layout.replicas()},
          {"zero_stage", workload.old_layout ? Json() : Json(workload.zero_stage)},
          {"subset", workload.subset_replicas > 0},
          {"parameters", parameters ? Json(*parameters) : Json()},
          {"model_bytes", total.model_bytes},
          {"optimizer_bytes", total.optimizer_bytes},
          {"files", total.files},
          {"stages", stages_of(layout)},
          {"groups", groups_of(layout)},
          {"path", workload.folder.string()},
          {"checkpoints_written", workload.writes},
          {"checkpoints_read", workload.reads},
          {"fsync", workload.fsync},
          {"rank_shift", workload.rank_shift},
          {"metric", {{"checkpoint_size_GB", static_cast<double>(total.bytes()) / kGiB}}},
          {"notes", workload.notes}};
}

Json run_report(const Layout& layout, const Options& options, const Outcome& outcome) {
  Json report = plan_report(layout);
  const double gib = report["metric"]["checkpoint_size_GB"];
  add_metrics(report["metric"], "save", outcome.save_seconds, gib);
  add_metrics(report["metric"], "load", outcome.load_seconds, gib);
  for (const std::string& note : outcome.notes) report["notes"].push_back(note);

  RankTally all;
  Json ranks = Json::array();
  for (const RankTally& rank : outcome.ranks) {
    all.written_bytes += rank.written_bytes;
    all.read_bytes += rank.read_bytes;
    all.device_read_bytes += rank.device_read_bytes;
    ranks.push_back({{"written_bytes", rank.written_bytes},
                     {"save_seconds", rank.save_seconds},
                     {"read_files_of", rank.source},
                     {"read_bytes", rank.read_bytes},
                     {"load_seconds", rank.load_seconds}});
  }
  report.update({{"dry_run", false},
                 {"machines", outcome.machines},
                 {"io_backend", to_string(outcome.backend)},
                 {"threads", outcome.shape.threads},
                 {"depth", outcome.shape.depth},
                 {"block_bytes", outcome.shape.block_bytes},
                 {"direct_io", outcome.direct},
                 {"reads_may_be_cached", outcome.in_memory || !outcome.direct},
                 {"kept", options.keep || layout.workload().writes == 0},
                 {"written_bytes", all.written_bytes},
                 {"read_bytes", all.read_bytes},
                 {"device_read_bytes", all.device_read_bytes},
                 {"save_seconds", outcome.save_seconds},
                 {"load_seconds", outcome.load_seconds},
                 {"per_rank", ranks}});
  return report;
}

}  // namespace overspill::dlio
