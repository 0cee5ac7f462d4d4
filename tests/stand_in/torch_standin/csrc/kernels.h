// The boxed kernels of the device. They hold an op to a GPU's rules, and leave the arithmetic to a host kernel.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/DeviceGuard.h>

#include "aliases.h"
#include "arguments.h"
#include "generators.h"

namespace standin {

// A profile registers its own kernels under this otherwise unused key. They get host tensors, as CPU kernels do.
constexpr c10::DispatchKey kImitation = c10::DispatchKey::PrivateUse2;

// Hides what a kernel does from autograd, autocast and Python's modes, as a real kernel's work is hidden.
class KernelScope {
 public:
  explicit KernelScope(c10::Device device) : on_device(device) {
    at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
    in_kernel = true;
  }
  ~KernelScope() {
    in_kernel = was_in_kernel;
    at::impl::PythonTorchFunctionTLS::set_disabled_state(torch_function);
  }

 private:
  c10::DeviceGuard on_device;
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::impl::TorchFunctionDisabledState torch_function = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  bool was_in_kernel = in_kernel;
};

inline void count_launch() {
  TORCH_CHECK(state.has_kernel_image, "CUDA error: no kernel image is available for execution on the device");
  state.kernels++;
}

// The message is MPS_ERROR_DOUBLE_NOT_SUPPORTED of aten/src/ATen/mps/EmptyTensor.cpp.
inline void check_dtype(const at::Tensor& tensor) {
  bool wide = tensor.scalar_type() == at::kDouble || tensor.scalar_type() == at::kComplexDouble;
  TORCH_CHECK_TYPE(
      state.has_float64 || !wide,
      "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
      "Please use float32 instead.");
}

inline c10::Device device_of(std::span<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) return with_index(argument.toDevice());
    visit_tensors(argument, [&](const at::Tensor& tensor) {
      if (!found && tensor.is_privateuseone()) found = tensor.device();
    });
  }
  return found.value_or(c10::Device(kType, current_device));
}

// A GPU reads a host scalar, and host indices in advanced indexing. Any other tensor must be on the op's device.
inline void check_same_device(const c10::OperatorHandle& op, std::span<c10::IValue> arguments, c10::Device device) {
  for (size_t i = 0; i < arguments.size(); i++) {
    const c10::Argument& declared = op.schema().arguments()[i];
    bool written = declared.alias_info() && declared.alias_info()->isWrite();
    bool indices = declared.name() == "indices" && arguments[i].isList();
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(
          tensor.device() == device || (tensor.is_cpu() && !written && (tensor.dim() == 0 || indices)),
          "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
          tensor.device(), "! (when checking argument for argument ", declared.name(), " in ", op.operator_name(), ")");
    });
  }
}

// The host must wait for an op that returns a number, or a tensor whose shape depends on values.
inline bool needs_sync(const c10::OperatorHandle& op, std::span<c10::IValue> arguments) {
  if (op.schema().name() != "aten::index") {
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  }
  bool has_mask = false;
  visit_tensors(arguments[1], [&](const at::Tensor& index) { has_mask |= index.scalar_type() == at::kBool; });
  return has_mask;
}

// Takes the generator out of the arguments, so that the CPU kernel uses the host's default one.
inline at::Generator take_generator(std::span<c10::IValue> arguments, c10::Device device) {
  for (c10::IValue& argument : arguments) {
    if (!argument.isGenerator()) continue;
    at::Generator given = std::exchange(argument, c10::IValue()).toGenerator();
    TORCH_CHECK(
        given.device().type() == kType,
        "Expected a '", kType, "' device type for generator but found '", given.device().type(), "'");
    return given;
  }
  return default_generator(device.index());
}

// Runs the profile's kernel for this op if it has one, or else the CPU's, on host aliases of the arguments.
inline void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  auto arguments = top(stack, op.schema().arguments().size());
  c10::Device device = device_of(arguments);
  check_same_device(op, arguments, device);
  if (!op.schema().name().starts_with("aten::empty") && op.schema().name() != "aten::resize_") count_launch();
  if (needs_sync(op, arguments)) {
    synchronize();
    state.bytes_to_host += sizeof(int64_t);
  }

  KernelScope scope(device);
  std::optional<DrawsFrom> draws;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace(take_generator(arguments, device));
  Aliases aliases;
  for (c10::IValue& argument : arguments) {
    if (argument.isDevice()) argument = c10::Device(c10::kCPU);
    map_tensors(argument, [&](const at::Tensor& tensor) { return aliases.on_host(tensor); });
  }
  if (op.hasKernelForDispatchKey(kImitation)) {
    op.callBoxedForDispatchKey(kImitation, *stack);
  } else {
    op.callBoxed(stack);
  }
  aliases.write_back();
  for (c10::IValue& result : top(stack, op.schema().returns().size())) {
    visit_tensors(result, check_dtype);
    map_tensors(result, [&](const at::Tensor& tensor) { return aliases.on_device(tensor, device); });
  }
}

// Views only change metadata, and the sparse CPU kernels are built from other ops, so both take device tensors.
template <c10::DispatchKey key>
void run_as_is(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(key, *stack);
}

// This is aten/src/ATen/mps/MPSFallback.mm, with its messages.
inline void mps_fallback(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      state.falls_back_to_cpu,
      "The operator '", op.operator_name(), "' is not currently implemented for the MPS device. As a temporary fix, "
      "you can set the environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use the CPU as a fallback for this op.");
  TORCH_WARN_ONCE(
      "The operator '", op.operator_name(), "' is not currently supported on the MPS backend and will fall back to "
      "run on the CPU. This may have performance implications.");
  synchronize();
  run_on_host(op, stack);
}

// The kernel of aten::_copy_from, which every copy to, from or between devices reaches.
inline void copy(const c10::OperatorHandle&, Stack* stack) {
  bool non_blocking = torch::jit::pop(*stack).toBool();
  at::Tensor to = torch::jit::pop(*stack).toTensor();
  at::Tensor from = torch::jit::pop(*stack).toTensor();
  stack->emplace_back(to);
  if (to.numel() == 0) return;

  bool lands_later = non_blocking && to.is_cpu() && pools.is_pinned(to.const_data_ptr());
  if (to.is_cpu() ? !lands_later : from.is_cpu() && !non_blocking) synchronize();
  if (to.is_cpu()) state.bytes_to_host += to.nbytes();
  if (from.is_cpu()) state.bytes_to_device += to.nbytes();

  c10::Device device = to.is_cpu() ? from.device() : to.device();
  KernelScope scope(device);
  Aliases aliases;
  at::Tensor source = aliases.on_host(from), target = aliases.on_host(to);
  if (lands_later) {
    std::lock_guard lock(pending_mutex);
    pending_copies.emplace_back([device, target, values = source.clone()] {
      KernelScope scope(device);
      target.copy_(values);
    });
    return;
  }
  target.copy_(source);
  bool between_devices = !from.is_cpu() && !to.is_cpu() && from.device() != to.device();
  if (between_devices && state.corrupts_peer_copies) target.as_strided({}, {}).zero_();
}

}  // namespace standin
