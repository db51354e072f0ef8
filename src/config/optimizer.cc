// The `optimizer` block, with DeepSpeed's names and defaults.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "config/readers.h"
#include "config/text.h"

namespace overspill {
namespace {

constexpr std::string_view kParams = "optimizer.params.";
constexpr double kTorchAdamWDecay = 0.01;

Setting param(Settings& settings, std::string_view name) {
  return settings.take(fmt::format("{}{}", kParams, name));
}

OptionValue read_value(const Setting& setting, Hyperparameter::Kind kind, OptionValue otherwise) {
  if (!setting.is_set()) return otherwise;
  if (kind == Hyperparameter::Kind::kAmount) return *setting.amount();
  if (kind != Hyperparameter::Kind::kBetas) return *setting.flag() ? 1 : 0;
  const std::vector<Setting> items = setting.items();
  if (items.size() != 2) setting.expected("two numbers, such as [0.9, 0.999]");
  for (const Setting& item : items) {
    if (item.amount() >= 1.0) item.expected("a number below 1");
  }
  return {items.front().amount().value_or(otherwise.first),
          items.back().amount().value_or(otherwise.second)};
}

void read_hyperparameters(Settings& settings, UpdateRule& rule) {
  const Kernel& kernel = find_kernel(rule.algorithm);
  for (const Hyperparameter& each : kernel.hyperparameters) {
    const Key* key = find_key(kParams, each.name);
    if (key == nullptr || key->kind != KeyKind::kHonoured) continue;
    const OptionValue otherwise = each.config_default.value_or(each.default_value);
    rule.set(each.name, read_value(param(settings, each.name), each.kind, otherwise));
  }
  if (kernel.find_conflict == nullptr) return;
  if (const auto conflict = kernel.find_conflict(rule)) {
    const Setting culprit = param(settings, conflict->hyperparameter);
    (culprit.written() ? culprit : settings.take("optimizer.type")).fail(conflict->text);
  }
}

// In DeepSpeed "Adam" is decoupled too unless a flag says otherwise, and "AdamW" ignores the flag.
void read_adam(Settings& settings, UpdateRule& rule) {
  const Setting mode = param(settings, "adam_w_mode");
  const Setting cpu_mode = param(settings, "adamw_mode");
  const bool decoupled = mode.flag().value_or(cpu_mode.flag().value_or(true));
  if (cpu_mode.flag() == !decoupled) cpu_mode.fail("contradicts adam_w_mode. Keep one.");
  if (decoupled) rule.algorithm = "AdamW";
  const bool torch = param(settings, "torch_adam").flag().value_or(false);
  if (torch && rule.algorithm == "AdamW" && !param(settings, "weight_decay").is_set()) {
    rule.weight_decay = kTorchAdamWDecay;
  }
}

void read_adafactor(Settings& settings, UpdateRule& rule) {
  rule.lr = param(settings, "lr").amount().value_or(1e-2);
  rule.weight_decay = param(settings, "weight_decay").amount().value_or(0);
  rule.maximize = param(settings, "maximize").flag().value_or(false);
}

void read_muon(Settings& settings, OptimizerConfig& config) {
  using enum Hyperparameter::Kind;
  UpdateRule& adam = config.rule;
  const std::optional<double> rate = param(settings, "lr").amount();
  adam.lr = rate.value_or(param(settings, "muon_lr").amount().value_or(0.02));
  adam.weight_decay = param(settings, "weight_decay").amount().value_or(0);
  adam.set("betas", read_value(param(settings, "betas"), kBetas, {0.9, 0.95}));
  adam.set("eps", read_value(param(settings, "eps"), kAmount, 1e-10));
  config.options["momentum"] = param(settings, "momentum").amount().value_or(0.95);
  if (!rate) config.options["adam_lr"] = 3e-4;
  for (const char* name : {"muon_lr", "adam_lr"}) {
    if (const auto own = param(settings, name).amount()) config.options[name] = *own;
  }
}

// The names of DeepSpeed's classes say where the update runs, which changes nothing here.
std::string named_algorithm(const Setting& type) {
  std::string name = folded(type.value().text);
  std::erase(name, '_');
  for (const std::string_view prefix : {"deepspeed", "cpu", "fused"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  std::vector<std::string_view> names;
  for (const Kernel* kernel : kernels()) names.push_back(kernel->name);
  names.insert(names.end(), {"Adafactor", "Muon"});
  for (const std::string_view known : names) {
    if (name == folded(known)) return std::string(known);
  }
  type.fail(fmt::format(
      "is {}, which Overspill does not have. Use one of: {}. Or "
      "remove the optimizer block, and pass your own to initialize as optimizer=.{}",
      type.value().describe(), fmt::join(names, ", "),
      name.ends_with("8bit") ? " For 8-bit AdamW, set overspill.optimizer_state." : ""));
}

// Overrides alone, such as a learning rate from the command line, imply AdamW.
std::optional<std::string> read_algorithm(Settings& settings, const Setting& type) {
  if (type.is_set()) return named_algorithm(type);
  const std::vector<Setting> params = settings.untaken(kParams);
  for (const Setting& setting : params) {
    if (!setting.is_override()) {
      setting.fail(R"(is for no optimizer. Add optimizer.type, such as "AdamW".)");
    }
  }
  if (params.empty()) return std::nullopt;
  settings.imply("optimizer.type", "AdamW", params.front());
  return "AdamW";
}

}  // namespace

std::optional<OptimizerConfig> read_optimizer(Settings& settings) {
  const Setting type = settings.take("optimizer.type");
  const std::optional<std::string> algorithm = read_algorithm(settings, type);
  if (!algorithm) return std::nullopt;
  OptimizerConfig config;
  config.name = *algorithm;
  if (UpdateRule& rule = config.rule; config.name == "Adafactor") {
    read_adafactor(settings, rule);
  } else if (config.name == "Muon") {
    read_muon(settings, config);
  } else {
    rule.algorithm = config.name;
    read_hyperparameters(settings, rule);
    if (rule.algorithm == "Adam" || rule.algorithm == "AdamW") read_adam(settings, rule);
    config.name = rule.algorithm;
  }
  settings.refuse_untaken(kParams,
                          fmt::format("is not a parameter of {}. Remove it.",
                                      type.is_set() ? excerpt(type.value().text) : "AdamW"));
  config.lr_given = param(settings, "lr").is_set();
  config.spares_biases_and_norms =
      settings.take("optimizer.spare_biases_and_norms").flag().value_or(false);
  return config;
}

}  // namespace overspill
