// The two steps of loss scaling.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// Unscales a whole list of dense tensors, a chunk per item. An element is tested before it is multiplied.
template <class T, class A> struct Unscale {
  struct Entry { T* data; Index size, first_chunk; };

  const Entry* entries;  // [tensors]
  const A* inv_scale;
  unsigned char* non_finite;  // [chunks]
  Index tensors, chunks, chunk;

  INLINE Index items() const { return chunks; }

  INLINE void operator()(Index item) const {
    Index low = 0, high = tensors;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      if (entries[middle].first_chunk <= item) low = middle;
      else high = middle;
    }
    const Entry entry = entries[low];
    const Index begin = (item - entry.first_chunk) * chunk, end = lesser(begin + chunk, entry.size);
    const A factor = *inv_scale;
    Pack<A> zeros{};  // 0 * x is NaN exactly when x is not finite
    along<A>(end - begin, [&](Index j, Index count) INLINED {
      const Pack<A> values = Pack<A>::load(entry.data + begin + j, count);
      zeros += values * A(0);
      if (factor != 1) (values * factor).store(entry.data + begin + j, count);
    });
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
