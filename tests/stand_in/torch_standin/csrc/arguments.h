// Reads and rewrites the tensors in the arguments of a boxed op.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace standin {

using Stack = torch::jit::Stack;

inline void visit_tensors(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) visit_tensors(element, visit);
}

inline void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    // The caller still holds the list that it passed.
    c10::impl::GenericList changed(value.toList().elementType());
    for (c10::IValue element : value.toListRef()) {
      map_tensors(element, change);
      changed.push_back(std::move(element));
    }
    value = std::move(changed);
  }
}

// Returns the top `count` values of the stack, which are an op's arguments before it runs and its results after.
inline std::span<c10::IValue> top(Stack* stack, size_t count) {
  return {stack->data() + stack->size() - count, count};
}

}  // namespace standin
