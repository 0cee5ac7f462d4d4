// Device memory is host memory under another label, so a tensor crosses between the two without a copy.
#pragma once

#include <ATen/core/Tensor.h>

#include "memory.h"

namespace standin {

inline c10::DataPtr pointer_into(const c10::Storage& owner, c10::Device device) {
  auto drop_owner = [](void* context) { delete static_cast<c10::Storage*>(context); };
  return {const_cast<void*>(owner.data()), new c10::Storage(owner), drop_owner, device};
}

inline c10::Storage storage_alias(const c10::Storage& storage, c10::Device device) {
  c10::Allocator* allocator = c10::GetAllocator(device.type());
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), pointer_into(storage, device), allocator, true};
}

inline void copy_geometry(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline at::Tensor tensor_alias(const at::Tensor& tensor, c10::Storage storage) {
  using Key = c10::DispatchKey;
  c10::DispatchKeySet keys(storage.device().is_cpu() ? Key::CPU : Key::PrivateUse1);
  for (Key flag : {Key::Conjugate, Key::Negative, Key::ZeroTensor}) {
    if (tensor.key_set().has(flag)) keys = keys.add(flag);
  }
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  copy_geometry(tensor, alias);
  return alias;
}

// The host aliases of one op's arguments. Tensors that share a storage on the device share one on the host.
class Aliases {
 public:
  at::Tensor on_host(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
    c10::Storage storage;
    for (const Pair& pair : pairs) {
      if (pair.device.is_same(tensor)) return pair.host;
      if (pair.device.is_alias_of(tensor)) storage = pair.host_storage;
    }
    if (!storage) storage = storage_alias(tensor.storage(), c10::kCPU);
    pairs.push_back({tensor, tensor_alias(tensor, storage), storage});
    return pairs.back().host;
  }

  at::Tensor on_device(const at::Tensor& result, c10::Device device) const {
    if (!result.defined()) return result;
    for (const Pair& pair : pairs) {
      if (pair.host.is_same(result)) return pair.device;
    }
    for (const Pair& pair : pairs) {
      if (pair.host_storage.is_alias_of(result.storage())) return tensor_alias(result, pair.device.storage());
    }
    return tensor_alias(result, storage_alias(result.storage(), device));
  }

  // A kernel may have resized an argument, or given it another storage.
  void write_back() const {
    for (const auto& [device, host, host_storage] : pairs) {
      if (!host.storage().is_alias_of(host_storage)) {
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage_alias(host.storage(), device.device()));
      } else if (host_storage.data() != device.storage().data()) {
        device.storage().set_data_ptr_noswap(pointer_into(host_storage, device.device()));
        device.storage().set_nbytes(host_storage.nbytes());
      }
      bool same = host.sizes() == device.sizes() && host.strides() == device.strides();
      if (!same || host.storage_offset() != device.storage_offset()) copy_geometry(host, device);
    }
  }

 private:
  struct Pair {
    at::Tensor device, host;
    c10::Storage host_storage;
  };
  std::vector<Pair> pairs;
};

}  // namespace standin
