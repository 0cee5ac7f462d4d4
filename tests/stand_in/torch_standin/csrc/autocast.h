// The cast policies of aten/src/ATen/autocast_mode.h, as boxed kernels.
#pragma once

#include <ATen/autocast_mode.h>

#include "arguments.h"
#include "runtime.h"

namespace standin::autocast {

using Policy = void(const c10::OperatorHandle& op, std::span<c10::IValue> arguments);

inline bool is_eligible(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

inline void cast(std::span<c10::IValue> arguments, at::ScalarType dtype) {
  for (c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
  }
}

inline void lower_precision_fp(const c10::OperatorHandle&, std::span<c10::IValue> arguments) {
  cast(arguments, at::autocast::get_autocast_dtype(kType));
}

inline void fp32(const c10::OperatorHandle&, std::span<c10::IValue> arguments) { cast(arguments, at::kFloat); }

inline void fp32_set_opt_dtype(const c10::OperatorHandle& op, std::span<c10::IValue> arguments) {
  c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && is_eligible(arguments[0].toTensor())) dtype = at::kFloat;
}

inline void promote(const c10::OperatorHandle&, std::span<c10::IValue> arguments) {
  at::ScalarType widest = at::autocast::get_autocast_dtype(kType);
  for (const c10::IValue& argument : arguments) {
    visit_tensors(argument, [&](const at::Tensor& tensor) {
      if (!is_eligible(tensor) || tensor.scalar_type() == widest) return;
      TORCH_CHECK(
          tensor.scalar_type() == at::kFloat || widest == at::kFloat,
          "Unexpected floating ScalarType in at::autocast::prioritize");
      widest = at::kFloat;
    });
  }
  cast(arguments, widest);
}

template <Policy policy>
void kernel(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below_autocast(c10::DispatchKey::AutocastPrivateUse1);
  policy(op, top(stack, op.schema().arguments().size()));
  op.callBoxed(stack);
}

struct Listed {
  c10::OperatorName op;
  c10::BoxedKernel boxed;
};

template <Policy policy>
void list(std::vector<Listed>& listed, std::initializer_list<c10::OperatorName> ops) {
  for (const auto& op : ops) listed.push_back({op, c10::BoxedKernel::makeFromFunction<kernel<policy>>()});
}

// Returns the ops of torch's own lists, which CUDA and ROCm use, each with the kernel of its policy.
inline std::vector<Listed> listed_ops() {
  std::vector<Listed> listed;
#define NAME(op, ...) {"aten::" #op, #__VA_ARGS__},
  list<lower_precision_fp>(listed, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  list<fp32>(listed, {AT_FORALL_FP32(NAME)});
  list<fp32_set_opt_dtype>(listed, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
  list<promote>(listed, {AT_FORALL_PROMOTE(NAME)});
#undef NAME
  return listed;
}

}  // namespace standin::autocast
