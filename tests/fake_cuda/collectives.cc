// NCCL's order of streams, with gloo moving the bytes. The host blocks until all ranks have come,
// but a stream that does not wait for the collective races with it.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "device.h"
#include "host_call.h"

namespace fake_cuda {
namespace {

class Collective : public c10d::Work {
 public:
  explicit Collective(bool is_barrier) : is_barrier_(is_barrier) {}

  bool isCompleted() override { return machine().query(end_); }
  void synchronize() override {
    machine().wait(current_stream(), end_);
    if (is_barrier_) machine().synchronize(end_);
  }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The fake NCCL has no futures.");
  }

 private:
  bool is_barrier_;
  Point end_ = machine().record(kCollectiveStream);
};

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has(c10::DispatchKey::CUDA)) {
    op.redispatchBoxed(keys, stack);
    return;
  }
  HostCall call;
  c10::IValue* value = &*(stack->end() - schema.arguments().size());
  for (const c10::Argument& argument : schema.arguments()) {
    map_tensors(*value++, [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.is_cuda() && tensor.is_non_overlapping_and_dense(),
                  "Tensors must be CUDA and dense");
      machine().record_stream(static_cast<const std::byte*>(tensor.const_data_ptr()),
                              kCollectiveStream);
      return call.to_host(tensor, !argument.name().starts_with("input"));
    });
  }
  machine().wait(kCollectiveStream, machine().record(current_stream()));
  call.launch(kCollectiveStream, schema.name());
  op.redispatchBoxed(keys, stack);  // the keys choose the group's back end for CUDA

  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    map_tensors(*result, [&](const at::Tensor& each) { return call.to_device(each, c10::kCUDA); });
    if (!result->isCustomClass()) continue;
    result->toCustomClass<c10d::Work>()->wait();
    *result = c10::intrusive_ptr<c10d::Work>(
        c10::make_intrusive<Collective>(schema.name() == "c10d::barrier"));
  }
}

}  // namespace

extern "C" void fake_cuda_install_collectives() {
  auto* const library =
      new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, "", 0);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!name.name.starts_with("c10d::")) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace fake_cuda
