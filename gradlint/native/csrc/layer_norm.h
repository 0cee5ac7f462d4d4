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

// Each block of rows has one item per row, for dx, and then one per pack of columns, for the block's share of
// dweight and dbias. The second kind finds the block still in the cache.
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

  INLINE Index row_items() const { return grad_input ? block : 0; }
  INLINE Index block_items() const { return row_items() + (partials ? tiles<A>(columns) : 0); }
  INLINE Index items() const { return ceil_div(rows, block) * block_items(); }

  // g = dy * weight
  INLINE P scaled(Index row, Index j) const {
    const P dy = P::load(grad_output + row * columns + j, columns - j);
    return weight ? dy * P::load(weight + j, columns - j) : dy;
  }

  // dx = rstd * (g - mean(g) - xhat * mean(g * xhat))
  INLINE void input_gradient(Index row) const {
    const T* x = input + row * columns;
    const A mean = means[row], rstd = rstds[row], n = A(columns);
    P gs{}, products{};
    for (Index j = 0; j < columns; j += WIDTH<A>) {
      const P g = scaled(row, j);
      gs += g;
      products += g * (P::load(x + j, columns - j) - mean);
    }
    const A shift = gs.sum() / n, slope = products.sum() / n * rstd * rstd;
    for (Index j = 0; j < columns; j += WIDTH<A>) {
      const P dx = (scaled(row, j) - shift - (P::load(x + j, columns - j) - mean) * slope) * rstd;
      dx.store(grad_input + row * columns + j, columns - j);
    }
  }

  // dweight = sum of dy * xhat, dbias = sum of dy
  INLINE void parameter_partials(Index b, Index j) const {
    P dweight{}, dbias{};
    const Index end = lesser(rows, (b + 1) * block);
    Index ahead = end * columns + j * block;  // memory is idle now, so this item fetches its share of the next block
    for (Index row = b * block; row < end; ++row, ahead += WIDTH<A>) {
      P::prefetch(input + ahead), P::prefetch(grad_output + ahead);
      const P dy = P::load(grad_output + row * columns + j, columns - j);
      dweight += dy * ((P::load(input + row * columns + j, columns - j) - means[row]) * rstds[row]);
      dbias += dy;
    }
    dweight.store(partials + 2 * b * columns + j, columns - j);
    dbias.store(partials + (2 * b + 1) * columns + j, columns - j);
  }

  INLINE void operator()(Index item) const {
    const Index b = item / block_items(), part = item % block_items();
    if (part >= row_items()) parameter_partials(b, (part - row_items()) * WIDTH<A>);
    else if (b * block + part < rows) input_gradient(b * block + part);
  }
};

}  // namespace GRADLINT_TARGET
