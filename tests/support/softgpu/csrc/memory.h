// The device's memory and pinned memory. Both are the host's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include "counts.h"

namespace softgpu {

using at::Tensor;
using c10::Device;
using c10::DispatchKey;
constexpr auto CUDA = c10::DeviceType::CUDA;

thread_local c10::DeviceIndex current_index = 0;

struct Usage {
  std::mutex lock;
  int64_t allocated = 0;
  int64_t peak = 0;  // torch.cuda reads and resets this one
  int64_t counted_peak = 0;  // and the counts of a step, this one

  void add(int64_t bytes) {
    std::lock_guard guard(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= 0 || allocated + bytes <= settings.capacity_bytes,
                     "HIP out of memory. Tried to allocate ", bytes >> 20, " MiB. GPU ", int(current_index),
                     " has a total capacity of ", settings.capacity_bytes >> 30, " GiB of which ",
                     (settings.capacity_bytes - allocated) >> 20, " MiB is free.");
    allocated += bytes;
    peak = std::max(peak, allocated);
    counted_peak = std::max(counted_peak, allocated);
  }
} usage;

// A hollow device maps its large blocks and never touches them, so they take none of the host's memory.
bool is_only_mapped(int64_t bytes) { return settings.hollow && bytes >= LARGE; }

struct DeviceMemory final : c10::Allocator {
  struct Block {
    void* data;
    int64_t bytes;
  };

  c10::DataPtr allocate(size_t wanted) override {
    const int64_t bytes = (wanted + 511) / 512 * 512;  // as torch's caching allocator rounds
    usage.add(bytes);
    void* data = nullptr;
    if (is_only_mapped(bytes)) {
      data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      TORCH_CHECK(data != MAP_FAILED, "The hollow device cannot map ", bytes, " bytes: ", strerror(errno));
    } else if (bytes) {
      data = memset(c10::alloc_cpu(bytes), settings.fill, bytes);
    }
    return {data, new Block{data, bytes}, release, Device(CUDA, current_index)};
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    usage.add(-block->bytes);
    if (is_only_mapped(block->bytes)) {
      munmap(block->data, block->bytes);
    } else {
      c10::free_cpu(block->data);
    }
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (bytes && !is_only_mapped(bytes)) memcpy(to, from, bytes);
  }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  static inline std::mutex lock;
  static inline std::map<const char*, size_t> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard guard(lock);
    blocks[static_cast<char*>(data)] = bytes;
    return {data, data, release, Device(at::kCPU)};
  }

  static void release(void* data) {
    std::lock_guard guard(lock);
    blocks.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }

  static bool holds(const void* data) {
    std::lock_guard guard(lock);
    auto block = blocks.upper_bound(static_cast<const char*>(data));
    return block != blocks.begin() && (--block, data < block->first + block->second);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_memory;

Tensor tensor_over(c10::Storage storage, DispatchKey key, const Tensor& like) {
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) made.unsafeGetTensorImpl()->set_wrapped_number(true);
  return made;
}

// Returns a CPU tensor over the same bytes.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  TORCH_CHECK(tensor.storage().nbytes() || !tensor.numel(), "illegal memory access: this tensor's storage was freed");
  auto* kept = new c10::Storage(tensor.storage());
  c10::DataPtr data(kept->mutable_data(), kept, [](void* own) { delete static_cast<c10::Storage*>(own); }, at::kCPU);
  return tensor_over({{}, kept->nbytes(), std::move(data), c10::GetCPUAllocator(), true}, DispatchKey::CPU, tensor);
}

// Returns a copy of a CPU tensor, or new memory in the layout of a meta tensor.
Tensor on_device(const Tensor& tensor, Device device) {
  c10::DeviceGuard guard(device);
  c10::Storage storage({}, tensor.storage().nbytes(), &device_memory, true);
  if (storage.nbytes() && !tensor.is_meta()) memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  return tensor_over(std::move(storage), DispatchKey::CUDA, tensor);
}

void resize_storage(const Tensor& tensor, int64_t bytes) {
  c10::DeviceGuard guard(tensor.device());
  const auto& storage = tensor.storage();
  auto data = device_memory.allocate(bytes);
  device_memory.copy_data(data.get(), storage.data(), std::min<size_t>(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

}  // namespace softgpu
