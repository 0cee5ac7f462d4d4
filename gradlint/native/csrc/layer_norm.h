// Layer norm. Statistics, parameters and every sum are in the accumulator type.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

template <class T, class A> struct LayerNormForward {
  const T* input;   // [rows, columns]
  const A* weight;  // [columns] or null
  const A* bias;    // [columns] or null
  T* output;
  A* means;  // [rows]
  A* rstds;  // [rows]
  Index rows, columns;
  double eps;

  INLINE Index items() const { return rows; }

  INLINE void operator()(Index row) const {
    using P = Pack<A>;
    const T* x = input + row * columns;
    const A n = A(greater<Index>(columns, 1));
    P values{}, offsets{}, squares{};
    for (Index j = 0; j < columns; j += WIDTH<A>) values += P::load(x + j, columns - j);
    // The corrected two-pass method: mean = rough + residue, so a large mean costs no digits.
    const A rough = values.sum() / n;
    for (Index j = 0; j < columns; j += WIDTH<A>) {
      P::prefetch(x + columns + j);
      const P offset = (P::load(x + j, columns - j) - rough).first(columns - j);
      offsets += offset;
      squares += offset * offset;
    }
    const A residue = offsets.sum() / n;
    const A rstd = 1 / A(sqrt(greater(squares.sum() / n - residue * residue, A(0)) + A(eps)));
    for (Index j = 0; j < columns; j += WIDTH<A>) {
      P y = (P::load(x + j, columns - j) - rough - residue) * rstd;
      if (weight) y = y * P::load(weight + j, columns - j);
      if (bias) y += P::load(bias + j, columns - j);
      y.store(output + row * columns + j, columns - j);
    }
    if (leader()) means[row] = rough + residue, rstds[row] = rstd;
  }
};

// Each block of rows gives one partial sum of dweight and dbias. On a CPU, one item takes the block and adds to those
// sums while it waits for memory. Otherwise a block has an item per row, for dx, and one per pack of columns.
template <class T, class A> struct LayerNormBackward {
  const T* grad_output;
  const T* input;
  const A* means;
  const A* rstds;
  const A* weight;  // or null
  T* grad_input;    // or null
  A* partials;      // [ceil(rows / block), 2, columns] or null
  Index rows, columns, block;

  using P = Pack<A>;

  INLINE bool fused() const { return TEAM == 1 && grad_input && partials && rows >= 16 * block; }
  INLINE Index row_items() const { return grad_input ? block : 0; }
  INLINE Index block_items() const { return fused() ? 1 : row_items() + (partials ? tiles<A>(columns) : 0); }
  INLINE Index items() const { return ceil_div(rows, block) * block_items(); }

  INLINE P dy(Index row, Index j) const { return P::load(grad_output + row * columns + j, columns - j); }
  INLINE P weighted(P dy, Index j) const { return weight ? dy * P::load(weight + j, columns - j) : dy; }
  INLINE P xhat(Index row, Index j, A mean, A rstd) const {
    return (P::load(input + row * columns + j, columns - j) - mean) * rstd;
  }

  // dx = rstd * (g - mean(g) - xhat * mean(g * xhat)), where g = dy * weight. Adds the row's terms to any sums.
  INLINE void input_gradient(Index row, A* sums) const {
    const A mean = means[row], rstd = rstds[row];
    P gs{}, products{};
    for (Index j = 0; j < columns; j += WIDTH<A>) {
      const P grad = dy(row, j), normalized = xhat(row, j, mean, rstd), g = weighted(grad, j);
      gs += g;
      products += g * normalized;
      if (sums) {
        (P::load(sums + j, columns - j) + grad * normalized).store(sums + j, columns - j);
        (P::load(sums + columns + j, columns - j) + grad).store(sums + columns + j, columns - j);
      }
    }
    const A shift = gs.sum() / A(columns), slope = products.sum() / A(columns);
    for (Index j = 0; j < columns; j += WIDTH<A>) {
      const P dx = (weighted(dy(row, j), j) - shift - xhat(row, j, mean, rstd) * slope) * rstd;
      dx.store(grad_input + row * columns + j, columns - j);
    }
  }

  // dweight = sum of dy * xhat, dbias = sum of dy
  INLINE void parameter_sums(Index begin, Index end, Index j, A* sums) const {
    P dweight{}, dbias{};
    for (Index row = begin; row < end; ++row) {
      const P grad = dy(row, j);
      dweight += grad * xhat(row, j, means[row], rstds[row]);
      dbias += grad;
    }
    dweight.store(sums + j, columns - j);
    dbias.store(sums + columns + j, columns - j);
  }

  INLINE void operator()(Index item) const {
    const Index b = item / block_items(), part = item % block_items();
    const Index begin = b * block, end = lesser(rows, begin + block);
    if (fused()) {
      A* sums = partials + 2 * b * columns;
      for (Index j = 0; j < 2 * columns; ++j) sums[j] = 0;
      for (Index row = begin; row < end; ++row) input_gradient(row, sums);
    } else if (part >= row_items()) {
      parameter_sums(begin, end, (part - row_items()) * WIDTH<A>, partials + 2 * b * columns);
    } else if (begin + part < end) {
      input_gradient(begin + part, nullptr);
    }
  }
};

}  // namespace GRADLINT_TARGET
