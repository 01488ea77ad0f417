// Runs an operator's CPU kernel on the device's memory, under a GPU's rules on mixing devices and on waiting.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "runtime.h"

namespace softgpu {

using c10::IValue;
using Names = const std::set<std::string_view>;

Names VIEWS{"as_strided",      "view", "_reshape_alias", "unfold", "view_as_real",
            "view_as_complex", "set_", "is_set_to",      "resize_"};
Names COPIES{"copy_", "_foreach_copy_"};
Names INDEXING{"index", "_index_put_impl_"};
// Beside the pointwise operators, these take a CPU tensor of no dimensions as a number.
Names TAKE_NUMBERS{"fill_",        "masked_fill_", "index_fill_",      "where",
                   "lerp",         "lerp_",        "floor_divide",     "floor_divide_",
                   "isin",         "index",        "_index_put_impl_", "_fused_adam_",
                   "_fused_adamw_"};
// The host needs their result, or its size.
Names WAITING{"_local_scalar_dense", "nonzero",           "masked_select", "equal", "bincount", "_unique2",
              "unique_dim",          "unique_consecutive"};
// They overwrite their first argument without reading it.
Names OVERWRITING{"copy_", "_foreach_copy_", "fill_", "zero_", "normal_", "uniform_"};
// They read only as much of their first argument as they return.
Names GATHERING{"index", "index_select", "gather"};

// Returns the value with `change` applied to each tensor that it is or holds.
template <class Change>
IValue map_tensors(const IValue& value, Change&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

template <class Visit>
void visit_tensors(const IValue& value, Visit&& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const auto& each : value.toListRef()) visit_tensors(each, visit);
}

double bytes_of(const IValue& value) {
  double bytes = 0;
  visit_tensors(value, [&](const Tensor& each) { bytes += std::min(each.nbytes(), each.storage().nbytes()); });
  return bytes;
}

bool is_large(const Tensor& tensor) {
  return tensor.numel() >= (tensor.is_floating_point() || tensor.is_complex() ? LARGE : MANY_INDICES);
}

class HostKernel {
 public:
  HostKernel(const c10::OperatorHandle& op, std::vector<IValue> given)
      : op(op),
        schema(op.schema()),
        name(std::string_view(schema.name()).substr(strlen("aten::"))),
        given(std::move(given)),
        device(find_device()) {}

  void run(torch::jit::Stack& stack) {
    check_devices();
    const bool is_skipped = skips_arithmetic();
    if (is_skipped && knows_outputs()) {
      stack.resize(stack.size() + schema.returns().size());
    } else {
      call(stack, is_skipped);
    }
    const auto first = stack.end() - schema.returns().size();
    double new_bytes = 0;
    for (size_t i = 0; i < schema.returns().size(); i++) {
      if (const auto* argument = aliased_by(schema.returns()[i])) {
        first[i] = *argument;
      } else {
        first[i] = map_tensors(first[i], [&](const Tensor& each) { return on_device(each, device); });
        new_bytes += bytes_of(first[i]);
      }
    }
    count(new_bytes);
    // Skipped sums are zeros, whose logarithm would end a run as diverged.
    if (settings.hollow && name == "_local_scalar_dense" && first->isDouble() && !std::isfinite(first->toDouble()))
      *first = 0.0;
  }

 private:
  const c10::OperatorHandle& op;
  const c10::FunctionSchema& schema;
  const std::string_view name;
  const std::vector<IValue> given;
  const Device device;

  bool is_written(size_t place) const {
    const auto* alias = schema.arguments()[place].alias_info();
    return alias && alias->isWrite();
  }

  Device find_device() const {
    std::optional<Device> found;
    for (const auto& each : given) {
      if (each.isDevice() && each.toDevice().is_cuda() && each.toDevice().has_index()) return each.toDevice();
      visit_tensors(each, [&](const Tensor& tensor) {
        if (!found && tensor.is_cuda()) found = tensor.device();
      });
    }
    return found.value_or(Device(CUDA, current_index));
  }

  void check_devices() const {
    if (COPIES.count(name)) return;
    const bool takes_numbers = op.hasTag(at::Tag::pointwise) || TAKE_NUMBERS.count(name) ||
                               name.starts_with("_foreach_") ||
                               schema.overload_name().find("Tensor") != std::string::npos;
    for (size_t i = 0; i < given.size(); i++) {
      const auto& argument = schema.arguments()[i].name();
      visit_tensors(given[i], [&](const Tensor& tensor) {
        const bool is_number = takes_numbers && !tensor.dim() && (!is_written(i) || name.starts_with("_foreach_"));
        const bool is_index = INDEXING.count(name) && argument == "indices";
        TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (is_number || is_index)),
                    "Expected all tensors to be on the same device, but ", name, " has ", argument, " on ",
                    tensor.device(), " and other tensors on ", device);
      });
    }
  }

  bool skips_arithmetic() const {
    bool has_large = false;
    for (const auto& each : given) visit_tensors(each, [&](const Tensor& tensor) { has_large |= is_large(tensor); });
    return settings.hollow && has_large && !WAITING.count(name);
  }

  // Says whether the shapes of all its outputs are known already: it has no new ones, and no empty `out=`.
  bool knows_outputs() const {
    for (size_t i = 0; i < given.size(); i++) {
      if (schema.arguments()[i].is_out() && given[i].isTensor() && !given[i].toTensor().numel()) return false;
    }
    return std::ranges::all_of(schema.returns(), [&](const auto& each) { return aliased_by(each); });
  }

  // Calls the CPU's kernel or, for shapes alone, the meta device's.
  void call(torch::jit::Stack& stack, bool for_shapes) const {
    std::vector<std::pair<Tensor, Tensor>> written;
    for (size_t i = 0; i < given.size(); i++) {
      if (given[i].isDevice()) {
        stack.emplace_back(Device(for_shapes ? at::kMeta : at::kCPU));
      } else if (schema.arguments()[i].name() == "generator") {
        const auto& usual = at::globalContext().defaultGenerator(device);
        stack.emplace_back(draw_from(given[i].isNone() ? usual : given[i].toGenerator()));
      } else {
        stack.push_back(map_tensors(given[i], [&](const Tensor& tensor) -> Tensor {
          auto alias =
              for_shapes
                  ? Tensor(at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()))
                  : on_host(tensor);
          if (is_written(i) && tensor.is_cuda()) written.emplace_back(tensor, alias);
          return alias;
        }));
      }
    }
    const c10::impl::ExcludeDispatchKeyGuard beneath_every_mode(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
        c10::DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot}));
    op.callBoxed(stack);
    for (const auto& [tensor, alias] : written) follow_resize(tensor, alias);
  }

  // The kernel may have resized an `out=`.
  static void follow_resize(const Tensor& tensor, const Tensor& alias) {
    if (alias.is_meta()) {
      if (alias.storage().nbytes() > tensor.storage().nbytes()) resize_storage(tensor, alias.storage().nbytes());
    } else if (alias.storage().data() != tensor.storage().data()) {
      resize_storage(tensor, alias.storage().nbytes());
      memcpy(tensor.storage().mutable_data(), alias.storage().data(), alias.storage().nbytes());
    }
    if (!tensor.sizes().equals(alias.sizes()) || !tensor.strides().equals(alias.strides())) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }

  const IValue* aliased_by(const c10::Argument& result) const {
    for (size_t i = 0; result.alias_info() && i < given.size(); i++) {
      const auto* alias = schema.arguments()[i].alias_info();
      if (alias && *alias == *result.alias_info()) return &given[i];
    }
    return nullptr;
  }

  bool waits_for_device() const {
    bool waits = WAITING.count(name) || (name == "repeat_interleave" && given.back().isNone());
    if (COPIES.count(name)) {
      const bool is_blocking = !given[2].toBool();
      visit_tensors(given[0], [&](const Tensor& to) {
        waits |= to.is_cpu() && (is_blocking || !PinnedMemory::holds(to.data_ptr()));
      });
      visit_tensors(given[1], [&](const Tensor& from) { waits |= from.is_cpu() && is_blocking; });
    }
    if (INDEXING.count(name)) {  // it finds a mask's places, and copies indices that are on the CPU
      visit_tensors(given[1], [&](const Tensor& index) {
        waits |= (index.is_cpu() && index.dim()) || index.scalar_type() == at::kBool;
      });
    }
    return waits;
  }

  void count(double new_bytes) const {
    if (waits_for_device()) counts.add_wait(std::string(name));
    const bool only_reads_back =
        name == "_local_scalar_dense" || (name == "copy_" && given[0].toTensor().is_cpu() && waits_for_device());
    if (only_reads_back) return;
    double bytes = new_bytes;
    for (size_t i = 0; i < given.size(); i++) {
      const bool is_read_too = is_written(i) && !schema.arguments()[i].is_out() && !OVERWRITING.count(name);
      const double own = bytes_of(given[i]) * (is_read_too ? 2 : 1);
      bytes += !i && GATHERING.count(name) && new_bytes ? std::min(own, new_bytes) : own;
    }
    counts.add_launch(std::string(name), bytes, 0);
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (VIEWS.count(std::string_view(op.schema().name()).substr(strlen("aten::")))) {
    return op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
  }
  HostKernel(op, torch::jit::pop(*stack, op.schema().arguments().size())).run(*stack);
}

}  // namespace softgpu
