// The GPU entry points for one pair of types, STORAGE and ACCUMULATOR. A warp takes an item at a time.
#define GRADLINT_GPU
#define GRADLINT_TARGET gpu
#include "phases.h"

using namespace gpu;

template <class Phase> INLINE void run_items(const Phase& phase) {
  const Index teams_per_block = blockDim.x / TEAM, teams = gridDim.x * teams_per_block, items = phase.items();
  for (Index item = blockIdx.x * teams_per_block + threadIdx.x / TEAM; item < items; item += teams) phase(item);
}

#define ENTRY(Phase) \
  extern "C" __global__ void gradlint_##Phase(const Phase<STORAGE, ACCUMULATOR> phase) { run_items(phase); }
GRADLINT_PHASES(ENTRY)
