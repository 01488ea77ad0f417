// Which kernel scaled_dot_product_attention takes on ROCm, with AOTriton 0.12 or later.
//
// The rules are those of PyTorch's aten/src/ATen/native/transformers/cuda/sdp_utils.cpp. The checks that all
// devices share come from torch's own header.
#pragma once

#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>

namespace softgpu {

constexpr int64_t LARGEST_HEAD = 512;

bool is_half(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
}

bool suits_both_kernels(const sdp::sdp_params& call) {
  const auto &q = call.query, &k = call.key, &v = call.value;
  return sdp::check_tensor_shapes(call, false) && q.dtype() == k.dtype() && q.dtype() == v.dtype() &&
         q.sym_size(-1) == k.sym_size(-1) && q.sym_size(-1) <= LARGEST_HEAD && v.sym_size(-1) <= LARGEST_HEAD &&
         sdp::check_nonzero_sequence_lengths_dense(call, false);
}

bool suits_flash(const sdp::sdp_params& call) {
  const auto &q = call.query, &k = call.key, &v = call.value;
  return at::globalContext().userEnabledFlashSDP() && suits_both_kernels(call) && is_half(q) && !call.attn_mask &&
         q.sym_size(-1) == v.sym_size(-1) && (!call.is_causal || q.sym_size(-2) == k.sym_size(-2)) &&
         sdp::check_batch_size_and_num_heads_dense</*supports_gqa=*/true>(call, false) &&
         sdp::check_last_dim_stride_equals_1_dense</*ignore_singleton_dim=*/true>(call, false);
}

bool suits_efficient(const sdp::sdp_params& call) {
  const auto &q = call.query, &v = call.value;
  const int64_t alignment = is_half(q) ? 8 : 4;
  return at::globalContext().userEnabledMemEfficientSDP() && suits_both_kernels(call) &&
         (is_half(q) || q.scalar_type() == at::kFloat) && q.sym_size(-1) % alignment == 0 &&
         v.sym_size(-1) % alignment == 0 &&
         (!call.attn_mask || call.attn_mask->scalar_type() == at::kBool || call.attn_mask->dtype() == q.dtype()) &&
         sdp::check_batch_size_and_num_heads_dense</*supports_gqa=*/false>(call, false) &&
         sdp::check_last_dim_stride_equals_1_dense</*ignore_singleton_dim=*/false>(call, false);
}

int64_t choose_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal, std::optional<double>,
                         bool enable_gqa) {
  const sdp::sdp_params call{q, k, v, mask, dropout, is_causal, enable_gqa};
  for (const auto kernel : at::globalContext().sDPPriorityOrder()) {
    if ((kernel == at::SDPBackend::flash_attention && suits_flash(call)) ||
        (kernel == at::SDPBackend::efficient_attention && suits_efficient(call)) ||
        (kernel == at::SDPBackend::math && at::globalContext().userEnabledMathSDP())) {
      return int64_t(kernel);
    }
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

}  // namespace softgpu
