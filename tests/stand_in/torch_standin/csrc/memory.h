// A caching allocator with the block sizes, best fit, splitting and merging of c10/cuda/CUDACachingAllocator.cpp.
// A freed block keeps its contents, and a new segment holds zeros.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <map>
#include <set>

#include "runtime.h"

namespace standin {

constexpr size_t kMiB = 1 << 20;
constexpr size_t kCapacity = 8192 * kMiB;
// Pinned host memory comes from a pool of its own, after those of the devices.
constexpr int kPinned = kMostDevices;

class Pools {
 public:
  struct Usage {
    int64_t allocated = 0, peak = 0, reserved = 0;
  };
  Usage usage[kMostDevices + 1];

  void* allocate(int pool, size_t bytes) {
    if (bytes == 0) return nullptr;
    std::lock_guard lock(mutex);
    size_t size = round_up(bytes, 512);
    bool small = size <= kMiB;
    auto& free = free_blocks[pool][small];
    auto fit = free.lower_bound({size, nullptr});
    char* start = fit == free.end() ? new_segment(pool, size) : free.extract(fit).value().second;
    Block& block = blocks.at(start);
    size_t rest = block.size - size;
    if (rest > (small ? 0 : kMiB)) {
      blocks[start + size] = {rest, block.segment, pool, small, false};
      free.insert({rest, start + size});
      block.size = size;
    }
    block.in_use = true;
    usage[pool].allocated += block.size;
    usage[pool].peak = std::max(usage[pool].peak, usage[pool].allocated);
    return start;
  }

  // Returns false if the pointer did not come from here.
  bool release(void* pointer) {
    std::lock_guard lock(mutex);
    auto block = blocks.find(static_cast<char*>(pointer));
    if (block == blocks.end()) return false;
    usage[block->second.pool].allocated -= block->second.size;
    block->second.in_use = false;
    auto& free = free_blocks[block->second.pool][block->second.small];
    if (auto next = std::next(block); next != blocks.end() && can_merge(block->second, next->second)) {
      free.erase({next->second.size, next->first});
      block->second.size += next->second.size;
      blocks.erase(next);
    }
    if (block != blocks.begin() && can_merge(std::prev(block)->second, block->second)) {
      auto previous = std::prev(block);
      free.erase({previous->second.size, previous->first});
      previous->second.size += block->second.size;
      blocks.erase(block);
      block = previous;
    }
    free.insert({block->second.size, block->first});
    return true;
  }

  void empty_cache() {
    std::lock_guard lock(mutex);
    unmap_free_segments();
  }

  bool is_pinned(const void* pointer) {
    std::lock_guard lock(mutex);
    auto after = blocks.upper_bound(static_cast<char*>(const_cast<void*>(pointer)));
    if (after == blocks.begin()) return false;
    auto& [start, block] = *std::prev(after);
    return block.pool == kPinned && pointer < start + block.size;
  }

 private:
  struct Block {
    size_t size;
    char* segment;
    int pool;
    bool small, in_use;
  };
  std::mutex mutex;
  std::map<char*, Block> blocks;
  // Size and address, for each pool, with large and small blocks apart.
  std::set<std::pair<size_t, char*>> free_blocks[kMostDevices + 1][2];

  static size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }
  static bool can_merge(const Block& a, const Block& b) { return a.segment == b.segment && !a.in_use && !b.in_use; }

  char* new_segment(int pool, size_t wanted) {
    size_t size = wanted <= kMiB ? 2 * kMiB : wanted < 10 * kMiB ? 20 * kMiB : round_up(wanted, 2 * kMiB);
    if (usage[pool].reserved + size > kCapacity) unmap_free_segments();
    void* memory = usage[pool].reserved + size > kCapacity
        ? MAP_FAILED
        : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK_WITH(
        OutOfMemoryError, memory != MAP_FAILED, "CUDA out of memory. Tried to allocate ", size / kMiB, " MiB.");
    char* start = static_cast<char*>(memory);
    blocks[start] = {size, start, pool, wanted <= kMiB, false};
    usage[pool].reserved += size;
    return start;
  }

  void unmap_free_segments() {
    for (auto next = blocks.begin(); next != blocks.end();) {
      auto [start, block] = *next++;
      bool whole = start == block.segment && (next == blocks.end() || next->second.segment != start);
      if (block.in_use || !whole) continue;
      free_blocks[block.pool][block.small].erase({block.size, start});
      usage[block.pool].reserved -= block.size;
      blocks.erase(start);
      munmap(start, block.size);
    }
  }
};

// It is never destroyed, because tensors are still freed while the process exits.
inline Pools& pools = *new Pools;

inline void release(void* pointer) {
  if (!pools.release(pointer)) c10::free_cpu(pointer);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = pools.allocate(current_device, bytes);
    return {data, data, release, c10::Device(kType, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { pools.empty_cache(); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override { pools.usage[device].peak = pools.usage[device].allocated; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = pools.usage[device].allocated;
    stats.allocated_bytes[0].peak = pools.usage[device].peak;
    stats.reserved_bytes[0].current = pools.usage[device].reserved;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {kCapacity - pools.usage[device].reserved, kCapacity};
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = pools.allocate(kPinned, bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

inline thread_local bool in_kernel = false;

// Replaces torch's host allocator, so that what a CPU kernel allocates on the device's behalf is device memory.
struct HostAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = in_kernel ? pools.allocate(current_device, bytes) : c10::alloc_cpu(bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace standin
