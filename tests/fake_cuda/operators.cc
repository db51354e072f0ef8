// ATen's CUDA kernels. Nearly all are the CPU's, behind CUDA's checks of devices.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "device.h"
#include "host_call.h"

namespace fake_cuda {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IntArrayRef;
using std::optional;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool may_be_on_host(const c10::Argument& argument, const Tensor& tensor) {
  const bool is_index_list =
      argument.name() == "indices" && argument.type()->kind() == c10::TypeKind::ListType;
  return is_index_list || argument.name() == "scalars" ||
         (tensor.dim() == 0 && !is_written(argument));
}

bool holds_up_host(const c10::OperatorHandle& op, bool has_mask) {
  if (op.schema().name() == "aten::index") return has_mask;
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// Some random kernels take no generator, so all borrow the CPU's default one.
void call_random_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack, uint64_t seed) {
  at::Generator borrowed = at::detail::getDefaultCPUGenerator();
  const auto restore =
      c10::make_scope_exit([&, state = borrowed.get_state()] { borrowed.set_state(state); });
  borrowed.set_current_seed(seed);
  call_cpu_kernel(op, stack);
}

// The CPU's arithmetic counts as the host's time, and most CPUs are many times slower in bf16.
bool is_timed_bf16_product(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  return machine().panel.follows_real_time && schema.overload_name().empty() &&
         std::ranges::find(kProducts, schema.name()) != kProducts.end() &&
         (stack.end() - schema.arguments().size())->toTensor().scalar_type() == c10::kBFloat16;
}

void call_in_fp32(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    map_tensors(value, [](const Tensor& tensor) { return tensor.to(c10::kFloat); });
  }
  call_cpu_kernel(op, stack);
  stack->back() = stack->back().toTensor().to(c10::kBFloat16);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  HostCall call;
  optional<c10::Device> found;
  optional<at::Generator> generator;
  bool has_mask = false;
  c10::IValue* value = &*(stack->end() - schema.arguments().size());
  for (const c10::Argument& argument : schema.arguments()) {
    map_tensors(*value, [&](const Tensor& tensor) {
      if (tensor.is_cuda() && !found) found = tensor.device();
      TORCH_CHECK(tensor.is_cuda() ? tensor.device() == found : may_be_on_host(argument, tensor),
                  "Expected all tensors to be on the same device, but got ", argument.name(),
                  " on ", tensor.device(), " in ", schema.name());
      has_mask |= argument.name() == "indices" && tensor.scalar_type() == c10::kBool;
      return call.to_host(tensor, is_written(argument));
    });
    if (value->isDevice()) found = resolved(std::exchange(*value, c10::Device("cpu")).toDevice());
    if (value->isGenerator()) generator = std::exchange(*value, {}).toGenerator();
    ++value;
  }
  const c10::Device device = resolved(found.value_or(c10::kCUDA));
  const bool is_view = schema.hasAnyAliasInfo() && !schema.is_mutable();
  if (!is_view) call.launch(current_stream(), schema.name());
  if (holds_up_host(op, has_mask)) synchronize_stream();
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    call_random_kernel(op, stack, draw_seed(generator, device));
  } else if (is_timed_bf16_product(schema, *stack)) {
    call_in_fp32(op, stack);
  } else {
    call_cpu_kernel(op, stack);
  }

  call.follow_resizes();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    map_tensors(*result, [&](const Tensor& tensor) { return call.to_device(tensor, device); });
  }
}

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> type, optional<c10::Layout> /*layout*/,
             optional<c10::Device> device, optional<bool> pin, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
  return at::detail::empty_generic(sizes, device_allocator(),
                                   c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> type,
                     optional<c10::Layout> /*layout*/, optional<c10::Device> device,
                     optional<bool> /*pin*/) {
  const c10::DeviceGuard guard(resolved(device.value_or(c10::kCUDA)));
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                           c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

void resize_storage(const c10::Storage& storage, int64_t size_bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = device_allocator()->allocate(size_bytes);
  if (const size_t kept_bytes = std::min<size_t>(size_bytes, storage.nbytes())) {
    const auto* const old = static_cast<const std::byte*>(storage.data());
    machine().launch(current_stream(), "resize_", std::array{Access{old, kept_bytes, false}});
    std::memcpy(data.get(), old, kept_bytes);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size_bytes);
}

void make_room(const Tensor& tensor) {
  const size_t size_bytes = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (size_bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), size_bytes);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(tensor);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  if (strides.size() == sizes.size()) {
    impl.set_sizes_and_strides(sizes, strides);
  } else {
    impl.set_sizes_contiguous(sizes);
  }
  make_room(tensor);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, c10::Storage storage) {
  const int64_t count = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, std::move(storage), 0, {count}, {1});
}

Tensor& set_empty(Tensor& tensor) {
  return set_whole_storage(tensor, tensor.new_empty({0}).storage());
}

bool is_plain_bytes(const Tensor& target, const Tensor& source) {
  return target.dtype() == source.dtype() && target.sizes() == source.sizes() &&
         target.is_conj() == source.is_conj() && target.is_neg() == source.is_neg() &&
         target.is_non_overlapping_and_dense() &&
         (target.strides() == source.strides() ||
          (target.is_contiguous() && source.is_contiguous()));
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(target.is_meta() || !source.is_meta(),
                              "Cannot copy out of meta tensor; no data!");
  if (target.is_meta() || target.numel() == 0) return target;
  if (target.is_cuda() && source.is_cuda()) {
    HostCall call;
    const Tensor to = call.to_host(target, true);
    const Tensor from = call.to_host(source, false);
    call.launch(current_stream(), "aten::copy_");
    to.copy_(from);
    return target;
  }
  if (!is_plain_bytes(target, source)) {  // as CUDA does, through a dense tensor on each side
    const Tensor from = source.to(target.scalar_type()).resolve_conj().resolve_neg();
    Tensor to = target.new_empty(target.sizes());
    copy(to, from.expand_as(target).contiguous(), non_blocking);
    target.copy_(to);
    return target;
  }
  throw_pending_error();
  auto* const to = static_cast<std::byte*>(target.mutable_data_ptr());
  const auto* const from = static_cast<const std::byte*>(source.const_data_ptr());
  if (target.is_cuda()) {
    machine().upload(current_stream(), to, from, target.nbytes());
  } else {
    machine().download(current_stream(), to, from, target.nbytes());
  }
  if (!non_blocking) synchronize_stream();
  return target;
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  machine().record_stream(static_cast<const std::byte*>(tensor.storage().data()), stream.id());
}

// An operator that others make up needs no kernel. But it may have one for the CPU that is not
// made so, or a real one for CUDA, in a CUDA build.
bool needs_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CUDA) ||
         (op.hasKernelForDispatchKey(DispatchKey::CPU) &&
          !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) ||
         op.operator_name().name == "aten::convolution" ||
         op.operator_name().name == "aten::convolution_backward";
}

class Silence : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

extern "C" void fake_cuda_install_operators() {
  Silence silence;  // of the warning that kernels are overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto* const aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, "", 0);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.name.starts_with("aten::") && needs_kernel(*op)) {
      aten->impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
  aten->impl("empty.memory_format", empty);
  aten->impl("empty_strided", empty_strided);
  aten->impl("resize_", resize);
  aten->impl("set_", set_empty);
  aten->impl("set_.source_Storage", set_whole_storage);
  aten->impl("set_.source_Storage_storage_offset", set_storage);
  aten->impl("set_.source_Tensor", at::native::set_tensor_);
  aten->impl("as_strided", at::native::as_strided_tensorimpl);
  aten->impl("view", at::native::view);
  aten->impl("_reshape_alias", at::native::_reshape_alias);
  aten->impl("copy_", copy);
  aten->impl("record_stream", record_stream);
}

extern "C" void fake_cuda_resize_storage(c10::StorageImpl* storage, int64_t size_bytes) {
  resize_storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage), size_bytes);
}

}  // namespace fake_cuda
