// Trains a residual network whose state is three times the memory budget, with no Python.
// Overspill keeps the tensors and runs AdamW; the forward and backward passes are this file's.
//
// usage: train FOLDER    (for the scratch file, on a real drive)
#include <overspill/engine.h>
#include <overspill/error.h>
#include <overspill/size.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <numeric>
#include <random>
#include <span>
#include <vector>

namespace {

using overspill::AccessMode;
using overspill::DType;
using overspill::Engine;
using overspill::TensorRef;

constexpr size_t kWidth = 512;
constexpr size_t kLayers = 12;
constexpr size_t kBatch = 8;
constexpr int64_t kSteps = 15;
constexpr size_t kLayerElements = kWidth * kWidth;
constexpr uint64_t kLayerBytes = kLayerElements * sizeof(float);
constexpr uint64_t kStateBytes = 4 * kLayers * kLayerBytes;  // weights, gradients and two moments
constexpr uint64_t kBudgetBytes = kStateBytes / 3;

using Batch = std::vector<std::array<float, kWidth>>;

// Brings a whole tensor into memory for as long as `use` runs.
template <typename Use>
void with_values(Engine& engine, const TensorRef& tensor, AccessMode mode, Use use) {
  const overspill::Access access{tensor, mode, {{0, tensor->size_bytes()}}};
  const auto leases = engine.acquire({&access, 1});
  use(std::span(reinterpret_cast<float*>(leases[0]->data()), tensor->size_bytes() / sizeof(float)));
  if (mode == AccessMode::kOverwrite) leases[0]->commit();
}

void fill_at_random(std::span<float> values, float deviation, std::mt19937& random) {
  std::normal_distribution<float> normal(0, deviation);
  std::ranges::generate(values, [&] { return normal(random); });
}

// x + tanh(W x)
class Layer {
 public:
  Layer(Engine& engine, std::mt19937& random)
      : engine_(engine),
        weight_(engine.create_weight(DType::kFloat32, kLayerElements)),
        moments_{engine.create_state(DType::kFloat32, kLayerElements),
                 engine.create_state(DType::kFloat32, kLayerElements)} {
    with_values(engine_, weight_, AccessMode::kOverwrite,
                [&](std::span<float> weight) { fill_at_random(weight, 0.01F, random); });
  }

  // The read brings the weight with the last step's update applied.
  void forward(Batch& values) {
    inputs_ = values;
    with_values(engine_, weight_, AccessMode::kRead, [&](std::span<const float> weight) {
      for (size_t n = 0; n < kBatch; ++n) {
        for (size_t i = 0; i < kWidth; ++i) {
          const float sum = std::transform_reduce(inputs_[n].begin(), inputs_[n].end(),
                                                  &weight[i * kWidth], 0.0F);
          activations_[n][i] = std::tanh(sum);
          values[n][i] += activations_[n][i];
        }
      }
    });
  }

  // Stores the weight's gradient, and turns the outputs' gradient into the inputs'.
  void backward(Batch& gradients) {
    Batch inner = gradients;
    for (size_t n = 0; n < kBatch; ++n) {
      for (size_t i = 0; i < kWidth; ++i)
        inner[n][i] *= 1 - activations_[n][i] * activations_[n][i];
    }
    with_values(engine_, weight_, AccessMode::kRead, [&](std::span<const float> weight) {
      for (size_t i = 0; i < kWidth; ++i) {
        for (size_t n = 0; n < kBatch; ++n) {
          add_scaled(gradients[n], inner[n][i], weight.subspan(i * kWidth, kWidth));
        }
      }
    });
    gradient_ = engine_.create_gradient(weight_, DType::kFloat32, kLayerElements);
    with_values(engine_, gradient_, AccessMode::kOverwrite, [&](std::span<float> gradient) {
      std::ranges::fill(gradient, 0.0F);
      for (size_t i = 0; i < kWidth; ++i) {
        for (size_t n = 0; n < kBatch; ++n) {
          add_scaled(gradient.subspan(i * kWidth, kWidth), inner[n][i], inputs_[n]);
        }
      }
    });
  }

  // Only records the update. The engine keeps the gradient until it has been applied.
  void step(const overspill::UpdateRule& rule) {
    engine_.defer_update(
        rule,
        {.weight = weight_, .remainder = nullptr, .gradient = gradient_, .moments = moments_});
    gradient_.reset();
  }

 private:
  static void add_scaled(std::span<float> sum, float factor, std::span<const float> values) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * values[i];
  }

  Engine& engine_;
  TensorRef weight_;
  TensorRef gradient_;
  std::vector<TensorRef> moments_;
  Batch inputs_;
  Batch activations_ = Batch(kBatch);
};

// Returns the mean squared error against sin(inputs), and leaves its gradient in `outputs`.
double loss_and_gradient(Batch& outputs, const Batch& inputs) {
  double loss = 0;
  for (size_t n = 0; n < kBatch; ++n) {
    for (size_t i = 0; i < kWidth; ++i) {
      const float error = outputs[n][i] - std::sin(inputs[n][i]);
      loss += error * error / (kBatch * kWidth);
      outputs[n][i] = 2 * error / (kBatch * kWidth);
    }
  }
  return loss;
}

// Returns each step's loss.
std::vector<double> train(Engine& engine) {
  engine.expect(kLayerBytes, kStateBytes, kStateBytes / 2);
  std::mt19937 random(0);
  Batch inputs(kBatch);
  for (auto& input : inputs) fill_at_random(input, 1, random);
  std::vector<Layer> layers;
  while (layers.size() < kLayers) layers.emplace_back(engine, random);

  std::vector<double> losses;
  for (int64_t step = 1; step <= kSteps; ++step) {
    Batch values = inputs;
    for (Layer& layer : layers) layer.forward(values);
    losses.push_back(loss_and_gradient(values, inputs));
    std::cout << "step " << step << ": loss " << losses.back() << '\n';
    for (size_t i = kLayers; i > 0; --i) layers[i - 1].backward(values);
    for (Layer& layer : layers) layer.step({.step = step, .lr = 5e-5});
    engine.end_step();
  }
  return losses;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: train FOLDER\n";
    return 2;
  }
  overspill::EngineOptions options;
  options.memory_bytes = kBudgetBytes;
  options.paths = {argv[1]};
  Engine engine(options);
  for (const std::string& note : engine.notes()) std::cerr << note << '\n';

  const std::vector<double> losses = train(engine);

  const overspill::EngineStats stats = engine.stats();
  std::cout << overspill::format_size(kStateBytes) << " of state in "
            << overspill::format_size(stats.peak_memory_bytes) << " of memory: read "
            << overspill::format_size(stats.bytes_read) << ", wrote "
            << overspill::format_size(stats.bytes_written) << '\n';
  const bool learned = losses.back() < losses.front() / 10;
  const bool spilled = std::min(stats.bytes_read, stats.bytes_written) > kStateBytes &&
                       stats.peak_memory_bytes <= kBudgetBytes;
  if (!learned) std::cerr << "The loss did not fall to a tenth.\n";
  if (!spilled) std::cerr << "The state did not pass through the drive, within the budget.\n";
  return learned && spilled ? 0 : 1;
} catch (const overspill::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
