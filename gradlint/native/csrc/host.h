// What the launcher knows of a phase that was compiled for one instruction set and one storage type.
#pragma once

struct HostPhase {
  long long argument_bytes;
  bool rereads;  // what the phase before has just read, of which a cache holds the end
  long long (*items)(const void* arguments);
  bool (*run)(const void* arguments, long long begin, long long end);  // false if an item refused its input
};

// Each is host_phases.cpp under other compiler flags. `storage` counts float64, float32, float16, bfloat16.
namespace baseline { const HostPhase* find(const char* name, int storage); }
namespace avx2 { const HostPhase* find(const char* name, int storage); }
namespace avx512 { const HostPhase* find(const char* name, int storage); }
