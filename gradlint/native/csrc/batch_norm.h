// The steps of synchronised batch norm, on [outer, channels, inner]. With inner = 1 (channels last, or no spatial
// axes) a pack runs across channels; otherwise it runs along one channel.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// An item takes a piece: `depth` steps of the outer axis by `chunk` steps of the inner one.
template <class A> struct ChannelPieces {
  Index outer, channels, inner, depth, chunk;

  struct Piece {
    Index part, channel, begin, end, length;
    bool continues;  // an earlier piece of the same item has begun this one's sums
  };

  // A CPU is fastest on memory in order, so there an item of interleaved channels takes whole rows, one by one.
  INLINE bool by_rows() const { return TEAM == 1 && inner == 1; }
  INLINE Index across() const { return by_rows() ? 1 : inner == 1 ? tiles<A>(channels) : channels; }
  INLINE Index items() const { return ceil_div(outer, depth) * across() * ceil_div(inner, chunk); }

  template <class F> INLINE void each_piece(Index item, F visit) const {
    const Index chunks = ceil_div(inner, chunk), slice = item % chunks, slab = item / chunks / across();
    const Index first = slab * depth, last = lesser(outer, first + depth);
    if (by_rows()) {
      for (Index row = first; row < last; ++row)
        for (Index c = 0, at = row * channels; c < channels; c += WIDTH<A>, at += WIDTH<A>)
          visit(Piece{slab, c, at, at + 1, Pack<A>::clip(channels - c), row > first});
      return;
    }
    const Index channel = item / chunks % across() * (inner == 1 ? WIDTH<A> : 1);
    const Index length = inner == 1 ? Pack<A>::clip(channels - channel) : lesser(chunk, inner - slice * chunk);
    const Index begin = (first * channels + channel) * inner + slice * chunk;
    visit(Piece{slab * chunks + slice, channel, begin, last * channels * inner, length, false});
  }

  // visit(offset, count) for each pack of the piece.
  template <class F> INLINE void each_pack(const Piece& at, F visit) const {
    if (by_rows()) return visit(at.begin, at.length);
    for (Index run = at.begin; run < at.end; run += channels * inner)
      for (Index j = 0; j < at.length; j += WIDTH<A>) visit(run + j, at.length - j);
  }

  INLINE Pack<A> per_channel(const Piece& at, const A* values, A absent) const {
    if (!values) return Pack<A>::all(absent);
    return inner == 1 ? Pack<A>::load(values + at.channel, at.length) : Pack<A>::all(values[at.channel]);
  }

  INLINE void put_sum(const Piece& at, Pack<A> terms, A* sums) const {
    if (at.continues) terms += Pack<A>::load(sums + at.channel, at.length);
    if (inner == 1) return terms.store(sums + at.channel, at.length);
    const A total = terms.sum();
    if (leader()) sums[at.channel] = total;
  }
};

// Partial sums of f and of f * (x - centre), where f is dy or, without one, x - centre.
template <class T, class A> struct BatchNormSums : ChannelPieces<A> {
  const T* input;
  const T* grad_output;  // or null
  const A* centres;      // [channels] or null
  A* partials;           // [parts, 2, channels]

  INLINE void operator()(Index item) const {
    this->each_piece(item, [&](const auto& at) INLINED { this->run(at); });
  }

  INLINE void run(const typename ChannelPieces<A>::Piece& at) const {
    using P = Pack<A>;
    const P centre = this->per_channel(at, centres, 0);
    P plain{}, weighted{};
    this->each_pack(at, [&](Index i, Index count) INLINED {
      const P offset = (P::load(input + i, count) - centre).first(count);
      const P f = grad_output ? P::load(grad_output + i, count) : offset;
      plain += f;
      weighted += f * offset;
    });
    this->put_sum(at, plain, partials + 2 * at.part * this->channels);
    this->put_sum(at, weighted, partials + (2 * at.part + 1) * this->channels);
  }
};

// Mean and invstd from the sums of x - rough and of its square: the corrected two-pass method.
template <class T, class A> struct BatchNormStatistics {
  const A* rough;  // [channels]
  const A* sums;   // [2, channels]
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
    invstds[c] = A(1 / sqrt(greater(double(sums[channels + c]) / count - residue * residue, 0.0) + eps));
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
    this->each_piece(item, [&](const auto& at) INLINED { this->run(at); });
  }

  INLINE void run(const typename ChannelPieces<A>::Piece& at) const {
    using P = Pack<A>;
    const P mean = this->per_channel(at, means, 0), shift = this->per_channel(at, bias, 0);
    const P gain = this->per_channel(at, invstds, 1) * this->per_channel(at, weight, 1);
    this->each_pack(at, [&](Index i, Index count) INLINED {
      ((P::load(input + i, count) - mean) * gain + shift).store(output + i, count);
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
    this->each_piece(item, [&](const auto& at) INLINED { this->run(at); });
  }

  INLINE void run(const typename ChannelPieces<A>::Piece& at) const {
    using P = Pack<A>;
    const A share = 1 / A(*total);
    const P mean = this->per_channel(at, means, 0), invstd = this->per_channel(at, invstds, 1);
    const P gain = invstd * this->per_channel(at, weight, 1), shift = this->per_channel(at, sum_dy, 0) * share;
    const P slope = this->per_channel(at, sum_dy_xmu, 0) * share * invstd * invstd;
    this->each_pack(at, [&](Index i, Index count) INLINED {
      const P dx = (P::load(grad_output + i, count) - shift - (P::load(input + i, count) - mean) * slope) * gain;
      dx.store(grad_input + i, count);
    });
  }
};

}  // namespace GRADLINT_TARGET
