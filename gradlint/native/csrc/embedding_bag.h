// Embedding bag. The gradient of its table is summed in embedding.h.
#pragma once
#include "embedding.h"

namespace GRADLINT_TARGET {

enum BagMode : Index { SUM = 0, MEAN = 1, MAX = 2 };

// How much of a first-level cache the prefetched rows may take.
constexpr Index PREFETCHED_BYTES = 16384;

// Tells the compiler how many packs to sum at once.
template <int N> struct Packs { static constexpr int COUNT = N; };

// A bag ends where the next offset says, or else with the indices. Positions after the last bag get the bag `bags`.
template <class T, class A> struct BagForward {
  const T* weight;       // [rows, columns]
  const Index* indices;  // [positions]
  const Index* offsets;  // [bounds], which is bags or bags + 1
  const A* factors;      // [positions] or null: the per-sample weights
  T* output;             // [bags, columns]
  Index* bag_of;         // [positions] or null
  Index* sizes;          // [bags] or null: padding left out
  int* winners;          // [bags, columns] in MAX mode, else null: the row that each maximum came from
  Index positions, bounds, bags, rows, columns, padding, mode;

  using P = Pack<A>;
  static constexpr Index BLOCK = 256, RUN = 8;
  static constexpr Index EXACT = 1 << 24;  // float32 counts this far

  // A warp takes one pack of one bag. A CPU takes enough whole bags to make its checks vector loops.
  INLINE Index group() const { return TEAM == 1 ? lesser<Index>(1 + 1024 * bags / (positions + 1), 128) : 1; }
  INLINE Index parts() const { return TEAM == 1 ? 1 : greater<Index>(tiles<A>(columns), 1); }
  INLINE Index items() const { return ceil_div(bags, group()) * parts(); }
  INLINE Index bound(Index bag) const { return bag < bounds ? offsets[bag] : positions; }

  // The positions [begin, end) of a bag, of which `size` are not padding. Prefetching looks `ahead` of them.
  struct Bag { Index begin, end, size, ahead; };

  INLINE P row(const Bag& bag, Index i, Index column, Index count) const {
    P::prefetch(weight, indices[i + bag.ahead], columns, column, count);
    return P::load(weight + indices[i] * columns + column, count);
  }

  template <int N> INLINE void put(const P* total, Index size, T* to, Index count) const {
    UNROLLED for (int n = 0; n < N; ++n)
      (mode == MEAN && size ? total[n] / A(size) : total[n]).store(to + n * WIDTH<A>, count);
  }

  // Sums N neighbouring packs of `count` elements in one pass over the indices.
  template <int N> INLINE void add_up(const Bag& bag, Index column, Index count, T* to) const {
    P total[N] = {};
    for (Index block = bag.begin; block < bag.end; block += BLOCK) {
      const Index stop = lesser(block + BLOCK, bag.end);
      P partial[N] = {};
      const auto add = [&](Index i, A factor) INLINED {
        UNROLLED for (int n = 0; n < N; ++n) partial[n] += row(bag, i, column + n * WIDTH<A>, count) * factor;
      };
      if (factors || bag.size < bag.end - bag.begin) {
        for (Index i = block; i < stop; ++i)
          if (indices[i] != padding) add(i, factors ? factors[i] : A(1));
      } else {
        for (Index i = block; i < stop; ++i) add(i, 1);
      }
      UNROLLED for (int n = 0; n < N; ++n) total[n] += partial[n];
    }
    put<N>(total, bag.size, to + column, count);
  }

  // The same for the bags [low, high), if none is longer than a block or has factors or padding. Most bags are such,
  // and so short that every instruction counts. It checks each index as it reads it, and is false at a bad one.
  template <int N> INLINE bool add_up_plain(Index low, Index high, Index ahead, Index column, Index count) const {
    const T* table = weight + column;
    const Index* index = indices + offsets[low];
    for (Index b = low; b < high; ++b) {
      const Index* end = indices + bound(b + 1);
      const Index size = end - index;
      P total[N] = {};
      UNROLLED_TWICE for (; index != end; ++index) {
        if (!below(*index, rows)) return false;
        UNROLLED for (int n = 0; n < N; ++n) {
          P::prefetch(table, index[ahead], columns, n * WIDTH<A>, count);
          total[n] += P::load(table + *index * columns + n * WIDTH<A>, count);
        }
      }
      put<N>(total, size, output + b * columns + column, count);
    }
    return true;
  }

  INLINE P maximum(const Bag& bag, Index column, Index count, int* winner) const {
    Index begin = bag.begin, end = bag.end;
    while (begin < end && indices[begin] == padding) ++begin;
    P best = begin < end ? row(bag, begin, column, count) : P{};
    if (begin == end) best.visit(count, [&](int j, A) { winner[j] = 0; });
    for (Index block = begin; block < end; block += EXACT) {
      P place = P::all(block == begin ? 0 : -1);  // counted from the block's start
      for (Index i = block, stop = lesser(block + EXACT, end); i < stop; ++i) {
        if (indices[i] == padding) continue;
        const P values = row(bag, i, column, count);
        place = P::if_greater(values, best, P::all(A(i - block)), place);
        best = P::if_greater(values, best, values, best);
      }
      place.visit(count, [&](int j, A at) { if (at >= 0) winner[j] = int(indices[block + int(at)]); });
    }
    return best;
  }

  INLINE bool operator()(Index item) const {
    const Index low = item / parts() * group(), high = lesser(bags, low + group()), start = offsets[low];
    const Index reach = lesser<Index>(AHEAD, 1 + PREFETCHED_BYTES / (columns * sizeof(T) + 1));
    const Index stop = bound(high), ahead = stop <= positions - reach ? reach : 0;
    Index bad = offsets[0] != 0 || start < 0 || stop > positions, padded = 0;
    for (Index b = low; b + 1 < high; ++b) bad += offsets[b] > offsets[b + 1];
    if (bad || offsets[high - 1] > stop) return false;
    Index long_bags = stop - offsets[high - 1] > BLOCK;
    for (Index b = low; b + 1 < high; ++b) long_bags += offsets[b + 1] - offsets[b] > BLOCK;
    const bool may_be_plain = mode != MAX && !factors && !long_bags && columns;
    if (!may_be_plain || padding >= 0)
      for (Index i = start; i < stop; ++i) bad += !below(indices[i], rows), padded += indices[i] == padding;
    if (bad) return false;
    const bool plain = may_be_plain && !padded;

    const Index first = item % parts() * WIDTH<A>, last = TEAM == 1 ? columns : lesser(columns, first + WIDTH<A>);
    const auto each_bag = [&](auto visit) INLINED {
      for (Index b = low; b < high; ++b) {
        Bag bag{offsets[b], bound(b + 1), bound(b + 1) - offsets[b], ahead};
        if (padded)
          for (Index i = bag.begin; i < bag.end; ++i) bag.size -= indices[i] == padding;
        visit(bag, b);
      }
    };
    if (mode == MAX) {
      each_bag([&](const Bag& bag, Index b) INLINED {
        along<A>(last - first, [&](Index j, Index count) INLINED {
          const Index at = b * columns + first + j;
          maximum(bag, first + j, count, winners + at).store(output + at, count);
        });
      });
    } else {
      const auto add_up_all = [&](auto packs, Index column, Index count) INLINED {
        constexpr int N = decltype(packs)::COUNT;
        if (plain) bad += !add_up_plain<N>(low, high, ahead, column, count);
        else each_bag([&](const Bag& bag, Index b) INLINED { add_up<N>(bag, column, count, output + b * columns); });
      };
      Index column = first;
      if constexpr (TEAM == 1)
        for (; column + 2 * WIDTH<A> <= last; column += 2 * WIDTH<A>) add_up_all(Packs<2>{}, column, WIDTH<A>);
      along_narrow<A>(last - column, [&](Index j, Index count) INLINED { add_up_all(Packs<1>{}, column + j, count); });
      if (bad) return false;
    }

    if (sizes && first == 0 && leader()) each_bag([&](const Bag& bag, Index b) INLINED { sizes[b] = bag.size; });
    if (!bag_of || first > 0) return true;
    for (Index b = low; b < high + (high == bags); ++b) {
      Index i = bound(b) + member();
      const Index end = bound(b + 1);
      if constexpr (TEAM == 1)  // whole vectors, of which the item's later bags overwrite the excess
        for (; i < end && i + RUN <= stop; i += RUN)
          for (Index j = 0; j < RUN; ++j) bag_of[i + j] = b;
      for (; i < end; i += TEAM) bag_of[i] = b;
    }
    return true;
  }
};

// The gradient of the per-sample weights: one dot product per position.
template <class T, class A> struct BagFactorBackward {
  const T* grad_output;  // [bags, columns]
  const T* weight;
  const Index* indices;
  const Index* bag_of;
  A* grad_factors;  // [positions]
  Index positions, bags, columns, padding;

  INLINE Index items() const { return positions; }

  INLINE void operator()(Index i) const {
    Pack<A> products{};
    if (indices[i] != padding && bag_of[i] != bags) {
      const T *grad = grad_output + bag_of[i] * columns, *row = weight + indices[i] * columns;
      along<A>(columns, [&](Index j, Index count) INLINED {
        Pack<A>::prefetch(weight, indices[lesser(i + AHEAD, positions - 1)], columns, j, count);
        products += Pack<A>::load(grad + j, count) * Pack<A>::load(row + j, count);
      });
    }
    const A total = products.sum();
    if (leader()) grad_factors[i] = total;
  }
};

}  // namespace GRADLINT_TARGET
