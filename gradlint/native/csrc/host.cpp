// The host library's C interface: the choice of instruction set, and threads.
#include "host.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "tensor_list.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace {

// Two functions of the OpenMP runtime that torch has loaded.
struct OpenMp {
  void (*parallel)(void (*work)(void*), void* job, unsigned threads, unsigned flags);
  int (*thread_number)();
};

constexpr int SHARES_PER_THREAD = 8;

// Each counter has a cache line to itself, so that a thread which takes its own shares waits for no other.
struct alignas(64) Counter : std::atomic<int> {
  Counter() : std::atomic<int>(0) {}
};

struct Job {
  const HostPhase* phase;
  const void* arguments;
  long long items;
  const OpenMp* openmp;
  std::vector<Counter> taken;  // how many of each thread's shares
  std::atomic<bool> accepted{true};

  // A thread begins with the run of items that torch's own ops would give it, which its cache may still hold.
  // Then it helps the others.
  void work(int thread) {
    const int threads = int(taken.size()), shares = SHARES_PER_THREAD * threads;
    for (int step = 0; step < threads; ++step) {
      const int owner = (thread + step) % threads;
      for (int turn; taken[owner] < SHARES_PER_THREAD && (turn = taken[owner]++) < SHARES_PER_THREAD;) {
        const long long share = owner * SHARES_PER_THREAD + (phase->rereads ? SHARES_PER_THREAD - 1 - turn : turn);
        if (!phase->run(arguments, items * share / shares, items * (share + 1) / shares)) accepted = false;
      }
    }
  }
};

void work_in_team(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  job.work(job.openmp->thread_number());
}

// No thread outlives the call, so there is no pool for a fork to break.
void work_on_new_threads(Job& job, int threads) {
  std::vector<std::thread> helpers;
  try {
    for (int thread = 1; thread < threads; ++thread) helpers.emplace_back(&Job::work, &job, thread);
  } catch (const std::exception&) {  // the threads that did start take all the items
  }
  job.work(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

// The best instruction set that this build and this CPU share: 0 baseline, 1 AVX2, 2 AVX-512.
EXPORT int gradlint_instruction_set() {
#ifdef GRADLINT_X86_LEVELS
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return wide ? 2 : 1;
#else
  return 0;
#endif
}

// Null if there is no such phase, or if its arguments have another size: the library is from another version.
EXPORT const HostPhase* gradlint_find(const char* name, int storage, long long argument_bytes,
                                      [[maybe_unused]] int instruction_set) {
  auto find = baseline::find;
#ifdef GRADLINT_X86_LEVELS
  if (instruction_set > 0) find = instruction_set == 1 ? avx2::find : avx512::find;
#endif
  const HostPhase* phase = find(name, storage);
  return phase && phase->argument_bytes == argument_bytes ? phase : nullptr;
}

// Torch's OpenMP threads spin between its ops, and threads of our own would compete with them. So they do the
// work where `openmp` is given. Returns 0 if an item refused its input.
EXPORT int gradlint_run(const HostPhase* phase, const void* arguments, int threads, const OpenMp* openmp) {
  const long long items = phase->items(arguments);
  if (threads <= 1 || items <= 1) return phase->run(arguments, 0, items);
  Job job{phase, arguments, items, openmp, std::vector<Counter>(threads)};
  if (openmp) openmp->parallel(work_in_team, &job, threads, 0);
  else work_on_new_threads(job, int(std::min<long long>(threads, items)));
  return job.accepted;
}

EXPORT int gradlint_tabulate(const tensor_list::Exchange* exchange, tensor_list::ListItem item, void* list,
                             long long count, long long* table) {
  return tensor_list::tabulate(exchange, item, list, count, table);
}

// Faulting a fresh buffer in by 4 KiB pages takes longer than any kernel here takes to fill it. Only a hint.
EXPORT void gradlint_prefer_huge_pages([[maybe_unused]] unsigned long long address, [[maybe_unused]] long long bytes) {
#ifdef MADV_HUGEPAGE
  constexpr unsigned long long page = 2 << 20;
  const unsigned long long begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}
