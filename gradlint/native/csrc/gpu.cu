// The GPU entry points for one pair of types, STORAGE and ACCUMULATOR. A warp takes an item at a time.
#define GRADLINT_GPU
#define GRADLINT_TARGET gpu
#include "phases.h"

using namespace gpu;

template <class Phase> INLINE void run_items(const Phase& phase) {
  const Index teams_per_block = blockDim.x / TEAM, teams = gridDim.x * teams_per_block, items = phase.items();
  for (Index item = blockIdx.x * teams_per_block + threadIdx.x / TEAM; item < items; item += teams) {
    // As in torch, bad input stops the stream, so that the host never waits for a check.
    const bool indices_are_in_range = run_item(phase, item);
    assert(indices_are_in_range);
  }
}

#define ENTRY(Phase) \
  extern "C" __global__ void gradlint_##Phase(const Phase<STORAGE, ACCUMULATOR> phase) { run_items(phase); }
GRADLINT_PHASES(ENTRY)
