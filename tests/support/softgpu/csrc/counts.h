// What the device has been asked to do: its launches, and the times that the host waited for it.
#pragma once

#include <c10/util/Exception.h>

#include <array>
#include <map>
#include <mutex>
#include <string>

namespace softgpu {

struct Settings {
  int64_t gpus = 1;
  int64_t capacity_bytes = 0;
  bool hollow = false;
  // New memory holds this byte. 0xff is NaN as a float and -1 as an integer, so reading what was never written shows.
  int64_t fill = 0xff;
  int64_t sync_debug_mode = 0;  // as torch.cuda.set_sync_debug_mode has it: 1 warns of each wait, and 2 raises
} settings;

// A hollow device skips the arithmetic of a tensor with this many elements.
constexpr int64_t LARGE = 1 << 14;
// It computes integers and masks up to this size, since routing and packing decide shapes by them.
constexpr int64_t MANY_INDICES = 1 << 22;

// This is set while a thread does what stands for something else, such as the copy that mirrors a collective.
thread_local bool is_uncounted = false;

struct Counts {
  std::mutex lock;
  std::map<std::string, std::array<double, 3>> work;  // the launches, bytes and FLOPs of each kernel
  std::map<std::string, int64_t> waits;
  bool has_queued_work = false;

  void add_launch(const std::string& kernel, double bytes, double flops) {
    if (is_uncounted) return;
    std::lock_guard guard(lock);
    auto& totals = work[kernel];
    totals[0] += 1;
    totals[1] += bytes;
    totals[2] += flops;
    has_queued_work = true;
  }

  // Reading a second result, with nothing launched since the first, waits for nothing.
  void add_wait(const std::string& cause) {
    if (is_uncounted) return;
    std::lock_guard guard(lock);
    if (!std::exchange(has_queued_work, false)) return;
    waits[cause] += 1;
    TORCH_CHECK(settings.sync_debug_mode != 2, "called a synchronizing CUDA operation: ", cause);
    if (settings.sync_debug_mode) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  }
} counts;

}  // namespace softgpu
