// Lanes as threads: each of the TEAM threads that share an item holds one element of a Vec.
// On a GPU the team is a warp. For a host compiler without vector types it is a single thread.
#pragma once
#include "formats.h"

namespace GRADLINT_TARGET {

#ifdef GRADLINT_GPU
constexpr int TEAM = 32, VECS = 4, SPAN = 8;
INLINE int member() { return threadIdx.x % TEAM; }

// A butterfly: every thread ends with the same bits. All 32 threads must call it together.
template <class A> INLINE A sum_lanes(A value) {
  UNROLLED for (int distance = TEAM / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}
#else
constexpr int TEAM = 1, VECS = 16, SPAN = 64;
INLINE int member() { return 0; }
template <class A> INLINE A sum_lanes(A value) { return value; }
#endif

template <class A> using Vec = A;
template <class A> constexpr int LANES = TEAM;

INLINE void prefetch_line(const void*) {}

template <class A> INLINE A lane_numbers() { return A(member()); }

template <class A, class T> INLINE A load_lanes(const T* from) { return widen(from[member()]); }
template <class A, class T> INLINE A load_lanes(const T* from, int count) {
  return member() < count ? load_lanes<A>(from) : A(0);
}

template <class A, class T> INLINE void store_lanes(T* to, A value) { narrow(to[member()], value); }
template <class A, class T> INLINE void store_lanes(T* to, A value, int count) {
  if (member() < count) store_lanes<A>(to, value);
}

template <class A, class T> INLINE A gather_lanes(const T* from, Index stride, int count) {
  return member() < count ? widen(from[member() * stride]) : A(0);
}

template <class A> INLINE A keep_matching_lanes(A value, const int* keys, int key, int count) {
  return member() < count && keys[member()] == key ? value : A(0);
}

template <class A, class F> INLINE void visit_lanes(A value, int count, F visit) {
  if (member() < count) visit(member(), value);
}

// to[lane * stride + i] = vec_at(i)[lane], for i < length and lane < count.
template <class A, class T, class F>
INLINE void store_lanes_transposed(T* to, Index stride, int length, int count, F vec_at) {
  if (member() < count)
    for (int i = 0; i < length; ++i) narrow(to[member() * stride + i], vec_at(i));
}

}  // namespace GRADLINT_TARGET
