// One operator's tensors, seen as CPU tensors over the same bytes, so that a CPU kernel can run.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "machine.h"

namespace fake_cuda {

// The matrix products. Every second one has a term to add, as its first argument.
inline constexpr std::array<std::string_view, 4> kProducts{"aten::mm", "aten::addmm", "aten::bmm",
                                                           "aten::baddbmm"};

// Replaces each tensor in the value, however it is nested in lists.
void map_tensors(c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& function);

class HostCall {
 public:
  // Any other tensor than a CUDA one is returned as it is.
  at::Tensor to_host(const at::Tensor& tensor, bool writes);

  // Throws if the tensors that `to_host` has seen race with another stream.
  void launch(int stream, std::string_view name) const;

  // After the kernel: gives the `out=` arguments the sizes that it has set.
  void follow_resizes();

  // For a result: the argument that it is, a view of one, or a new tensor on the device.
  at::Tensor to_device(const at::Tensor& result, c10::Device device);

 private:
  struct Pair {
    at::Tensor device;
    at::Tensor host;
    bool writes;
  };

  std::vector<Pair> pairs_;
};

}  // namespace fake_cuda
