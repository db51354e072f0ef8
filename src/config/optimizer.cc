// The `optimizer` block, with DeepSpeed's names and defaults.
#include <fmt/format.h>

#include "config/readers.h"
#include "config/text.h"

namespace overspill {
namespace {

constexpr std::string_view kParams = "optimizer.params.";
constexpr double kTorchAdamWDecay = 0.01;
constexpr double kAdagradLr = 1e-2;
constexpr double kAdagradEps = 1e-10;

Setting param(Settings& settings, std::string_view name) {
  return settings.take(fmt::format("{}{}", kParams, name));
}

void read_betas(Settings& settings, UpdateRule& rule) {
  const Setting betas = param(settings, "betas");
  if (!betas.is_set()) return;
  const std::vector<Setting> items = betas.items();
  if (items.size() != 2) betas.expected("two numbers, such as [0.9, 0.999]");
  for (const Setting& item : items) {
    if (item.amount() >= 1.0) item.expected("a number below 1");
  }
  rule.beta1 = items.front().amount().value_or(rule.beta1);
  rule.beta2 = items.back().amount().value_or(rule.beta2);
}

void read_adam(Settings& settings, UpdateRule& rule) {
  // "Adam" is decoupled too unless this flag says otherwise, and "AdamW" ignores the flag.
  const Setting mode = param(settings, "adam_w_mode");
  const Setting cpu_mode = param(settings, "adamw_mode");
  const bool decoupled = mode.flag().value_or(cpu_mode.flag().value_or(true));
  if (cpu_mode.flag() == !decoupled) cpu_mode.fail("contradicts adam_w_mode. Keep one.");
  if (decoupled) rule.algorithm = Algorithm::kAdamW;
  const bool torch = param(settings, "torch_adam").flag().value_or(false);
  if (torch && rule.algorithm == Algorithm::kAdamW) rule.weight_decay = kTorchAdamWDecay;
  read_betas(settings, rule);
  rule.eps = param(settings, "eps").amount().value_or(rule.eps);
  rule.amsgrad = param(settings, "amsgrad").flag().value_or(false);
  rule.bias_correction = param(settings, "bias_correction").flag().value_or(true);
}

void read_sgd(Settings& settings, UpdateRule& rule) {
  rule.momentum = param(settings, "momentum").amount().value_or(0);
  rule.dampening = param(settings, "dampening").amount().value_or(0);
  const Setting nesterov = param(settings, "nesterov");
  rule.nesterov = nesterov.flag().value_or(false);
  if (rule.nesterov && (rule.momentum == 0 || rule.dampening != 0)) {
    nesterov.fail("needs a momentum above 0 and no dampening. Set those, or remove it.");
  }
}

void read_adagrad(Settings& settings, UpdateRule& rule) {
  rule.lr = kAdagradLr;
  rule.eps = param(settings, "eps").amount().value_or(kAdagradEps);
  rule.lr_decay = param(settings, "lr_decay").amount().value_or(0);
}

// The names of DeepSpeed's classes say where the update runs, which changes nothing here.
Algorithm named_algorithm(const Setting& type) {
  std::string name = folded(type.value().text);
  std::erase(name, '_');
  for (const std::string_view prefix : {"deepspeed", "cpu", "fused"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  if (name == "adam") return Algorithm::kAdam;
  if (name == "adamw") return Algorithm::kAdamW;
  if (name == "sgd") return Algorithm::kSgd;
  if (name == "lion") return Algorithm::kLion;
  if (name == "adagrad") return Algorithm::kAdagrad;
  type.fail(fmt::format(
      "is {}, which Overspill does not have. Use one of: Adam, AdamW, SGD, Lion, Adagrad. Or "
      "remove the optimizer block, and pass your own to initialize as optimizer=.",
      type.value().describe()));
}

// Overrides alone, such as a learning rate from the command line, imply AdamW.
std::optional<Algorithm> read_algorithm(Settings& settings, const Setting& type) {
  if (type.is_set()) return named_algorithm(type);
  const std::vector<Setting> params = settings.untaken(kParams);
  for (const Setting& setting : params) {
    if (!setting.is_override()) {
      setting.fail(R"(is for no optimizer. Add optimizer.type, such as "AdamW".)");
    }
  }
  if (params.empty()) return std::nullopt;
  settings.imply("optimizer.type", "AdamW", params.front());
  return Algorithm::kAdamW;
}

}  // namespace

std::optional<OptimizerConfig> read_optimizer(Settings& settings) {
  const Setting type = settings.take("optimizer.type");
  const std::optional<Algorithm> algorithm = read_algorithm(settings, type);
  if (!algorithm) return std::nullopt;
  UpdateRule rule{.algorithm = *algorithm};
  switch (*algorithm) {
    case Algorithm::kAdam:
    case Algorithm::kAdamW:
      read_adam(settings, rule);
      break;
    case Algorithm::kSgd:
      read_sgd(settings, rule);
      break;
    case Algorithm::kLion:
      read_betas(settings, rule);
      break;
    case Algorithm::kAdagrad:
      read_adagrad(settings, rule);
      break;
  }
  const std::optional<double> lr = param(settings, "lr").amount();
  rule.lr = lr.value_or(rule.lr);
  rule.weight_decay = param(settings, "weight_decay").amount().value_or(rule.weight_decay);
  rule.maximize = param(settings, "maximize").flag().value_or(false);
  if (const std::vector<Setting> others = settings.untaken(kParams); !others.empty()) {
    others.front().fail(fmt::format("is not a parameter of {}. Remove it.",
                                    type.is_set() ? excerpt(type.value().text) : "AdamW"));
  }
  return OptimizerConfig{
      .rule = rule,
      .lr_given = lr.has_value(),
      .spares_biases_and_norms =
          settings.take("optimizer.spare_biases_and_norms").flag().value_or(false),
  };
}

}  // namespace overspill
