#include "overspill/plan.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "overspill/drive_trial.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace overspill {
namespace {

void bind_planned_job(nb::module_& module) {
  nb::class_<PlannedWeight>(module, "PlannedWeight")
      .def(nb::init<uint64_t, DType, std::optional<DType>, size_t, bool, bool, bool>(), "count"_a,
           "type"_a, "gradient_type"_a.none(), "moments"_a = 2, "has_8bit_state"_a = false,
           "is_eager"_a = false, "is_in_place"_a = false);
  nb::enum_<UseKind>(module, "UseKind")
      .value("FACTOR", UseKind::kFactor)
      .value("TERM", UseKind::kTerm)
      .value("LOOKUP", UseKind::kLookup);
  nb::class_<PlannedUse>(module, "PlannedUse")
      .def(nb::init<size_t, UseKind, std::optional<size_t>, double>(), "weight"_a, "kind"_a,
           "recomputed_layer"_a.none(), "token_share"_a = 1.0);
  nb::class_<PlannedJob>(module, "PlannedJob")
      .def(nb::init<>())
      .def_rw("weights", &PlannedJob::weights)
      .def_rw("uses", &PlannedJob::uses)
      .def_rw("is_interleaved", &PlannedJob::is_interleaved)
      .def_rw("wished_window_bytes", &PlannedJob::wished_window_bytes)
      .def_rw("tokens", &PlannedJob::tokens)
      .def_rw("accumulation", &PlannedJob::accumulation)
      .def_rw("ranks", &PlannedJob::ranks)
      .def_rw("local_ranks", &PlannedJob::local_ranks)
      .def_rw("memory_bytes", &PlannedJob::memory_bytes)
      .def_rw("on_gpu", &PlannedJob::on_gpu)
      .def_rw("device_window_bytes", &PlannedJob::device_window_bytes)
      .def_rw("device_resident_bytes", &PlannedJob::device_resident_bytes)
      .def_rw("stashed_bytes", &PlannedJob::stashed_bytes);
  nb::class_<PlannedSpeeds>(module, "PlannedSpeeds")
      .def(nb::init<>())
      .def_rw("read_bytes_per_second", &PlannedSpeeds::read_bytes_per_second)
      .def_rw("update_bytes_per_second", &PlannedSpeeds::update_bytes_per_second)
      .def_rw("compute_pace_beside_disk", &PlannedSpeeds::compute_pace_beside_disk)
      .def_rw("disk_pace_beside_compute", &PlannedSpeeds::disk_pace_beside_compute)
      .def_rw("memory_bytes_per_second", &PlannedSpeeds::memory_bytes_per_second)
      .def_rw("network_bytes_per_second", &PlannedSpeeds::network_bytes_per_second)
      .def_rw("link_bytes_per_second", &PlannedSpeeds::link_bytes_per_second)
      .def_rw("gpu_update_bytes_per_second", &PlannedSpeeds::gpu_update_bytes_per_second)
      .def_rw("host_seconds", &PlannedSpeeds::host_seconds)
      .def_rw("forward_seconds", &PlannedSpeeds::forward_seconds)
      .def_rw("backward_seconds", &PlannedSpeeds::backward_seconds)
      .def_rw("forward_seconds_per_token", &PlannedSpeeds::forward_seconds_per_token)
      .def_rw("backward_seconds_per_token", &PlannedSpeeds::backward_seconds_per_token);
}

void bind_drive_trial(nb::module_& module) {
  const auto timing = [](DriveWork work) {
    return [work](DriveTrial& self, double seconds) {
      return self.bytes_per_second(work, Seconds(seconds));
    };
  };
  nb::class_<DriveTrial>(module, "DriveTrial")
      .def(
          "__init__",
          [](DriveTrial* self, std::vector<std::filesystem::path> paths, IoBackend io,
             const IoTuning& tuning, uint64_t most_bytes) {
            new (self) DriveTrial({std::move(paths), most_bytes, Seconds(3), io, tuning, {}});
          },
          "paths"_a, "io"_a, "tuning"_a, "most_bytes"_a, ReleaseGil())
      .def("time_reads", timing(DriveWork::kReads), "seconds"_a, ReleaseGil())
      .def("time_updates", timing(DriveWork::kUpdates), "seconds"_a, ReleaseGil())
      .def("notes", &DriveTrial::notes);
}

}  // namespace

void bind_plan(nb::module_& module) {
  bind_planned_job(module);
  bind_drive_trial(module);
  nb::class_<PassTraffic>(module, "PassTraffic")
      .def_ro("read_bytes", &PassTraffic::read_bytes)
      .def_ro("written_bytes", &PassTraffic::written_bytes)
      .def_ro("uploaded_bytes", &PassTraffic::uploaded_bytes)
      .def_ro("downloaded_bytes", &PassTraffic::downloaded_bytes)
      .def_ro("sent_bytes", &PassTraffic::sent_bytes);
  nb::class_<StorePlan>(module, "StorePlan")
      .def_ro("state_bytes", &StorePlan::state_bytes)
      .def_ro("disk_bytes", &StorePlan::disk_bytes)
      .def_ro("stash_bytes", &StorePlan::stash_bytes)
      .def_ro("gpu_bytes", &StorePlan::gpu_bytes)
      .def_ro("host_update_bytes", &StorePlan::host_update_bytes)
      .def_ro("capacity", &StorePlan::capacity)
      .def_ro("step", &StorePlan::step);
  nb::class_<TimePlan>(module, "TimePlan")
      .def_ro("step_seconds", &TimePlan::step_seconds)
      .def_ro("disk_seconds", &TimePlan::disk_seconds)
      .def_ro("compute_seconds", &TimePlan::compute_seconds)
      .def_ro("network_seconds", &TimePlan::network_seconds)
      .def_ro("link_seconds", &TimePlan::link_seconds)
      .def_ro("host_seconds", &TimePlan::host_seconds)
      .def_ro("gpu_seconds", &TimePlan::gpu_seconds)
      .def_ro("tokens_to_hide_disk", &TimePlan::tokens_to_hide_disk)
      .def_ro("micro_batches_to_hide_disk", &TimePlan::micro_batches_to_hide_disk)
      .def_ro("written_bytes_per_day", &TimePlan::written_bytes_per_day);
  module.attr("MOST_INTERLEAVED") = kMostInterleaved;
  module.def("least_memory_bytes", &least_memory_bytes, "job"_a);
  module.def("memory_bytes_to_hold_all", &memory_bytes_to_hold_all, "job"_a);
  module.def("plan_store", &plan_store, "job"_a, "with_traffic"_a = true);
  module.def("plan_time", &plan_time, "job"_a, "store"_a, "speeds"_a);
}

}  // namespace overspill
