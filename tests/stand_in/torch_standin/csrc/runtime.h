// What a driver provides: devices, streams, events and synchronization. Kernels run at once, on the calling thread.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <vector>

namespace standin {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kMostDevices = 8;

// Python shares this through ctypes, so library.py declares the same fields in the same order.
struct State {
  int64_t device_count;
  int64_t has_float64;
  int64_t has_kernel_image;
  int64_t corrupts_peer_copies;
  int64_t falls_back_to_cpu;
  int64_t capturing;
  std::atomic<int64_t> kernels;
  std::atomic<int64_t> syncs;
  std::atomic<int64_t> syncs_in_capture;
  std::atomic<int64_t> bytes_to_host;
  std::atomic<int64_t> bytes_to_device;
};

inline State state;
inline thread_local c10::DeviceIndex current_device = 0;

// A non-blocking copy to pinned memory lands at the next sync, which is as late as a real one may.
inline std::vector<std::function<void()>>& pending_copies = *new std::vector<std::function<void()>>;
inline std::mutex pending_mutex;

inline void synchronize() {
  state.syncs++;
  if (state.capturing) {
    state.syncs_in_capture++;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
  }
  std::vector<std::function<void()>> copies;
  {
    std::lock_guard lock(pending_mutex);
    copies.swap(pending_copies);
  }
  for (auto& land : copies) land();
}

inline c10::Device with_index(c10::Device device) {
  TORCH_CHECK(device.index() < state.device_count, "CUDA error: invalid device ordinal");
  return device.has_index() ? device : c10::Device(kType, current_device);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Time = std::chrono::steady_clock::time_point;
  static inline thread_local c10::StreamId current_stream[kMostDevices] = {};
  static inline std::atomic<c10::StreamId> streams_made = 0;

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { current_device = with_index(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream[with_index(device).index()]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++streams_made); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    c10::Stream before = getStream(next.device());
    current_stream[next.device_index()] = next.id();
    return before;
  }
  bool queryStream(const c10::Stream&) const override { return pending_copies.empty(); }
  // Not marked `override`, because torch 2.11 does not have it.
  bool isStreamCapturing(const c10::Stream&) const { return state.capturing; }

  // An event holds the time at which it was recorded.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Time*>(*event);
    *event = new Time(std::chrono::steady_clock::now());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Time*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return pending_copies.empty(); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Time*>(end) - *static_cast<Time*>(start)).count();
  }

  void synchronizeEvent(void*) const override { synchronize(); }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(); }
};

}  // namespace standin
