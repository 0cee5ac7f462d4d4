// Embedding. The backward, which serves bags too, groups the positions by index, in their own order, and the owner
// of each row of the table sums that row's terms.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// How many positions ahead a row is prefetched.
constexpr Index AHEAD = 32;

template <class T, class A> struct EmbeddingForward {
  const T* weight;       // [rows, columns]
  const Index* indices;  // [positions]
  T* output;             // [positions, columns]
  Index positions, rows, columns;

  INLINE Index items() const { return positions; }

  INLINE bool operator()(Index position) const {
    if (!below(indices[position], rows)) return false;
    const T* from = weight + indices[position] * columns;
    T* to = output + position * columns;
    if constexpr (TEAM == 1) {
      // A copy of a known size is inlined, where a call would take longer than a short row.
      constexpr Index LINE = 64 / sizeof(T);
      Index j = 0;
      for (; j + LINE <= columns; j += LINE) memcpy(to + j, from + j, LINE * sizeof(T));
      if (j < columns) memcpy(to + j, from + j, (columns - j) * sizeof(T));
    } else {
      for (Index j = member(); j < columns; j += TEAM) to[j] = from[j];
    }
    return true;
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
  const T* grad_output;  // [sources, columns]: a row for each bag, or for each position
  const Index* indices;
  const Index* order;
  const Index* bag_of;   // null for a plain embedding
  const Index* sizes;    // MEAN mode, else null
  const int* winners;    // MAX mode, else null
  const A* factors;      // or null
  A* partials;           // [positions / block, columns]
  Index positions, sources, columns, padding, block;

  // The sum of the terms at [begin, end) of the sorted order, which all belong to one row.
  INLINE Pack<A> sum(Index row, Index begin, Index end, Index column) const {
    using P = Pack<A>;
    P total{};
    for (Index i = begin; i < end; ++i) {
      const Index position = order[i], source = bag_of ? bag_of[position] : position;
      if (source == sources) continue;  // after the last bag
      if (!bag_of) P::prefetch(grad_output, order[lesser(i + AHEAD, positions - 1)], columns, column, columns - column);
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
