// Runs gpu.cu on the host, thread by thread. The 32 threads of a warp are coroutines that meet only at a shuffle,
// and blocks and warps run last to first, so a kernel that leans on lockstep or on order goes wrong.
#define _XOPEN_SOURCE 700
#include <math.h>
#include <string.h>
#include <ucontext.h>

struct Dim { unsigned x; };
static Dim threadIdx, blockIdx, blockDim, gridDim;

constexpr int WARP = 32;
static ucontext_t scheduler, threads[WARP];
static bool finished[WARP];
static void (*kernel)();
static const void* parameter;

static void wait_for_the_warp() { swapcontext(&threads[threadIdx.x % WARP], &scheduler); }

template <class A> A __shfl_xor_sync(unsigned, A value, int distance) {
  static A offered[WARP];
  offered[threadIdx.x % WARP] = value;
  wait_for_the_warp();
  const A taken = offered[threadIdx.x % WARP ^ distance];
  wait_for_the_warp();
  return taken;
}

static bool asserted;
#define assert(condition) asserted |= !(condition)
#define __global__
#include "gpu.cu"

static void thread_main() {
  kernel();
  finished[threadIdx.x % WARP] = true;
}

// False if some threads wait at a shuffle that others never reach.
static bool run_warp(unsigned first_thread) {
  static char stacks[WARP][1 << 17];
  for (int lane = 0; lane < WARP; ++lane) {
    getcontext(&threads[lane]);
    threads[lane].uc_stack.ss_sp = stacks[lane];
    threads[lane].uc_stack.ss_size = sizeof stacks[lane];
    threads[lane].uc_link = &scheduler;
    makecontext(&threads[lane], thread_main, 0);
    finished[lane] = false;
  }
  int done = 0;
  while (done == 0) {
    for (int lane = WARP; lane-- > 0; done += finished[lane]) {
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler, &threads[lane]);
    }
  }
  return done == WARP;
}

// 1 if a warp diverged, 2 if an assert failed.
static int run_grid(unsigned blocks, unsigned block_size) {
  gridDim.x = blocks, blockDim.x = block_size, asserted = false;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
    for (unsigned warp = block_size / WARP; warp-- > 0;)
      if (!run_warp(warp * WARP)) return 1;
  return asserted ? 2 : 0;
}

#define EMULATE(Phase)                                                                                       \
  extern "C" int emulate_gradlint_##Phase(unsigned blocks, unsigned block_size, const void** parameters) {   \
    parameter = parameters[0];                                                                               \
    kernel = [] { gradlint_##Phase(*static_cast<const Phase<STORAGE, ACCUMULATOR>*>(parameter)); };          \
    return run_grid(blocks, block_size);                                                                     \
  }
GRADLINT_PHASES(EMULATE)
