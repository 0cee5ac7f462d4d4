// The functions that Python calls through ctypes, and the hooks by which torch finds the device.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "autocast.h"
#include "kernels.h"

using namespace standin;

namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return state.device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return state.device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return new_generator(index); }
  bool isPinnedPtr(const void* data) const override { return pools.is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    c10::DataPtr resized = device_allocator.allocate(bytes);
    std::copy_n(static_cast<const char*>(storage.data()), std::min(bytes, storage.nbytes()), (char*)resized.get());
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(bytes);
  }
};

c10::KernelFunction kernel_named(const std::string& name) {
  using Kernel = c10::KernelFunction;
  static const std::map<std::string, Kernel> kernels = {
      {"host", Kernel::makeFromBoxedFunction<run_on_host>()},
      {"view", Kernel::makeFromBoxedFunction<run_as_is<c10::DispatchKey::CPU>>()},
      {"sparse", Kernel::makeFromBoxedFunction<run_as_is<c10::DispatchKey::SparseCPU>>()},
      {"copy", Kernel::makeFromBoxedFunction<copy>()},
      {"mps_fallback", Kernel::makeFromBoxedFunction<mps_fallback>()},
      {"fallthrough", Kernel::makeFallthrough()},
  };
  return kernels.at(name);
}

// A registration lasts as long as its handle does.
auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;

// Drops torch's warning that a kernel is being replaced, which the collectives' are.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void add_kernel(const c10::OperatorName& op, c10::DispatchKey key, c10::KernelFunction kernel) {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  registrations.push_back(
      c10::Dispatcher::singleton().registerImpl(op, key, std::move(kernel), std::nullopt, nullptr, "the stand-in"));
}

}  // namespace

extern "C" {

State* standin_state() { return &state; }

void standin_start() {
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, &device_allocator);
  c10::SetCPUAllocator(new HostAllocator, /*priority=*/1);
}

void standin_set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void standin_register(const char* op, const char* overload, const char* key, const char* kernel) {
  add_kernel({op, overload}, c10::parseDispatchKey(key), kernel_named(kernel));
}

// Casts the listed ops that torch also casts under `imitated_key`, such as "AutocastMPS".
void standin_register_autocast(const char* imitated_key) {
  for (auto& [op, boxed] : autocast::listed_ops()) {
    if (!c10::Dispatcher::singleton().findOp(op)->hasKernelForDispatchKey(c10::parseDispatchKey(imitated_key))) continue;
    add_kernel(op, c10::DispatchKey::AutocastPrivateUse1, c10::KernelFunction::makeFromBoxedKernel(boxed));
  }
}

void standin_register_fallback(const char* key, const char* kernel) {
  registrations.push_back(
      c10::Dispatcher::singleton().registerFallback(c10::parseDispatchKey(key), kernel_named(kernel), "the stand-in"));
}

}  // extern "C"
