// Embedding and embedding bag. The backward groups the positions by index, in their own order, and the owner of
// each row of the table sums that row's terms.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

enum BagMode : Index { SUM = 0, MEAN = 1, MAX = 2 };

// How many positions ahead a row is prefetched.
constexpr Index AHEAD = 24;

template <class T, class A> struct EmbeddingForward {
  const T* weight;       // [rows, columns]
  const Index* indices;  // [positions]
  T* output;             // [positions, columns]
  Index positions, columns;

  INLINE Index items() const { return positions; }

  INLINE void operator()(Index position) const {
    const T* from = weight + indices[position] * columns;
    T* to = output + position * columns;
    if constexpr (TEAM == 1) memcpy(to, from, columns * sizeof(T));
    else for (Index j = member(); j < columns; j += TEAM) to[j] = from[j];
  }
};

template <class T, class A> struct BagForward {
  const T* weight;       // [rows, columns]
  const Index* indices;  // [positions]
  const Index* offsets;  // [bags]: where each begins
  const A* factors;      // [positions] or null: the per-sample weights
  T* output;             // [bags, columns]
  Index* bag_of;         // [positions]
  Index* sizes;          // [bags]: padding left out
  int* winners;          // [bags, columns] in MAX mode: the row that each maximum came from
  Index positions, bags, columns, padding, mode;

  static constexpr Index BLOCK = 256;

  INLINE Index items() const { return bags * greater<Index>(tiles<A>(columns), 1); }

  INLINE void operator()(Index item) const {
    using P = Pack<A>;
    const Index per_bag = items() / bags, bag = item / per_bag, column = item % per_bag * WIDTH<A>;
    const Index begin = offsets[bag], end = bag + 1 < bags ? offsets[bag + 1] : positions, left = columns - column;
    Index size = 0;
    P result{};
    if (mode == MAX) {
      P place{};  // counted from begin: exact in float32 up to 2^24, which the caller checks
      for (Index i = begin; i < end; ++i) {
        P::prefetch(weight + indices[lesser(i + AHEAD, positions - 1)] * columns + column);
        if (indices[i] == padding) continue;
        const P row = P::load(weight + indices[i] * columns + column, left), here = P::all(A(i - begin));
        place = size ? P::if_greater(row, result, here, place) : here;
        result = size++ ? P::if_greater(row, result, row, result) : row;
      }
      int* winner = winners + bag * columns + column;
      place.visit(left, [&](int j, A at) { winner[j] = size ? int(indices[begin + Index(at)]) : 0; });
    } else {
      for (Index block = begin; block < end; block += BLOCK) {
        P partial{};
        for (Index i = block; i < lesser(block + BLOCK, end); ++i) {
          P::prefetch(weight + indices[lesser(i + AHEAD, positions - 1)] * columns + column);
          if (indices[i] == padding) continue;
          partial += P::load(weight + indices[i] * columns + column, left) * (factors ? factors[i] : A(1));
          ++size;
        }
        result += partial;
      }
      if (mode == MEAN && size) result = result / A(size);
    }
    result.store(output + bag * columns + column, left);
    if (column > 0) return;
    if (leader()) sizes[bag] = size;
    for (Index i = begin + member(); i < end; i += TEAM) bag_of[i] = bag;
  }
};

// The gradient of the per-sample weights: one dot product per position.
template <class T, class A> struct BagFactorBackward {
  const T* grad_output;  // [bags, columns]
  const T* weight;
  const Index* indices;
  const Index* bag_of;
  A* grad_factors;  // [positions]
  Index positions, columns, padding;

  INLINE Index items() const { return positions; }

  INLINE void operator()(Index i) const {
    const T *grad = grad_output + bag_of[i] * columns, *row = weight + indices[i] * columns;
    Pack<A> products{};
    if (indices[i] != padding)
      for (Index j = 0; j < columns; j += WIDTH<A>)
        products += Pack<A>::load(grad + j, columns - j) * Pack<A>::load(row + j, columns - j);
    const A total = products.sum();
    if (leader()) grad_factors[i] = total;
  }
};

// A stable counting sort, in one item. It serves the host; a GPU has torch's radix sort.
template <class T, class A> struct GroupByIndex {
  const Index* indices;
  Index* order;   // [positions]: sorted by index
  Index* starts;  // [rows + 1]: where each row's run begins in order
  Index positions, rows;

  INLINE Index items() const { return 1; }

  INLINE void operator()(Index) const {
    if (!leader()) return;
    for (Index row = 0; row <= rows; ++row) starts[row] = 0;
    for (Index i = 0; i < positions; ++i) ++starts[indices[i]];
    for (Index row = 0; row < rows; ++row) starts[row + 1] += starts[row];
    for (Index i = positions; i-- > 0;) order[--starts[indices[i]]] = i;
  }
};

template <class T, class A> struct EmbeddingTerms {
  const T* grad_output;  // [bags or positions, columns]
  const Index* indices;
  const Index* order;
  const Index* bag_of;   // null for a plain embedding
  const Index* sizes;    // MEAN mode, else null
  const int* winners;    // MAX mode, else null
  const A* factors;      // or null
  A* partials;           // [positions / block, columns]
  Index positions, columns, padding, block;

  // The sum of the terms at [begin, end) of the sorted order, which all belong to one row.
  INLINE Pack<A> sum(Index row, Index begin, Index end, Index column) const {
    using P = Pack<A>;
    P total{};
    for (Index i = begin; i < end; ++i) {
      const Index position = order[i], source = bag_of ? bag_of[position] : position;
      if (!bag_of) P::prefetch(grad_output + order[lesser(i + AHEAD, positions - 1)] * columns + column);
      const P term = P::load(grad_output + source * columns + column, columns - column);
      if (!winners) {
        total += term * (factors ? factors[position] : sizes ? 1 / A(sizes[source]) : A(1));
      } else if (i == 0 || indices[order[i - 1]] != row || bag_of[order[i - 1]] != source) {  // once per bag
        total += term.matching(winners + source * columns + column, int(row), columns - column);
      }
    }
    return total;
  }
};

// Sums each block of the sorted order that lies within one row, so that a hot token is shared out.
template <class T, class A> struct EmbeddingPartials : EmbeddingTerms<T, A> {
  INLINE Index items() const { return this->positions / this->block * tiles<A>(this->columns); }

  INLINE void operator()(Index item) const {
    const Index columns = this->columns, b = item / tiles<A>(columns), column = item % tiles<A>(columns) * WIDTH<A>;
    const Index begin = b * this->block, end = begin + this->block, row = this->indices[this->order[begin]];
    if (row != this->padding && row == this->indices[this->order[end - 1]])
      this->sum(row, begin, end, column).store(this->partials + b * columns + column, columns - column);
  }
};

template <class T, class A> struct EmbeddingBackward : EmbeddingTerms<T, A> {
  const Index* starts;
  T* grad_weight;  // [rows, columns]
  Index rows, by_frequency;

  INLINE Index items() const { return rows; }

  INLINE void operator()(Index row) const {
    const Index columns = this->columns, block = this->block;
    const Index begin = starts[row], end = row == this->padding ? begin : starts[row + 1];
    if (begin == end) {  // most rows of a large table
      for (Index column = 0; column < columns; column += WIDTH<A>)
        Pack<A>{}.store(grad_weight + row * columns + column, columns - column);
      return;
    }
    // The run is a head, the whole blocks [first, last), and a tail.
    const Index first = ceil_div(begin, block), last = end / block, head = first < last ? first * block : end;
    for (Index column = 0; column < columns; column += WIDTH<A>) {
      Pack<A> total = this->sum(row, begin, head, column);
      if (first < last) {
        for (Index group = first; group < last; group += block) {
          Pack<A> blocks{};
          for (Index b = group; b < lesser(group + block, last); ++b)
            blocks += Pack<A>::load(this->partials + b * columns + column, columns - column);
          total += blocks;
        }
        total += this->sum(row, last * block, end, column);
      }
      if (by_frequency) total = total / A(end - begin);
      total.store(grad_weight + row * columns + column, columns - column);
    }
  }
};

}  // namespace GRADLINT_TARGET
