// Phases that several kernels share.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// Refuses a value outside [0, limit).
template <class T, class A> struct CheckRange {
  const Index* values;
  Index count, limit;

  static constexpr Index BLOCK = 1024;

  INLINE Index items() const { return ceil_div(count, BLOCK); }

  INLINE bool operator()(Index item) const {
    Index outside = 0;
    for (Index i = item * BLOCK + member(), end = lesser(count, (item + 1) * BLOCK); i < end; i += TEAM)
      outside += !below(values[i], limit);
    return outside == 0;
  }
};

// The ordered combine, of two matrices at once: row g of the sums is the sum of the g-th `group` rows of the terms.
// It is repeated until one row is left.
template <class T, class A> struct PairSums {
  const A* terms[2];  // [rows, columns]
  A* sums[2];         // [ceil(rows / group) or 1, columns]
  Index rows, columns, group;

  INLINE Index items() const { return greater<Index>(ceil_div(rows, group), 1) * tiles<A>(columns); }

  INLINE void operator()(Index item) const {
    const Index g = item / tiles<A>(columns), column = item % tiles<A>(columns) * WIDTH<A>;
    const Index end = lesser(rows, (g + 1) * group);
    UNROLLED for (int side = 0; side < 2; ++side) {
      Pack<A> total{};
      for (Index row = g * group; row < end; ++row)
        total += Pack<A>::load(terms[side] + row * columns + column, columns - column);
      total.store(sums[side] + g * columns + column, columns - column);
    }
  }
};

template <class T, class A> struct Transpose {
  const T* from;  // [batch, rows, columns]
  T* to;          // [batch, columns, rows]
  Index batch, rows, columns;

  INLINE Index items() const { return batch * tiles<A>(columns) * ceil_div(rows, SPAN); }

  INLINE void operator()(Index item) const {
    const Index spans = ceil_div(rows, SPAN), row = item % spans * SPAN;
    const Index column = item / spans % tiles<A>(columns) * WIDTH<A>;
    const Index matrix = item / spans / tiles<A>(columns) * rows * columns;
    const int length = int(lesser<Index>(SPAN, rows - row));
    Pack<A> packs[SPAN];
    for (int i = 0; i < length; ++i)
      packs[i] = Pack<A>::load(from + matrix + (row + i) * columns + column, columns - column);
    Pack<A>::store_transposed(to + matrix + column * rows + row, rows, packs, length, columns - column);
  }
};

}  // namespace GRADLINT_TARGET
