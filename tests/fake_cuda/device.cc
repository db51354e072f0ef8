#include "device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace fake_cuda {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::kCUDA;
using c10::Stream;

constexpr size_t kAlignment = 512;
constexpr size_t kMostPoisonBytes = 16 << 20;  // to touch all of a large block would take RAM
constexpr int kInvalidValue = 1;               // cudaErrorInvalidValue

thread_local DeviceIndex this_device = 0;
thread_local int this_stream = 0;
thread_local int pending_error = 0;

DeviceIndex device_count() {
  const char* const text = std::getenv("FAKE_CUDA_GPUS");
  return text == nullptr ? 1 : std::strtol(text, nullptr, 10);
}

std::shared_ptr<void> poisoned_memory(size_t size_bytes) {
  void* const data = std::aligned_alloc(kAlignment, (size_bytes / kAlignment + 1) * kAlignment);
  TORCH_CHECK(data != nullptr, "The host has no memory left for the fake GPU.");
  std::memset(data, 0xFF, std::min(size_bytes, kMostPoisonBytes));
  return {data, std::free};
}

c10::DataPtr add_block(void* data, size_t size_bytes, std::shared_ptr<void> owner, Device device) {
  if (size_bytes == 0) return {nullptr, device};
  const Panel& panel = machine().panel;
  TORCH_CHECK_WITH(OutOfMemoryError,
                   panel.allocated_bytes + static_cast<int64_t>(size_bytes) <= panel.total_bytes,
                   "CUDA out of memory. Tried to allocate ", size_bytes, " bytes.");
  machine().add_block(this_stream, static_cast<std::byte*>(data), size_bytes, std::move(owner));
  return {data, data, [](void* at) { machine().free_block(static_cast<std::byte*>(at)); }, device};
}

class DeviceAllocator : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size_bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, size_bytes <= getMemoryInfo(0).first,
                     "CUDA out of memory. Tried to allocate ", size_bytes, " bytes.");
    const auto memory = poisoned_memory(size_bytes);
    return add_block(memory.get(), size_bytes, memory, resolved(kCUDA));
  }
  void copy_data(void* target, const void* source, size_t size_bytes) const override {
    default_copy_data(target, source, size_bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    machine().record_stream(static_cast<std::byte*>(data.get()), stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex /*device*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* each : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes}) {
      each->front().current = machine().panel.allocated_bytes;
      each->front().peak = machine().panel.peak_allocated_bytes;
    }
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex /*device*/) override {}
  void resetPeakStats(DeviceIndex /*device*/) override {
    machine().panel.peak_allocated_bytes = machine().panel.allocated_bytes;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex /*device*/) override {
    const Panel& panel = machine().panel;
    return {std::max<int64_t>(0, panel.total_bytes - panel.allocated_bytes), panel.total_bytes};
  }
};

class PinnedAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size_bytes) override {
    const auto memory = poisoned_memory(size_bytes);
    machine().pin(static_cast<std::byte*>(memory.get()), std::max<size_t>(size_bytes, 1), memory);
    const auto unpin = [](void* at) { machine().unpin(static_cast<std::byte*>(at)); };
    return {memory.get(), memory.get(), unpin, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size_bytes) const override {
    default_copy_data(target, source, size_bytes);
  }
};

// Like CUDA's, its state is a seed and an offset, and its numbers are not the CPU's.
class Generator : public c10::GeneratorImpl {
 public:
  explicit Generator(Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  void set_offset(uint64_t offset) override { state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }
  uint64_t current_seed() const override { return state_[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(state_), "RNG state is wrong size");
    std::memcpy(state_.data(), state.data(), sizeof(state_));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(state_)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), state_.data(), sizeof(state_));
    return state.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* const twin = new Generator(device());
    twin->state_ = state_;
    return twin;
  }

  std::array<uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

// Python makes the first generator of each device, which becomes its default one.
std::map<DeviceIndex, at::Generator>& default_generators() {
  static auto* const all = new std::map<DeviceIndex, at::Generator>;
  return *all;
}

Point& point_of(void* event) { return *static_cast<Point*>(event); }

// All devices share the one machine. Only a tensor's label tells them apart.
class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kCUDA, this_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { this_device = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(resolved(device));
  }
  Device exchangeDevice(Device device) const override {
    const Device old = getDevice();
    setDevice(device);
    return old;
  }

  Stream getStream(Device device) const override { return stream_on(device, this_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<int> made = 0;
    return stream_on(device, 1 + made++ % kPooledStreams);
  }
  Stream getStreamFromGlobalPool(Device device, bool /*is_urgent*/) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(this_stream, stream.id()));
  }
  bool queryStream(const Stream& stream) const override {
    return machine().query(machine().record(stream.id()));
  }
  void synchronizeStream(const Stream& stream) const override {
    machine().synchronize(machine().record(stream.id()));
  }
  void synchronizeDevice(DeviceIndex /*device*/) const override { machine().synchronize_device(); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    machine().record_stream(static_cast<std::byte*>(data.get()), stream.id());
  }

  void record(void** event, const Stream& stream, DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Point;
    point_of(*event) = machine().record(stream.id());
  }
  void destroyEvent(void* event, DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Point*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event != nullptr) machine().wait(stream.id(), point_of(event));
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || machine().query(point_of(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) machine().synchronize(point_of(event));
  }
  double elapsedTime(void* start, void* end, DeviceIndex /*device*/) const override {
    return 1e3 * (point_of(end).seconds - point_of(start).seconds);
  }

 private:
  static Stream stream_on(Device device, int id) {
    return Stream(Stream::UNSAFE, resolved(device), id);
  }
};

class Hooks : public at::CUDAHooksInterface {
 public:
  explicit Hooks(at::CUDAHooksArgs /*unused*/) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*device*/) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return this_device; }
  DeviceIndex current_device() const override { return this_device; }
  void deviceSynchronize(DeviceIndex /*device*/) const override { machine().synchronize_device(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* data) const override {
    return machine().is_pinned(static_cast<const std::byte*>(data));
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators().at(resolved({kCUDA, index}).index());
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    const Device device = resolved({kCUDA, index});
    at::Generator generator = at::make_generator<Generator>(device);
    default_generators().try_emplace(device.index(), generator);
    return generator;
  }
};

}  // namespace

int current_stream() { return this_stream; }

Device resolved(Device device) { return device.has_index() ? device : Device(kCUDA, this_device); }

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

c10::DataPtr adopt(const c10::Storage& host, Device device) {
  c10::DataPtr data =
      add_block(host.mutable_data(), host.nbytes(), std::make_shared<c10::Storage>(host), device);
  if (data) machine().note_result(this_stream, static_cast<std::byte*>(data.get()), host.nbytes());
  return data;
}

uint64_t draw_seed(const std::optional<at::Generator>& generator, Device device) {
  at::Generator chosen = generator ? *generator : default_generators().at(device.index());
  TORCH_CHECK(chosen.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  chosen.set_offset(chosen.get_offset() + 4);
  return std::mt19937_64(chosen.current_seed())() + chosen.get_offset();
}

void throw_pending_error() {
  TORCH_CHECK(std::exchange(pending_error, 0) == 0,
              "CUDA error: invalid argument, left by an earlier call on this thread");
}

void synchronize_stream() {
  if (machine().panel.warns_of_waits) {
    TORCH_WARN("called a synchronizing CUDA operation");
  }
  machine().synchronize(machine().record(this_stream));
}

// What site/fake_cuda/native.py calls.
extern "C" {

// Before PyTorch first asks for its hooks. A CUDA build has registered its own under this name.
void fake_cuda_install_hooks() {
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", at::RegistererCUDAHooksRegistry::DefaultCreator<Hooks>, c10::REGISTRY_PREFERRED);
}

void fake_cuda_install_device() {
  static const c10::impl::DeviceGuardImplRegistrar registrar(kCUDA, new Guard);
  c10::SetAllocator(kCUDA, device_allocator(), UINT8_MAX);
}

Panel* fake_cuda_panel() { return &machine().panel; }
void fake_cuda_reset(uint64_t seed) { machine().reset(seed); }
void fake_cuda_sleep(double seconds) { machine().sleep(this_stream, seconds); }
double fake_cuda_event_seconds(void* event) { return point_of(event).seconds; }
int fake_cuda_device_count() { return device_count(); }
int fake_cuda_device() { return this_device; }
void fake_cuda_set_device(int index) { this_device = index; }
int fake_cuda_stream() { return this_stream; }
void fake_cuda_set_stream(int id) { this_stream = id; }

int fake_cuda_pin(const std::byte* begin, size_t size_bytes) {
  return machine().pin(begin, size_bytes, nullptr) ? 0 : pending_error = kInvalidValue;
}

int fake_cuda_unpin(const std::byte* begin) {
  machine().synchronize_device();  // as cudaHostUnregister does
  return machine().unpin(begin) ? 0 : pending_error = kInvalidValue;
}

// For a kernel that is about to follow the pointer. False unless it leads to device memory.
bool fake_cuda_launch_on(const std::byte* address) {
  try {
    machine().launch(this_stream, "a kernel", std::array{Access{address, 1, false}});
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}
}

}  // namespace fake_cuda
