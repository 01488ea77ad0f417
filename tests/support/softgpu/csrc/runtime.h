// What torch asks of a GPU's runtime: devices, streams, events and random generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <chrono>

#include "memory.h"

namespace softgpu {

using c10::DeviceIndex;
using c10::Stream;

// Every kernel has finished when its launch returns, so one stream stands for all, and an event is a time of day.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return settings.gpus; }
  Device getDevice() const override { return {CUDA, current_index}; }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < settings.gpus, "HIP error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  Device exchangeDevice(Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }

  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(std::chrono::steady_clock::now().time_since_epoch().count());
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return (intptr_t(end) - intptr_t(start)) / 1e6;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }

  void synchronizeStream(const Stream&) const override { counts.add_wait("Stream.synchronize"); }
  void synchronizeEvent(void*) const override { counts.add_wait("Event.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { counts.add_wait("synchronize"); }
};

// Its state is a seed and an offset in 16 bytes, as Philox's is, since DTensor and Megatron edit those bytes.
struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };
  std::shared_ptr<State> state = std::make_shared<State>();

  explicit Generator(DeviceIndex index) : GeneratorImpl(Device(CUDA, index), c10::DispatchKeySet(DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  void set_offset(uint64_t offset) override { state->offset = offset; }
  uint64_t get_offset() const override { return state->offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    *state = *static_cast<const State*>(bytes.data());
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    *static_cast<State*>(bytes.data_ptr()) = *state;
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state = static_cast<Generator&>(*other).state;
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto sharing = c10::make_intrusive<Generator>(device().index());
    sharing->state = state;
    return sharing;
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    *copy->state = *state;
    return copy;
  }
};

// Returns the CPU generator for one operator's numbers, and moves the device's own past them.
at::Generator draw_from(at::Generator generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  generator.set_offset(generator.get_offset() + 4);
  const uint64_t mixed = (generator.current_seed() * 0x9e3779b97f4a7c15 + generator.get_offset()) * 0xbf58476d1ce4e5b9;
  return at::detail::createCPUGenerator(mixed >> 32);  // which reads only 32 bits of its seed
}

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  DeviceIndex deviceCount() const override { return settings.gpus; }
  int getNumGPUs() const override { return settings.gpus; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index < 0 ? current_index : index);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    static auto* defaults = new std::map<DeviceIndex, at::Generator>;  // never freed, since they outlive Python
    index = index < 0 ? current_index : index;
    return defaults->try_emplace(index, getNewGenerator(index)).first->second;
  }
};

}  // namespace softgpu
