#include "overspill/config.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <iterator>

#include "bindings/bindings.h"

namespace overspill {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

auto named(std::optional<DType> Config::* member) {
  return [member](const Config& config) -> std::optional<std::string_view> {
    const std::optional<DType> type = config.*member;
    return type ? std::optional(dtype_name(*type)) : std::nullopt;
  };
}

// Messages name the config's file, whose name need not be UTF-8.
auto messages(std::vector<std::string> Config::* member) {
  return [member](const Config& config) {
    std::vector<nb::str> texts;
    std::ranges::transform(config.*member, std::back_inserter(texts), readable);
    return texts;
  };
}

void bind_scalars(nb::module_& module) {
  nb::class_<LossScaleConfig>(module, "LossScaleConfig")
      .def_ro("dynamic", &LossScaleConfig::dynamic);
  nb::class_<LossScaler>(module, "LossScaler")
      .def(nb::init<const LossScaleConfig&>(), "config"_a)
      .def("update", &LossScaler::update, "overflow"_a)
      .def_rw("scale", &LossScaler::scale)
      .def_rw("hysteresis_left", &LossScaler::hysteresis_left)
      .def_rw("clean_updates", &LossScaler::clean_updates);
  module.def("clip_factor", &clip_factor, "norm"_a, "limit"_a);

  const nb::class_<ScheduleConfig> schedule_config(module, "ScheduleConfig");
  nb::class_<Schedule>(module, "Schedule")
      .def(nb::init<ScheduleConfig, const std::vector<double>&, std::optional<int64_t>>(),
           "config"_a, "base_lrs"_a, "total_steps"_a = nb::none())
      .def("rates", &Schedule::rates, "update"_a)
      .def("betas", &Schedule::betas, "update"_a);
}

void bind_parts(nb::module_& module) {
  nb::enum_<IoBackend>(module, "IoBackend")
      .value("AUTO", IoBackend::kAuto)
      .value("URING", IoBackend::kUring)
      .value("AIO", IoBackend::kAio)
      .value("THREADS", IoBackend::kThreads);
  nb::class_<BatchSizes>(module, "BatchSizes")
      .def_ro("total", &BatchSizes::total)
      .def_ro("micro", &BatchSizes::micro)
      .def_ro("accumulation", &BatchSizes::accumulation);
  nb::class_<ConfigArgument>(module, "ConfigArgument")
      .def(nb::init<std::string, std::string, std::string, bool, bool>(), "key"_a, "json"_a,
           "name"_a, "must_match"_a, "supplies"_a);
  // The rule is copied, so that a caller's edits never reach the config.
  nb::class_<OptimizerConfig>(module, "OptimizerConfig")
      .def_prop_ro("rule", [](const OptimizerConfig& config) { return config.rule; })
      .def_ro("name", &OptimizerConfig::name)
      .def_ro("options", &OptimizerConfig::options)
      .def_ro("lr_given", &OptimizerConfig::lr_given)
      .def_ro("spares_biases_and_norms", &OptimizerConfig::spares_biases_and_norms);
}

}  // namespace

void bind_config(nb::module_& module) {
  bind_scalars(module);
  bind_parts(module);
  nb::class_<Config>(module, "Config")
      .def_ro("memory_bytes", &Config::memory_bytes)
      .def_ro("paths", &Config::paths)
      .def_ro("io", &Config::io)
      .def_ro("io_block_bytes", &Config::io_block_bytes)
      .def_ro("io_depth", &Config::io_depth)
      .def_ro("io_threads", &Config::io_threads)
      .def_ro("activations_on_disk", &Config::activations_on_disk)
      .def_ro("has_8bit_state", &Config::has_8bit_state)
      .def_ro("interleaves", &Config::interleaves)
      .def_ro("timeline", &Config::timeline)
      .def_ro("device", &Config::device)
      .def_ro("device_memory_bytes", &Config::device_memory_bytes)
      .def_ro("rank_timeout_seconds", &Config::rank_timeout_seconds)
      .def_prop_ro("precision", named(&Config::precision))
      .def_ro("fp16_auto_cast", &Config::fp16_auto_cast)
      .def_ro("loss_scale", &Config::loss_scale)
      .def_prop_ro("grad_accum_dtype", named(&Config::grad_accum_dtype))
      .def_prop_ro("buffer_dtype", named(&Config::buffer_dtype))
      .def_prop_ro("autocast_dtype", named(&Config::autocast_dtype))
      .def_prop_ro("communication_dtype", named(&Config::communication_dtype))
      .def_ro("zero_stage", &Config::zero_stage)
      .def_ro("gradient_clipping", &Config::gradient_clipping)
      .def_ro("managed_gradient_accumulation", &Config::managed_gradient_accumulation)
      .def_ro("dataloader_drop_last", &Config::dataloader_drop_last)
      .def_ro("steps_per_print", &Config::steps_per_print)
      .def_ro("optimizer", &Config::optimizer)
      .def_ro("schedule", &Config::schedule)
      .def_prop_ro("warnings", messages(&Config::warnings))
      .def_prop_ro("needless_note",
                   [](const Config& config) { return readable(config.needless_note); })
      .def_prop_ro("notes", messages(&Config::notes))
      .def("written", &Config::written, "path"_a)
      .def("to_json", &Config::to_json)
      .def(
          "__deepcopy__", [](const Config& config, const nb::dict& /*memo*/) { return config; },
          "memo"_a)
      .def(
          "__getstate__",
          [](const Config& config) { return std::pair(config.to_json(), readable(config.name())); })
      .def("__setstate__",
           [](Config& config, const std::pair<std::string, std::string>& state) {
             new (&config) Config(config_from_json(state.first, state.second));
           })
      .def(
          "batch_sizes",
          [](const Config& config, int64_t world_size) { return config.batch.resolve(world_size); },
          "world_size"_a);
  module.def("read_config", &read_config, "file"_a);
  module.def("config_from_json", &config_from_json, "json"_a, "name"_a = "config");
  module.def("with_arguments", &with_arguments, "base"_a, "arguments"_a);
  module.def("with_overrides", &with_overrides, "base"_a, "json"_a);
  module.def("config_keys_page", &config_keys_page);
  module.def("default_memory_bytes", &default_memory_bytes, "root"_a = "/");
  module.def("default_path", [] { return default_path().string(); });
}

}  // namespace overspill
