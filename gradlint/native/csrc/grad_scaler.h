// The two steps of loss scaling.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// Unscales a list of dense tensors, a chunk of their concatenation per item. An element is tested before it is
// multiplied.
template <class T, class A> struct Unscale {
  const Index* table;  // each tensor's address, then where each begins in the concatenation, then the length of that
  const A* inv_scale;
  unsigned char* non_finite;  // [ceil(length / chunk)]
  Index tensors, length, chunk;

  INLINE Index items() const { return ceil_div(length, chunk); }

  INLINE void operator()(Index item) const {
    const Index *starts = table + tensors, begin = item * chunk, end = lesser(begin + chunk, length);
    Index tensor = 0;
    for (Index high = tensors; high - tensor > 1;) {
      const Index middle = (tensor + high) / 2;
      if (starts[middle] <= begin) tensor = middle;
      else high = middle;
    }
    const A factor = *inv_scale;
    Pack<A> zeros{};  // 0 * x is NaN exactly when x is not finite
    for (; starts[tensor] < end; ++tensor) {
      const Index from = greater(begin, starts[tensor]);
      T* data = reinterpret<T*>(table[tensor]) + (from - starts[tensor]);
      along<A>(lesser(end, starts[tensor + 1]) - from, [&](Index j, Index count) INLINED {
        const Pack<A> values = Pack<A>::load(data + j, count);
        zeros += values * A(0);
        if (factor != 1) (values * factor).store(data + j, count);
      });
    }
    const A zero = zeros.sum();
    if (leader()) non_finite[item] = zero != 0;
  }
};

template <class T, class A> struct UpdateScale {
  A* scale;
  int* growth_tracker;
  const A* found_inf;
  double growth_factor, backoff_factor;
  Index growth_interval;

  INLINE Index items() const { return 1; }

  INLINE void operator()(Index) const {
    if (!leader()) return;
    const Index successes = Index(*growth_tracker) + 1;
    if (*found_inf != 0) {
      *scale = A(*scale * backoff_factor);
      *growth_tracker = 0;
    } else if (successes == growth_interval) {
      const A grown = A(*scale * growth_factor);
      if (grown * 0 == 0) *scale = grown;
      *growth_tracker = 0;
    } else {
      *growth_tracker = int(successes);
    }
  }
};

}  // namespace GRADLINT_TARGET
