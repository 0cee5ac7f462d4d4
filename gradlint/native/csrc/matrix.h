// Phases that several kernels share.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// The ordered combine: sums[g] is the sum of the g-th `group` rows of terms. Repeated until one row is left.
template <class T, class A> struct ColumnSums {
  const A* terms;  // [rows, columns]
  A* sums;         // [ceil(rows / group), columns]
  Index rows, columns, group;

  INLINE Index items() const { return ceil_div(rows, group) * tiles<A>(columns); }

  INLINE void operator()(Index item) const {
    const Index g = item / tiles<A>(columns), column = item % tiles<A>(columns) * WIDTH<A>;
    const Index end = lesser(rows, (g + 1) * group);
    Pack<A> total{};
    for (Index row = g * group; row < end; ++row)
      total += Pack<A>::load(terms + row * columns + column, columns - column);
    total.store(sums + g * columns + column, columns - column);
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
