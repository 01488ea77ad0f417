// Registers the software GPU with torch, and gives its Python half the operators `torch.ops.softgpu`.
#include <malloc.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "attention_choice.h"
#include "host_kernel.h"

namespace softgpu {

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(CUDA)));
  return at::detail::empty_strided_generic(size, stride, &device_memory, c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(CUDA)));
  return at::detail::empty_generic(size, &device_memory, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

// On a GPU each of these is one kernel with no temporaries. The CPU composes them of other operators.
bool is_fused_on_a_gpu(const std::string& name) {
  static Names fused{"aten::copy_",      "aten::convolution",    "aten::convolution_backward",
                     "aten::_chunk_cat", "aten::_chunk_cat.out", "aten::split_with_sizes_copy.out"};
  return fused.count(name) || (name.starts_with("aten::_foreach_") && !name.ends_with("out"));
}

// Gives the CPU's kernel to every operator that has none for the device yet.
void install(int64_t gpus, int64_t capacity_bytes, bool hollow) {
  settings = {gpus, capacity_bytes, hollow, hollow ? 0 : 0xff};
  // Freed blocks are kept for reuse, as a GPU's are. Otherwise most of a step is spent in page faults.
  mallopt(M_MMAP_MAX, hollow ? 65536 : 0);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  c10::SetAllocator(CUDA, &device_memory);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);

  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl("empty.memory_format", TORCH_FN(empty));
  aten->impl("empty_strided", TORCH_FN(empty_strided));
  aten->impl("_fused_sdp_choice", TORCH_FN(choose_attention));
  for (const auto& each : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findOp(each);
    const auto name = c10::toString(each);
    if (!name.starts_with("aten::") || name.find("for_cpu") != std::string::npos) continue;
    if (!op->hasSchema() || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || is_fused_on_a_gpu(name)) {
      aten->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

// Returns the work, the waits and the peak of memory since the last call.
std::tuple<c10::Dict<std::string, std::vector<double>>, c10::Dict<std::string, int64_t>, int64_t> take_counts() {
  std::scoped_lock guard(counts.lock, usage.lock);
  c10::Dict<std::string, std::vector<double>> work;
  c10::Dict<std::string, int64_t> waits;
  for (const auto& [kernel, totals] : std::exchange(counts.work, {}))
    work.insert(kernel, std::vector(totals.begin(), totals.end()));
  for (const auto& [cause, times] : std::exchange(counts.waits, {})) waits.insert(cause, times);
  return {work, waits, std::exchange(usage.counted_peak, usage.allocated)};
}

// Returns a plain sum and the factor of a PREMUL_SUM, which Python cannot read from an operator's argument.
std::tuple<c10::intrusive_ptr<c10d::ReduceOp>, double> split_premultiplied_sum(c10::intrusive_ptr<c10d::ReduceOp> op) {
  const auto& factor = static_cast<const c10d::PreMulSumSupplement&>(*op->supplement_);
  const double value =
      factor.tensor_factor.defined() ? on_host(factor.tensor_factor).item<double>() : factor.double_factor;
  return {c10::make_intrusive<c10d::ReduceOp>(c10d::ReduceOp::SUM), value};
}

TORCH_LIBRARY(softgpu, library) {
  library.def("install", install);
  library.def("on_host", on_host);
  library.def("is_large", is_large);
  library.def("resize_storage", resize_storage);
  library.def("default_generator",
              [](int64_t index) { return at::globalContext().defaultGenerator(Device(CUDA, index)); });
  library.def("memory", [] { return std::vector<int64_t>{usage.allocated, usage.peak}; });
  library.def("fill_new_memory_with", [](int64_t byte) { settings.fill = byte; });
  library.def("set_sync_debug_mode", [](int64_t mode) { settings.sync_debug_mode = mode; });
  library.def("reset_peak", [] { usage.peak = usage.allocated; });
  library.def("add_launch",
              [](std::string kernel, double bytes, double flops) { counts.add_launch(kernel, bytes, flops); });
  library.def("add_wait", [](std::string cause) { counts.add_wait(cause); });
  library.def("set_uncounted", [](bool value) { return std::exchange(is_uncounted, value); });
  library.def("take_counts", take_counts);
  library.def("split_premultiplied_sum", split_premultiplied_sum);
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace softgpu

namespace at {
static RegistererCUDAHooksRegistry hooks("CUDAHooks", CUDAHooksRegistry(),
                                         RegistererCUDAHooksRegistry::DefaultCreator<softgpu::Hooks>);
}  // namespace at
