#include "overspill/config.h"

#include <fmt/format.h>

#include <cmath>
#include <tuple>
#include <utility>

#include "config/embedded.h"
#include "config/readers.h"

namespace overspill {
namespace {

// A max_grad_norm without gradient_clipping has already been read as gradient_clipping.
void check_old_clipping(Settings& settings, const Setting& limit) {
  constexpr std::string_view kPath = "optimizer.params.max_grad_norm";
  const Setting old = settings.take(kPath);
  if (old.amount().value_or(0) == 0) return;
  const bool overridden = limit.is_override() && !old.is_override();
  if (!overridden && !old.value().means_same_as(limit.value())) {
    old.fail(fmt::format("is {}, but gradient_clipping is {} in {}. Keep only gradient_clipping.",
                         old.value().describe(), limit.value().describe(), limit.where()));
  }
  settings.leave_out(kPath);
}

double read_clipping(Settings& settings) {
  const Setting limit = settings.take("gradient_clipping");
  check_old_clipping(settings, limit);
  if (!limit.written() || limit.is_auto()) return Config().gradient_clipping;
  // gradient_clipping may not be null, which could mean off or the default, which is on.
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
  if (!stage.is_set()) return stage.is_auto() ? kLastStage : 0;
  for (int number = 0; number <= kLastStage; ++number) {
    if (stage.value().number() == number) return number;
  }
  settings.warn(stage.message(
      fmt::format("is {}, which is taken as 3. Write 0, 1, 2 or 3.", stage.value().describe())));
  return kLastStage;
}

// The blocks of TensorBoard and the other loggers. Python writes the logs, and takes the checked
// values from Config::written().
void check_monitors(Settings& settings) {
  for (const Key& key : all_keys()) {
    if (!is_monitors(key) || is_block(key)) continue;
    const Setting setting = settings.take(key.path);
    if (!setting.is_set()) continue;
    if (is_monitors_text(key)) {
      if (setting.value().kind != ConfigValue::Kind::kScalar) setting.expected("text");
    } else if (name_of(key) == "samples_log_interval") {
      std::ignore = setting.integer(0);
    } else {
      std::ignore = setting.flag();
    }
  }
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
  if (config.has_8bit_state == true && config.optimizer && config.optimizer->name != "Adam" &&
      config.optimizer->name != "AdamW") {
    settings.warn("`optimizer_state: 8bit` is for Adam and AdamW, and changes nothing in " +
                  config.optimizer->name + ".");
  }
  config.schedule = read_schedule(settings);
  check_monitors(settings);
  std::move(settings).finish(config);
  return config;
}

std::optional<std::string> Config::written(std::string_view path) const {
  const ConfigValue* value = effective ? find_path(*effective, path) : nullptr;
  return value == nullptr ? std::nullopt : std::optional(json_text(*value));
}

std::string Config::to_json() const { return written("").value_or("{}"); }

std::string Config::name() const { return documents.empty() ? "config" : documents.front()->name; }

Config read_config(const std::filesystem::path& file) {
  std::error_code unreadable;
  if (!std::filesystem::exists(file, unreadable)) {
    if (auto text = parse_inline(file.native())) return build_config(unwrap(std::move(*text), {}));
  }
  return build_config(
      unwrap(read_document(file), file.has_parent_path() ? file.parent_path() : "."));
}

Config config_from_json(std::string_view json, std::string name) {
  return build_config(unwrap(parse_json_document(json, std::move(name)), {}));
}

Config with_overrides(const Config& base, std::string_view json) {
  ConfigDocument overrides = parse_json_document(json, "overrides");
  refuse_other_files(overrides);
  overrides.role = ConfigDocument::Role::kOverrides;
  ConfigDocuments documents = base.documents;
  documents.push_back(std::make_shared<const ConfigDocument>(std::move(overrides)));
  return build_config(std::move(documents));
}

}  // namespace overspill
