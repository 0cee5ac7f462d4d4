// The steps of synchronised batch norm, on [outer, channels, inner]. With inner = 1 (channels last, or no spatial
// axes) a pack runs across channels; otherwise it runs along one channel.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// Tells the compiler whether a pack runs across channels.
template <bool> struct Interleaved {};

// A piece is `depth` steps of the outer axis by `chunk` steps of the inner one, of one channel or one pack of them.
template <class A> struct ChannelPieces {
  Index outer, channels, inner, depth, chunk;

  struct Piece {
    Index part, channel, begin, steps, length;
    bool continues;  // an earlier piece of the same item has begun this one's sums
  };

  // A warp's item is one piece. A CPU is fastest on memory in order, so its item takes neighbouring channels too,
  // and where they are interleaved it crosses all of them every ROWS rows.
  static constexpr Index ROWS = 4;
  INLINE Index breadth() const {
    if (inner == 1) return TEAM == 1 ? greater<Index>(channels, 1) : WIDTH<A>;
    return TEAM == 1 ? ceil_div(chunk, inner * depth) : 1;
  }
  INLINE Index items() const { return ceil_div(outer, depth) * ceil_div(channels, breadth()) * ceil_div(inner, chunk); }

  template <class F> INLINE void each_piece(Index item, F visit) const {
    const Index chunks = ceil_div(inner, chunk), groups = ceil_div(channels, breadth());
    const Index slice = item % chunks, slab = item / chunks / groups;
    const Index first = slab * depth, last = lesser(outer, first + depth);
    const Index low = item / chunks % groups * breadth(), high = lesser(channels, low + breadth());
    if (inner == 1) {
      const Index rows = TEAM == 1 ? ROWS : depth;
      for (Index row = first; row < last; row += rows)
        along_narrow<A>(high - low, [&](Index j, Index count) INLINED {
          const Index c = low + j;
          visit(Piece{slab, c, row * channels + c, lesser(rows, last - row), count, row > first}, Interleaved<true>{});
        });
      return;
    }
    for (Index c = low; c < high; ++c) {
      const Index begin = (first * channels + c) * inner + slice * chunk, length = lesser(chunk, inner - slice * chunk);
      visit(Piece{slab * chunks + slice, c, begin, last - first, length, false}, Interleaved<false>{});
    }
  }

  // visit(offset, count) for each pack of the piece.
  template <bool I, class F> INLINE void each_pack(const Piece& at, Interleaved<I>, F visit) const {
    for (Index step = 0, run = at.begin; step < at.steps; ++step, run += channels * inner) {
      if constexpr (I) visit(run, at.length);
      else along_narrow<A>(at.length, [&](Index j, Index count) INLINED { visit(run + j, count); });
    }
  }

  // A CPU foresees few runs of loads at once, so each pass asks for the elements about this far ahead.
  static constexpr Index LEAD = 1024;
  template <class T> static INLINE void prefetch(const T* map, Index at, Index count) {
    Pack<A>::prefetch(map, 0, 0, at, count);
  }

  template <bool I> INLINE Pack<A> per_channel(const Piece& at, Interleaved<I>, const A* values, A absent) const {
    if (!values) return Pack<A>::all(absent);
    return I ? Pack<A>::load(values + at.channel, at.length) : Pack<A>::all(values[at.channel]);
  }

  template <bool I> INLINE void put_sum(const Piece& at, Interleaved<I>, Pack<A> terms, A* partials) const {
    A* sums = partials + at.part * channels + at.channel;
    if (at.continues) terms += Pack<A>::load(sums, at.length);
    if (I) return terms.store(sums, at.length);
    const A total = terms.sum();
    if (leader()) *sums = total;
  }
};

// Partial sums of f and of f * (x - centre), where f is dy or, without one, x - centre. The first is scaled.
template <class T, class A> struct BatchNormSums : ChannelPieces<A> {
  const T* input;
  const T* grad_output;  // or null
  const A* centres;      // [channels] or null
  A* plain_sums;         // [parts, channels]
  A* weighted_sums;      // [parts, channels]
  double scale;

  INLINE void operator()(Index item) const {
    using P = Pack<A>;
    this->each_piece(item, [&](const auto& at, auto layout) INLINED {
      const P centre = this->per_channel(at, layout, centres, 0);
      const Index lead = this->inner == 1 ? 2 * this->ROWS * this->channels : this->LEAD / 4;
      P plain{}, weighted{};
      this->each_pack(at, layout, [&](Index i, Index count) INLINED {
        this->prefetch(input, i + lead, count);
        if (grad_output) this->prefetch(grad_output, i + lead, count);
        const P offset = (P::load(input + i, count) - centre).first(count);
        const P f = grad_output ? P::load(grad_output + i, count) : offset;
        plain += f;
        weighted += f * offset;
      });
      this->put_sum(at, layout, plain * A(scale), plain_sums);
      this->put_sum(at, layout, weighted, weighted_sums);
    });
  }
};

// Mean and invstd from the sums of x - rough and of its square: the corrected two-pass method.
template <class T, class A> struct BatchNormStatistics {
  const A* rough;  // [channels], as are the others
  const A* sums;
  const A* squares;
  A* means;
  A* invstds;
  Index channels, count;
  double eps;

  INLINE Index items() const { return ceil_div(channels, TEAM); }

  INLINE void operator()(Index item) const {
    const Index c = item * TEAM + member();
    if (c >= channels) return;
    const double residue = double(sums[c]) / count;
    means[c] = A(rough[c] + residue);
    invstds[c] = A(1 / sqrt(greater(double(squares[c]) / count - residue * residue, 0.0) + eps));
  }
};

// Joins the ranks' statistics, each weighted by its count. A rank with no elements is left out.
template <class T, class A> struct BatchNormMerge {
  const A* rank_means;    // [ranks, channels]
  const A* rank_invstds;  // [ranks, channels]
  const A* counts;        // [ranks]
  A* means;
  A* invstds;
  A* running_means;      // or null
  A* running_variances;  // or null
  Index ranks, channels;
  double momentum, eps;

  INLINE Index items() const { return ceil_div(channels, TEAM); }

  INLINE void operator()(Index item) const {
    const Index c = item * TEAM + member();
    if (c >= channels) return;
    double n = 0, mean = 0, squares = 0;
    for (Index k = 0; k < ranks; ++k)
      if (counts[k] > 0) n += counts[k], mean += double(counts[k]) * rank_means[k * channels + c];
    mean /= greater(n, 1.0);
    for (Index k = 0; k < ranks; ++k) {
      const double invstd = rank_invstds[k * channels + c], apart = rank_means[k * channels + c] - mean;
      if (counts[k] > 0) squares += counts[k] * (greater(1 / (invstd * invstd) - eps, 0.0) + apart * apart);
    }
    means[c] = A(mean);
    invstds[c] = A(1 / sqrt(squares / greater(n, 1.0) + eps));
    if (n == 0) return;
    if (running_means) running_means[c] = A((1 - momentum) * running_means[c] + momentum * mean);
    if (running_variances)
      running_variances[c] = A((1 - momentum) * running_variances[c] + momentum * squares / (n - 1));
  }
};

template <class T, class A> struct BatchNormForward : ChannelPieces<A> {
  const T* input;
  const A* means;
  const A* invstds;
  const A* weight;  // or null
  const A* bias;    // or null
  T* output;

  INLINE void operator()(Index item) const {
    using P = Pack<A>;
    this->each_piece(item, [&](const auto& at, auto layout) INLINED {
      const auto of = [&](const A* values, A absent) INLINED { return this->per_channel(at, layout, values, absent); };
      const P mean = of(means, 0), gain = of(invstds, 1) * of(weight, 1), shift = of(bias, 0);
      this->each_pack(at, layout, [&](Index i, Index count) INLINED {
        this->prefetch(input, i + this->LEAD, count);
        this->prefetch(output, i + this->LEAD, count);
        ((P::load(input + i, count) - mean) * gain + shift).store(output + i, count);
      });
    });
  }
};

// dx = weight * invstd * (dy - S / n - (x - mean) * invstd^2 * Q / n), with S, Q and n summed over all ranks.
template <class T, class A> struct BatchNormBackward : ChannelPieces<A> {
  const T* grad_output;
  const T* input;
  const A* means;
  const A* invstds;
  const A* weight;      // or null
  const A* sum_dy;      // S
  const A* sum_dy_xmu;  // Q
  const Index* total;   // n
  T* grad_input;

  INLINE void operator()(Index item) const {
    using P = Pack<A>;
    const A share = 1 / A(*total);
    this->each_piece(item, [&](const auto& at, auto layout) INLINED {
      const auto of = [&](const A* values, A absent) INLINED { return this->per_channel(at, layout, values, absent); };
      const P mean = of(means, 0), invstd = of(invstds, 1), gain = invstd * of(weight, 1);
      const P shift = of(sum_dy, 0) * share, slope = of(sum_dy_xmu, 0) * share * invstd * invstd;
      this->each_pack(at, layout, [&](Index i, Index count) INLINED {
        this->prefetch(input, i + this->LEAD, count);
        this->prefetch(grad_output, i + this->LEAD, count);
        this->prefetch(grad_input, i + this->LEAD, count);
        const P dx = (P::load(grad_output + i, count) - shift - (P::load(input + i, count) - mean) * slope) * gain;
        dx.store(grad_input + i, count);
      });
    });
  }
};

}  // namespace GRADLINT_TARGET
