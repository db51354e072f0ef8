// An engine on a real folder, with helpers for tensors of floats.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "overspill/engine.h"
#include "overspill/size.h"
#include "support/faulty_queue.h"
#include "support/temp_folder.h"

namespace overspill {

using Floats = std::vector<float>;

inline Floats ramp(size_t count, float start) {
  Floats values(count);
  std::iota(values.begin(), values.end(), start);
  return values;
}

template <typename Exception, typename Action>
std::string message_of(const Action& action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

class Rig {
 public:
  explicit Rig(uint64_t memory_bytes, const FaultyQueue::Hook& hook = {},
               IoBackend io = IoBackend::kAuto, const std::function<void()>& check_interrupt = {})
      : engine_(options(memory_bytes, hook, io, check_interrupt)) {}
  explicit Rig(const EngineOptions& options) : engine_(options) {}

  Engine* operator->() { return &engine_; }
  Engine& engine() { return engine_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_.path(); }

  std::unique_ptr<Lease> lease(const TensorRef& tensor, AccessMode mode, ByteRange range) {
    const Access access{tensor, mode, {range}};
    return std::move(engine_.acquire({&access, 1}).front());
  }

  void write(const TensorRef& tensor, const Floats& values, size_t first = 0) {
    const ByteRange range{first * sizeof(float), (first + values.size()) * sizeof(float)};
    const auto held = lease(tensor, AccessMode::kOverwrite, range);
    std::ranges::copy(values, reinterpret_cast<float*>(held->data()) + first);
    held->commit();
  }

  Floats read(const TensorRef& tensor, size_t first, size_t count) {
    const auto held =
        lease(tensor, AccessMode::kRead, {first * sizeof(float), (first + count) * sizeof(float)});
    const float* values = reinterpret_cast<float*>(held->data()) + first;
    return {values, values + count};
  }

  Floats read(const TensorRef& tensor) {
    return read(tensor, 0, tensor->size_bytes() / sizeof(float));
  }

  TensorRef weight(const Floats& values) {
    TensorRef tensor = engine_.create_weight(DType::kFloat32, values.size());
    write(tensor, values);
    return tensor;
  }

  // Enough weights of 1 MiB that the first ones have left a small window.
  std::vector<TensorRef> many_weights(int count = 12) {
    std::vector<TensorRef> tensors(count);
    for (int i = 0; i < count; ++i) tensors[i] = weight(ramp(kMiB / sizeof(float), i));
    engine_.synchronize();
    return tensors;
  }

 private:
  EngineOptions options(uint64_t memory_bytes, const FaultyQueue::Hook& hook, IoBackend io,
                        const std::function<void()>& check_interrupt) {
    EngineOptions options;
    options.memory_bytes = memory_bytes;
    options.paths = {folder_.path()};
    options.io = io;
    options.check_interrupt = check_interrupt;
    options.lease_timeout = std::chrono::milliseconds(500);
    if (hook) {
      options.wrap_queue = [hook](std::unique_ptr<IoQueue> real) {
        return std::make_unique<FaultyQueue>(std::move(real), hook);
      };
    }
    return options;
  }

  TempFolder folder_;
  Engine engine_;
};

// The least budget for tensors of 1 MiB: nothing is resident, and three fit in the window.
inline constexpr uint64_t kTightBytes = 8 * kMiB;
inline constexpr size_t kFloatsPerMiB = kMiB / sizeof(float);

}  // namespace overspill
