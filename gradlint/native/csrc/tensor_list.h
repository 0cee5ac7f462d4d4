// Reads a Python list of tensors through DLPack's C exchange API, which is several times as fast as asking each tensor
// from Python. The caller passes every function as a pointer, so the library still links neither Python nor libtorch.
#pragma once
#include <algorithm>
#include <cstdint>
#include <vector>

namespace tensor_list {

// DLTensor and DLPackExchangeAPI, as major version 1 of DLPack lays them out.
struct View {
  char* data;
  std::int32_t device_type, device_index, dimensions;
  std::uint32_t dtype;  // its code, bits and lanes
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  const void *older, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, View* out);  // may be null; sets a Python exception if it fails
};

using ListItem = void* (*)(void* list, std::intptr_t index);  // PyList_GetItem

constexpr int CPU = 1;

// The number of elements, or -1 if they are not contiguous.
inline long long dense_length(const View& view) {
  long long length = 1;
  for (int axis = view.dimensions; axis-- > 0; length *= view.shape[axis])
    if (view.shape[axis] > 1 && view.strides && view.strides[axis] != length) return -1;
  return length;
}

// Fills the table of the phase Unscale. False unless the tensors are all contiguous, on the CPU and of one dtype,
// and none is listed twice. The caller holds the GIL.
inline bool tabulate(const Exchange* exchange, ListItem item, void* list, long long count, long long* table) {
  if (exchange->major != 1 || !exchange->view) return false;
  long long* starts = table + count;
  std::vector<long long> used;
  used.reserve(count);
  std::uint32_t dtype = 0;
  starts[0] = 0;
  for (long long i = 0; i < count; ++i) {
    View view;
    void* tensor = item(list, i);
    if (!tensor || exchange->view(tensor, &view) != 0) return false;
    if (i == 0) dtype = view.dtype;
    const long long length = dense_length(view);
    if (view.device_type != CPU || view.dtype != dtype || length < 0 || (length && !view.data)) return false;
    table[i] = reinterpret_cast<std::intptr_t>(view.data) + view.byte_offset;
    starts[i + 1] = starts[i] + length;
    if (length) used.push_back(table[i]);
  }
  std::sort(used.begin(), used.end());
  return std::adjacent_find(used.begin(), used.end()) == used.end();
}

}  // namespace tensor_list
