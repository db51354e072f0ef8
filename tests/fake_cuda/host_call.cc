#include "host_call.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "device.h"

namespace fake_cuda {
namespace {

using at::Tensor;

void copy_layout(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(),
                                                      source.storage_offset());
}

Tensor with_storage(const Tensor& like, c10::Storage storage) {
  const c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU
                                                           : c10::DispatchKey::CUDA);
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_layout(result, like);
  result._set_conj(like.is_conj());
  result._set_neg(like.is_neg());
  return result;
}

}  // namespace

void map_tensors(c10::IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (c10::IValue item : value.toListRef()) {
      map_tensors(item, function);
      mapped.push_back(std::move(item));
    }
    value = mapped;
  }
}

Tensor HostCall::to_host(const Tensor& tensor, bool writes) {
  if (!tensor.is_cuda()) {
    pairs_.push_back({tensor, tensor, false});
    return tensor;
  }
  c10::Storage storage;
  for (Pair& pair : pairs_) {  // kernels compare tensors and storages, to find overlaps
    if (pair.device.is_same(tensor)) {
      pair.writes |= writes;
      return pair.host;
    }
    if (pair.device.is_alias_of(tensor)) storage = pair.host.storage();
  }
  if (!storage) {
    storage = {c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
               c10::DataPtr(tensor.storage().mutable_data(), c10::kCPU), c10::GetCPUAllocator(),
               tensor.storage().resizable()};
  }
  pairs_.push_back({tensor, with_storage(tensor, std::move(storage)), writes});
  return pairs_.back().host;
}

void HostCall::launch(int stream, std::string_view name) const {
  throw_pending_error();
  std::vector<Access> accesses;
  for (const auto& [device, host, writes] : pairs_) {
    if (!device.is_cuda() || host.numel() == 0) continue;
    accesses.push_back(
        {static_cast<const std::byte*>(host.const_data_ptr()),
         at::detail::computeStorageNbytes(host.sizes(), host.strides(), host.itemsize()), writes});
  }
  double flops = 0;
  if (const auto* const found = std::ranges::find(kProducts, name); found != kProducts.end()) {
    const size_t left = (found - kProducts.begin()) % 2;  // after the term that is added, if any
    const Tensor& right = pairs_[std::min(left + 1, pairs_.size() - 1)].host;
    flops = 2.0 * static_cast<double>(pairs_[std::min(left, pairs_.size() - 1)].host.numel() *
                                      right.size(-1));
  }
  machine().launch(stream, name, accesses, flops);
}

void HostCall::follow_resizes() {
  for (const auto& [device, host, writes] : pairs_) {
    if (!writes) continue;
    if (host.storage().data() != device.storage().data()) {
      device.storage().set_data_ptr_noswap(adopt(host.storage(), device.device()));
      device.storage().set_nbytes(host.storage().nbytes());
    }
    if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
      copy_layout(device, host);
    }
  }
}

Tensor HostCall::to_device(const Tensor& result, c10::Device device) {
  for (const Pair& pair : pairs_) {
    if (pair.host.is_same(result)) return pair.device;
  }
  for (const Pair& pair : pairs_) {
    if (pair.host.is_alias_of(result)) return with_storage(result, pair.device.storage());
  }
  const c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                             adopt(result.storage(), device), device_allocator(), true);
  pairs_.push_back({with_storage(result, storage), result, true});
  return pairs_.back().device;
}

}  // namespace fake_cuda
