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
    along_narrow<A>(columns, [&](Index j, Index count) INLINED { values += P::load(x + j, count); });
    // The corrected two-pass method: mean = rough + residue, so a large mean costs no digits.
    const A rough = values.sum() / n;
    along_narrow<A>(columns, [&](Index j, Index count) INLINED {
      P::prefetch(input, row + 1, columns, j, count);
      const P offset = (P::load(x + j, count) - rough).first(count);
      offsets += offset;
      squares += offset * offset;
    });
    const A residue = offsets.sum() / n;
    const A rstd = 1 / A(sqrt(greater(squares.sum() / n - residue * residue, A(0)) + A(eps)));
    along_narrow<A>(columns, [&](Index j, Index count) INLINED {
      P y = (P::load(x + j, count) - rough - residue) * rstd;
      if (weight) y = y * P::load(weight + j, count);
      if (bias) y += P::load(bias + j, count);
      y.store(output + row * columns + j, count);
    });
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
  A* dweights;      // [ceil(rows / block), columns] or null
  A* dbiases;       // likewise
  Index rows, columns, block;

  using P = Pack<A>;

  INLINE bool fused() const { return TEAM == 1 && grad_input && dweights && rows >= 16 * block; }
  INLINE Index row_items() const { return grad_input ? block : 0; }
  INLINE Index block_items() const { return fused() ? 1 : row_items() + (dweights ? tiles<A>(columns) : 0); }
  INLINE Index items() const { return ceil_div(rows, block) * block_items(); }

  INLINE P weighted(P dy, Index j, Index count) const { return weight ? dy * P::load(weight + j, count) : dy; }
  INLINE P xhat(Index at, Index count, A mean, A rstd) const { return (P::load(input + at, count) - mean) * rstd; }

  // dx = rstd * (g - mean(g) - xhat * mean(g * xhat)), where g = dy * weight. If fused, adds the row's terms to the
  // partial sums that begin at `sums`.
  INLINE void input_gradient(Index row, bool fused, Index sums) const {
    const A mean = means[row], rstd = rstds[row];
    // The row to prefetch is at least 1024 elements on, since the next short row would come too late.
    const Index start = row * columns, later = row + 1 + 1024 / greater<Index>(columns, 1);
    P gs{}, products{};
    along_narrow<A>(columns, [&](Index j, Index count) INLINED {
      const P dy = P::load(grad_output + start + j, count), g = weighted(dy, j, count);
      const P normalized = xhat(start + j, count, mean, rstd);
      gs += g;
      products += g * normalized;
      if (fused) {
        (P::load(dweights + sums + j, count) + dy * normalized).store(dweights + sums + j, count);
        (P::load(dbiases + sums + j, count) + dy).store(dbiases + sums + j, count);
      }
    });
    const A shift = gs.sum() / A(columns), slope = products.sum() / A(columns);
    along_narrow<A>(columns, [&](Index j, Index count) INLINED {
      P::prefetch(grad_output, later, columns, j, count);
      P::prefetch(input, later, columns, j, count);
      P::prefetch(grad_input, later, columns, j, count);
      const P g = weighted(P::load(grad_output + start + j, count), j, count);
      ((g - shift - xhat(start + j, count, mean, rstd) * slope) * rstd).store(grad_input + start + j, count);
    });
  }

  // dweight = sum of dy * xhat, dbias = sum of dy
  INLINE void parameter_sums(Index begin, Index end, Index j, Index sums) const {
    P dweight{}, dbias{};
    for (Index row = begin; row < end; ++row) {
      const P dy = P::load(grad_output + row * columns + j, columns - j);
      dweight += dy * xhat(row * columns + j, columns - j, means[row], rstds[row]);
      dbias += dy;
    }
    dweight.store(dweights + sums + j, columns - j);
    dbias.store(dbiases + sums + j, columns - j);
  }

  INLINE void operator()(Index item) const {
    const Index b = item / block_items(), part = item % block_items();
    const Index begin = b * block, end = lesser(rows, begin + block), sums = b * columns;
    if (fused()) {
      for (Index j = 0; j < columns; ++j) dweights[sums + j] = dbiases[sums + j] = 0;
      for (Index row = begin; row < end; ++row) input_gradient(row, true, sums);
    } else if (part >= row_items()) {
      parameter_sums(begin, end, (part - row_items()) * WIDTH<A>, sums);
    } else if (begin + part < end) {
      input_gradient(begin + part, false, sums);
    }
  }
};

}  // namespace GRADLINT_TARGET
