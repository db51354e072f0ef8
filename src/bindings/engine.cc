#include "overspill/engine.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/checksum.h"
#include "base/clock.h"
#include "base/process_memory.h"
#include "bindings/bindings.h"
#include "overspill/config.h"
#include "overspill/file_source.h"
#include "overspill/mirror.h"
#include "overspill/stash.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace overspill {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::device::cpu>;

using AccessTuple =
    std::tuple<const TensorHandle*, AccessMode, std::vector<std::pair<uint64_t, uint64_t>>>;

struct SourceFileHandle {
  std::shared_ptr<const SourceFile> file;
};
using RunTuple = std::tuple<const SourceFileHandle*, uint64_t, uint64_t>;

TensorHandle create_weight(Engine& engine, DType type, uint64_t count,
                           const std::vector<RunTuple>& tuples) {
  if (tuples.empty()) return {engine.create_weight(type, count)};
  std::vector<FileRun> runs;
  runs.reserve(tuples.size());
  for (const auto& [handle, offset_bytes, size_bytes] : tuples) {
    runs.push_back({handle->file, offset_bytes, size_bytes});
  }
  auto source = std::make_shared<FileSource>(std::move(runs));
  if (source->size_bytes() != plain_format(type).size_bytes(count)) {
    throw Error("A weight's runs of bytes do not add up to its size.");
  }
  return {engine.create_weight(type, count, std::move(source))};
}

TensorRef unwrap(const TensorHandle* handle) {
  return handle != nullptr ? handle->tensor : nullptr;
}

// The array keeps its owner alive.
template <typename Owner>
Bytes bytes_of(nb::pointer_and_handle<Owner> owner) {
  return Bytes(owner.p->data(), {owner.p->size_bytes()}, owner.h);
}

std::vector<std::unique_ptr<Lease>> acquire(Engine& engine, const std::vector<AccessTuple>& tuples,
                                            bool in_order) {
  std::vector<Access> accesses;
  for (const auto& [handle, mode, ranges] : tuples) {
    Access& access = accesses.emplace_back(Access{unwrap(handle), mode, {}});
    for (const auto& [begin, end] : ranges) access.ranges.push_back({begin, end});
  }
  return engine.acquire(accesses, in_order);
}

void defer_update(Engine& engine, const UpdateRule& rule, const TensorHandle& weight,
                  const TensorHandle* remainder, const TensorHandle& gradient,
                  const std::vector<const TensorHandle*>& moments) {
  UpdateTensors tensors{weight.tensor, unwrap(remainder), gradient.tensor, {}};
  for (const TensorHandle* moment : moments) tensors.moments.push_back(unwrap(moment));
  engine.defer_update(rule, tensors);
}

nb::dict stats(const Engine& engine) {
  const EngineStats stats = engine.stats();
  nb::dict result;
  result["bytes_read"] = stats.bytes_read;
  result["bytes_written"] = stats.bytes_written;
  result["io_wait_seconds"] = stats.io_wait_seconds;
  result["peak_memory_bytes"] = stats.peak_memory_bytes;
  result["resident_bytes"] = stats.resident_bytes;
  result["disk_bytes"] = stats.disk_bytes;
  result["prefetch_hits"] = stats.prefetch_hits;
  result["prefetch_misses"] = stats.prefetch_misses;
  result["wasted_read_bytes"] = stats.wasted_read_bytes;
  result["pending_tasks"] = stats.pending_tasks;
  result["io_backend"] = to_string(stats.io_backend);
  result["io_block_bytes"] = stats.io_tuning.block_bytes;
  result["io_depth"] = stats.io_tuning.depth;
  result["io_threads"] = stats.io_tuning.threads;
  result["direct_io"] = stats.direct_io;
  const MeterStats pace = engine.meter().stats();
  result["update_wait_seconds"] = pace.update_wait_seconds;
  result["io_busy_seconds"] = pace.io_busy_seconds;
  result["flops"] = pace.flops;
  result["steps"] = pace.steps;
  result["io_wait_share"] = pace.io_wait_share;
  result["tflops"] = pace.tflops;
  result["tokens_per_step"] = pace.tokens_per_step;
  nb::list drives;
  for (const DriveStats& drive : stats.drives) {
    nb::dict entry;
    entry["path"] = nb::str(nb::cast(drive.path));
    entry["stored_bytes"] = drive.stored_bytes;
    entry["bytes_per_second"] = drive.bytes_per_second;
    drives.append(entry);
  }
  result["drives"] = drives;
  return result;
}

void bind_handles(nb::module_& module) {
  nb::enum_<AccessMode>(module, "AccessMode")
      .value("READ", AccessMode::kRead)
      .value("MODIFY", AccessMode::kModify)
      .value("OVERWRITE", AccessMode::kOverwrite);

  nb::class_<TensorHandle>(module, "Tensor")
      .def_prop_ro("type", [](const TensorHandle& self) { return self.tensor->type(); })
      .def_prop_ro("size_bytes", [](const TensorHandle& self) { return self.tensor->size_bytes(); })
      .def_prop_ro("chunk_bytes",
                   [](const TensorHandle& self) { return self.tensor->chunk_bytes(); });

  nb::class_<Lease>(module, "Lease").def("bytes", &bytes_of<Lease>).def("commit", &Lease::commit);

  nb::class_<Mirror>(module, "Mirror")
      .def(
          "__init__",
          [](Mirror* self, const Engine& engine, const TensorHandle& handle) {
            new (self) Mirror(engine, handle.tensor);
          },
          "engine"_a, "tensor"_a)
      .def(nb::init<Engine, uint64_t>(), "engine"_a, "size_bytes"_a)
      .def_prop_ro("address",
                   [](const Mirror& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def("bytes", &bytes_of<Mirror>)
      .def("fill", nb::overload_cast<>(&Mirror::fill), ReleaseGil())
      .def(
          "fill",
          [](Mirror& self, const Memory& values, uint64_t offset_bytes) {
            self.fill(span_of(values), offset_bytes);
          },
          "values"_a.noconvert(), "offset_bytes"_a = 0, ReleaseGil())
      .def("changed", &Mirror::changed, ReleaseGil());
}

void bind_source_file(nb::module_& module) {
  using Handle = SourceFileHandle;
  nb::class_<Handle>(module, "SourceFile")
      .def(
          "__init__",
          [](Handle* self, const std::filesystem::path& path) {
            new (self) Handle{std::make_shared<SourceFile>(path)};
          },
          "path"_a)
      .def_prop_ro("name", [](const Handle& self) { return readable(self.file->file().name()); })
      .def_prop_ro("size_bytes", [](const Handle& self) { return self.file->size_bytes(); })
      .def_prop_ro("modified_nanoseconds",
                   [](const Handle& self) { return self.file->modified_nanoseconds(); })
      .def(
          "is_as_good_as",
          [](const Handle& self, const std::vector<std::filesystem::path>& folders) {
            return self.file->is_as_good_as(folders);
          },
          "folders"_a)
      .def(
          "read",
          [](const Handle& self, uint64_t offset_bytes, const Memory& target) {
            self.file->read(offset_bytes, span_of(target));
          },
          "offset_bytes"_a, "target"_a.noconvert(), ReleaseGil());
}

void bind_stash(nb::module_& module) {
  nb::class_<Stash>(module, "Stash")
      .def(
          "__init__",
          [](Stash* self, const Engine& engine, const Memory& data, uint64_t rank) {
            const nb::gil_scoped_release released;
            new (self) Stash(engine, span_of(data), rank);
          },
          "engine"_a, "data"_a.noconvert(), "rank"_a = 0)
      .def(nb::init<Engine, uint64_t, uint64_t, uint64_t>(), "engine"_a, "size_bytes"_a,
           "most_piece_bytes"_a, "rank"_a = 0, ReleaseGil())
      .def_prop_ro("pieces",
                   [](const Stash& self) {
                     std::vector<TensorHandle> handles;
                     for (const TensorRef& piece : self.pieces()) handles.push_back({piece});
                     return handles;
                   })
      .def("begin_reading", &Stash::begin_reading, ReleaseGil())
      .def(
          "read", [](Stash& self, const Memory& target) { self.read(span_of(target)); },
          "target"_a.noconvert(), ReleaseGil());
}

void bind_meter(nb::module_& module) {
  nb::class_<Meter>(module, "Meter")
      .def("write_timeline", &Meter::write_timeline, "file"_a)
      .def("count_product", &Meter::count_product, "flops"_a, "rows"_a)
      .def("expect_product", &Meter::expect_product, "flops"_a, "rows"_a)
      .def("begin_backward", &Meter::begin_backward)
      .def("end_backward", &Meter::end_backward)
      .def("draw_gpu_wait", &Meter::draw_gpu_wait, "cause"_a, "seconds_ago"_a, "seconds"_a)
      .def_prop_ro("wait_seconds",
                   [](const Meter& self) {
                     const MeterStats stats = self.stats();
                     return std::pair(stats.io_wait_seconds, stats.update_wait_seconds);
                   })
      .def("flush_timeline", &Meter::flush_timeline)
      .def("disk_became_the_limit", &Meter::disk_became_the_limit)
      .def("written_in_last_step", &Meter::written_in_last_step)
      .def("describe_limit", &Meter::describe_limit, "flops_per_second"_a, "micro_batches"_a = 1);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_handles(module);
  bind_source_file(module);
  bind_stash(module);
  bind_meter(module);
  module.def("check_budget", &check_budget, "memory_bytes"_a, "largest_tensor_bytes"_a,
             "local_ranks"_a = 1, "cache_bytes"_a = 0);
  module.def(
      "checksum", [](const Memory& data) { return checksum(span_of(data)); }, "data"_a.noconvert(),
      ReleaseGil());

  nb::class_<IoTuning>(module, "IoTuning")
      .def(nb::init<>())
      .def_rw("block_bytes", &IoTuning::block_bytes)
      .def_rw("depth", &IoTuning::depth)
      .def_rw("threads", &IoTuning::threads);

  module.def("allocated_bytes", &allocated_bytes);
  module.def("share_heaps", &share_heaps);
  module.def("shrink_thread_heap", &shrink_thread_heap);
  nb::class_<Capacity>(module, "Capacity")
      .def_ro("window_bytes", &Capacity::window_bytes)
      .def_ro("resident_bytes", &Capacity::resident_bytes)
      .def_ro("spare_bytes", &Capacity::spare_bytes);

  nb::class_<Engine>(module, "Engine")
      .def(
          "__init__",
          [](Engine* self, uint64_t memory_bytes, std::vector<std::filesystem::path> paths,
             IoBackend io, size_t local_ranks, nb::handle end_a_copy, const IoTuning& io_tuning,
             double space_timeout_seconds, std::pair<double, double> simulated_rates) {
            EngineOptions options;
            options.memory_bytes = memory_bytes;
            options.paths = std::move(paths);
            options.io = io;
            options.io_tuning = io_tuning;
            options.check_interrupt = run_signal_handlers;
            options.warn = log_warning;
            options.space_timeout = std::chrono::duration_cast<std::chrono::milliseconds>(
                std::chrono::duration<double>(space_timeout_seconds));
            options.spare_memory_bytes = [] {
              const auto limits = memory_limits();
              return limits ? limits->default_budget_bytes() : 0;
            };
            options.local_ranks = local_ranks;
            options.simulated_rates = {simulated_rates.first, simulated_rates.second};
            if (!end_a_copy.is_none()) {
              options.end_a_copy = [end_a_copy] {
                const nb::gil_scoped_acquire gil;
                return nb::cast<bool>(end_a_copy());
              };
            }
            new (self) Engine(options);
          },
          "memory_bytes"_a, "paths"_a, "io"_a, "local_ranks"_a = 1, "end_a_copy"_a = nb::none(),
          "io_tuning"_a = IoTuning(),
          "space_timeout_seconds"_a = to_seconds(EngineOptions().space_timeout),
          "simulated_rates"_a = std::pair(0.0, 0.0),
          "`end_a_copy` is borrowed, and must outlive the engine's tensors.")
      .def("notes", &Engine::notes)
      .def("expect", &Engine::expect, "largest_tensor_bytes"_a, "new_bytes"_a,
           "new_state_bytes"_a = 0, "new_borrowed_bytes"_a = 0, ReleaseGil())
      .def(
          "expect_writes",
          [](Engine& self, const TensorHandle& handle) { self.expect_writes(handle.tensor); },
          "tensor"_a)
      .def(
          "prefetch",
          [](Engine& self, const TensorHandle& handle) { self.prefetch(handle.tensor); },
          "tensor"_a)
      .def("set_aside", &Engine::set_aside, "largest_tensor_bytes"_a, "cache_bytes"_a, ReleaseGil())
      .def("capacity", &Engine::capacity)
      .def("widen_window", &Engine::widen_window, "window_bytes"_a, ReleaseGil())
      .def("begin_hold", &Engine::begin_hold, ReleaseGil())
      .def("end_hold", &Engine::end_hold, ReleaseGil())
      .def_prop_ro("arena",
                   [](const Engine& self) {
                     return std::pair(reinterpret_cast<uintptr_t>(self.arena().data()),
                                      self.arena().size());
                   })
      .def("throw_if_failed", &Engine::throw_if_failed, ReleaseGil())
      .def_prop_ro("meter", &Engine::meter)
      .def("create_weight", &create_weight, "type"_a, "count"_a, "runs"_a = std::vector<RunTuple>(),
           ReleaseGil())
      .def(
          "create_state",
          [](Engine& self, DType type, uint64_t count) {
            return TensorHandle{self.create_state(type, count)};
          },
          "type"_a, "count"_a, ReleaseGil())
      .def(
          "create_coded",
          [](Engine& self, const Format& format, uint64_t count) {
            return TensorHandle{self.create_state(format, count)};
          },
          "format"_a, "count"_a, ReleaseGil())
      .def(
          "create_gradient",
          [](Engine& self, const TensorHandle& weight, DType type, uint64_t count) {
            return TensorHandle{self.create_gradient(weight.tensor, type, count)};
          },
          "weight"_a, "type"_a, "count"_a, ReleaseGil())
      .def("acquire", &acquire, "accesses"_a, "in_order"_a = true, ReleaseGil())
      .def("defer_update", &defer_update, "rule"_a, "weight"_a, "remainder"_a.none(), "gradient"_a,
           "moments"_a, ReleaseGil())
      .def(
          "finish_update",
          [](Engine& self, const TensorHandle& handle) { self.finish_update(handle.tensor); },
          "tensor"_a, ReleaseGil())
      .def(
          "is_loaded",
          [](const Engine& self, const TensorHandle& handle) {
            return self.is_loaded(handle.tensor);
          },
          "tensor"_a)
      .def("read_ahead", &Engine::read_ahead)
      .def("end_step", &Engine::end_step, ReleaseGil())
      .def("set_extra_heap_slack", &Engine::set_extra_heap_slack, "size_bytes"_a)
      .def("trim_heap", &Engine::trim_heap, ReleaseGil())
      .def(
          "sum_of_squares",
          [](Engine& self, const TensorHandle& handle) {
            return self.sum_of_squares(handle.tensor);
          },
          "tensor"_a, ReleaseGil())
      .def("synchronize", &Engine::synchronize, ReleaseGil())
      .def("stats", &stats);
}

}  // namespace overspill
