#include "overspill/config.h"

#include <cmath>
#include <utility>

#include "config/build.h"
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

int read_zero_stage(Settings& settings) {
  constexpr int kLastStage = 3;
  const Setting stage = settings.take("zero_optimization.stage");
  return stage.is_auto() ? kLastStage : static_cast<int>(stage.integer(0, kLastStage).value_or(0));
}

Config build_from(ConfigDocument document) {
  return build_config({std::make_shared<const ConfigDocument>(std::move(document))});
}

}  // namespace

Config build_config(ConfigDocuments documents) {
  Config config;
  config.documents = std::move(documents);
  Settings settings;
  for (const auto& document : config.documents) settings.add(*document);

  read_storage(settings, config);
  config.rank_timeout_seconds = read_rank_timeout(settings);
  read_precision(settings, config);
  config.zero_stage = read_zero_stage(settings);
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
  config.effective = std::make_shared<const ConfigValue>(settings.effective());
  return config;
}

std::optional<std::string> Config::written(std::string_view path) const {
  const ConfigValue* value = effective ? find_path(*effective, path) : nullptr;
  return value == nullptr ? std::nullopt : std::optional(json_text(*value));
}

std::string Config::to_json() const { return written("").value_or("{}"); }

std::string Config::name() const { return documents.empty() ? "config" : documents.front()->name; }

Config read_config(const std::filesystem::path& file) { return build_from(read_document(file)); }

Config config_from_json(std::string_view json, std::string name) {
  return build_from(parse_json_document(json, std::move(name)));
}

Config with_overrides(const Config& base, std::string_view json) {
  ConfigDocument overrides = parse_json_document(json, "overrides");
  overrides.role = ConfigDocument::Role::kOverrides;
  ConfigDocuments documents = base.documents;
  documents.push_back(std::make_shared<const ConfigDocument>(std::move(overrides)));
  return build_config(std::move(documents));
}

}  // namespace overspill
