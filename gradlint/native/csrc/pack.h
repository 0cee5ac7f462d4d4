// Pack<A>: WIDTH<A> neighbouring elements in the accumulator type A. Kernels are written against it alone, so
// the same text is SIMD code on the host and a warp's code on a GPU. Control flow must not depend on a lane.
//
// Every `count` says how many elements are left from the pointer on; lanes past it load as zero and are not stored.
#pragma once
#if defined(GRADLINT_GPU) || defined(GRADLINT_NO_VECTOR_TYPES) || !defined(__GNUC__)
#include "lanes_scalar.h"
#else
#include "lanes_vector.h"
#endif

#define EACH_VEC UNROLLED for (int u = 0; u < VECS; ++u)

namespace GRADLINT_TARGET {

template <class A> constexpr int WIDTH = VECS * LANES<A>;

// The one member of a team that writes what all of them know.
INLINE bool leader() { return member() == 0; }

template <class A> struct Pack {
  Vec<A> vec[VECS];

  static INLINE int clip(Index count) { return int(lesser<Index>(count, WIDTH<A>)); }

  static INLINE Pack all(A value) {
    Pack pack;
    EACH_VEC pack.vec[u] = value - Vec<A>{};  // x - 0 is x for every x, -0 included
    return pack;
  }

  template <class T> static INLINE Pack load(const T* from, Index count) {
    Pack pack;
    if (count >= WIDTH<A>) {
      EACH_VEC pack.vec[u] = load_lanes<A>(from + u * LANES<A>);
    } else {
      EACH_VEC pack.vec[u] = load_lanes<A>(from + u * LANES<A>, int(count) - u * LANES<A>);
    }
    return pack;
  }

  template <class T> static INLINE Pack load(const T* from, Index stride, Index count) {
    if (stride == 1) return load(from, count);
    Pack pack;
    EACH_VEC pack.vec[u] = gather_lanes<A>(from + u * LANES<A> * stride, stride, clip(count) - u * LANES<A>);
    return pack;
  }

  // A hint, for the loads that a CPU cannot foresee. The row need not exist, hence the unsigned arithmetic.
  template <class T> static INLINE void prefetch(const T* matrix, Index row, Index columns, Index column, Index count) {
    using Address = unsigned long long;
    const Address first = Address(matrix) + (Address(row) * columns + column) * sizeof(T);
    UNROLLED for (int i = 0; i < WIDTH<A>; i += 64 / sizeof(T))
      if (i < count) prefetch_line((const void*)(first + i * sizeof(T)));
  }

  template <class T> INLINE void store(T* to, Index count) const {
    if (count >= WIDTH<A>) {
      EACH_VEC store_lanes<A>(to + u * LANES<A>, vec[u]);
    } else {
      EACH_VEC store_lanes<A>(to + u * LANES<A>, vec[u], int(count) - u * LANES<A>);
    }
  }

  // to[lane * stride + i] = packs[i][lane], for i < length.
  template <class T>
  static INLINE void store_transposed(T* to, Index stride, const Pack* packs, int length, Index count) {
    for (int u = 0; u < VECS; ++u)
      store_lanes_transposed<A>(to + u * LANES<A> * stride, stride, length, clip(count) - u * LANES<A>,
                                [&](int i) INLINED { return packs[i].vec[u]; });
  }

  // Zero in the lanes whose key is another.
  INLINE Pack matching(const int* keys, int key, Index count) const {
    Pack pack;
    EACH_VEC pack.vec[u] = keep_matching_lanes<A>(vec[u], keys + u * LANES<A>, key, clip(count) - u * LANES<A>);
    return pack;
  }

  template <class F> INLINE void visit(Index count, F take) const {
    EACH_VEC visit_lanes<A>(vec[u], clip(count) - u * LANES<A>,
                            [&](int i, A value) INLINED { take(u * LANES<A> + i, value); });
  }

  // Zero in the lanes past count.
  INLINE Pack first(Index count) const {
    Pack pack = *this;
    if (count < WIDTH<A>) {
      EACH_VEC pack.vec[u] = lane_numbers<A>() < A(int(count) - u * LANES<A>) ? vec[u] : Vec<A>{};
    }
    return pack;
  }

  INLINE A sum() const {
    Vec<A> total{};
    EACH_VEC total += vec[u];
    return sum_lanes<A>(total);
  }

  // a > b ? then : otherwise, lane by lane.
  static INLINE Pack if_greater(Pack a, Pack b, Pack then, Pack otherwise) {
    EACH_VEC then.vec[u] = a.vec[u] > b.vec[u] ? then.vec[u] : otherwise.vec[u];
    return then;
  }

#define PACK_OPERATOR(op)                                       \
  friend INLINE Pack operator op(Pack a, Pack b) {              \
    EACH_VEC a.vec[u] = a.vec[u] op b.vec[u];                   \
    return a;                                                   \
  }                                                             \
  friend INLINE Pack operator op(Pack a, A b) { return a op all(b); }
  PACK_OPERATOR(+) PACK_OPERATOR(-) PACK_OPERATOR(*) PACK_OPERATOR(/)
#undef PACK_OPERATOR

  INLINE void operator+=(Pack other) { *this = *this + other; }
};

// How many packs cover a row.
template <class A> INLINE Index tiles(Index columns) { return ceil_div(columns, WIDTH<A>); }

// visit(j, count) for each pack of a run. A CPU gets a copy of the loop in which the count is known to be whole.
template <class A, class F> INLINE void along(Index length, F visit) {
  Index j = 0;
  if constexpr (TEAM == 1)
    for (; j + WIDTH<A> <= length; j += WIDTH<A>) visit(j, Index(WIDTH<A>));
  for (; j < length; j += WIDTH<A>) visit(j, TEAM == 1 ? lesser<Index>(length - j, WIDTH<A> - 1) : length - j);
}

// The same, for short runs in wide packs. Each branch tells the compiler which registers of the last pack are in use,
// and its copy of `visit` drops the others.
template <class A, class F> INLINE void along_narrow(Index length, F visit) {
  if constexpr (TEAM > 1 || LANES<A> < 16) {
    along<A>(length, visit);
  } else {
    along<A>(length, [&](Index j, Index count) INLINED {
      if (count > 3 * LANES<A>) visit(j, count);
      else if (count > 2 * LANES<A>) visit(j, count);
      else if (count == 2 * LANES<A>) visit(j, 2 * LANES<A>);
      else if (count > LANES<A>) visit(j, count);
      else visit(j, count);
    });
  }
}

}  // namespace GRADLINT_TARGET
