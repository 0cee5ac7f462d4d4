// Each device has a generator of its own, which gives other numbers than the host's does for the same seed.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "runtime.h"

namespace standin {

struct Generator final : at::CPUGeneratorImpl {
  explicit Generator(c10::Device device) {
    device_ = device;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
    set_current_seed(c10::default_rng_seed_val);
  }
  void set_current_seed(uint64_t seed) override {
    CPUGeneratorImpl::set_current_seed(seed);
    random64();
  }
};

inline at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(with_index({kType, index}));
}

// Python makes these and hands them over, so that both sides hold the same ones.
inline at::Generator* default_generators = new at::Generator[kMostDevices];

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  return default_generators[with_index({kType, index}).index()];
}

// Makes a CPU kernel draw from a device's generator, by lending its state to the host's default generator.
class DrawsFrom {
 public:
  explicit DrawsFrom(at::Generator generator) : generator(std::move(generator)) { swap_states(); }
  ~DrawsFrom() { swap_states(); }

 private:
  at::Generator generator;

  void swap_states() {
    auto* host = at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl();
    auto* device = generator.unsafeGetGeneratorImpl();
    auto host_state = host->get_state();
    host->set_state(*device->get_state());
    device->set_state(*host_state);
  }
};

}  // namespace standin
