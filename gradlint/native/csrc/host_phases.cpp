// The phases for one instruction set. Everything is in the namespace GRADLINT_TARGET, and only C functions come
// from the standard library, so that the linker cannot hand one set's inline code to another.
#include <math.h>
#include <string.h>

#include "host.h"
#include "phases.h"

namespace GRADLINT_TARGET {

template <class Phase> constexpr bool REREADS = false;
template <class T, class A> constexpr bool REREADS<BatchNormForward<T, A>> = true;
template <class T, class A> constexpr bool REREADS<BatchNormBackward<T, A>> = true;

template <class Phase> INLINE Phase unpacked(const void* arguments) {
  Phase phase;
  memcpy(&phase, arguments, sizeof phase);
  return phase;
}

template <class Phase> Index count_items(const void* arguments) { return unpacked<Phase>(arguments).items(); }

template <class Phase> bool run_items(const void* arguments, Index begin, Index end) {
  const Phase phase = unpacked<Phase>(arguments);
  for (Index item = begin; item < end; ++item)
    if (!run_item(phase, item)) return false;
  return true;
}

template <class Phase> constexpr HostPhase described() {
  return {sizeof(Phase), REREADS<Phase>, count_items<Phase>, run_items<Phase>};
}

template <template <class, class> class Phase> const HostPhase* for_storage(int storage) {
  static constexpr HostPhase phases[] = {described<Phase<double, double>>(), described<Phase<float, float>>(),
                                         described<Phase<Half, float>>(), described<Phase<BFloat16, float>>()};
  return phases + storage;
}

const HostPhase* find(const char* name, int storage) {
#define MATCH(Phase) if (strcmp(name, #Phase) == 0) return for_storage<Phase>(storage);
  GRADLINT_PHASES(MATCH)
  return nullptr;
}

}  // namespace GRADLINT_TARGET
