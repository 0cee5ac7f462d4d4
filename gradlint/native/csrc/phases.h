// Every phase, for the host and GPU entry points to expand.
//
// A phase is a struct templated on the storage type T and the accumulator type A. Its fields are its arguments,
// eight bytes each, in the order in which Python packs them. It has items() independent items, and operator() runs
// one. No two items write the same place, so their order, and the number of threads, cannot change a bit.
//
// An operator() that takes addresses from the user's data returns a bool: false, before it has used a bad one.
#pragma once
#include "batch_norm.h"
#include "embedding.h"
#include "embedding_bag.h"
#include "grad_scaler.h"
#include "layer_norm.h"
#include "matrix.h"
#include "roi_align.h"

#define GRADLINT_PHASES(X)                                                                              \
  X(CheckRange) X(PairSums) X(Transpose)                                                                \
  X(RoiWeights) X(RoiForward) X(RoiBackward)                                                            \
  X(EmbeddingForward) X(BagForward) X(BagFactorBackward)                                                \
  X(GroupByIndex) X(EmbeddingPartials) X(EmbeddingBackward)                                             \
  X(LayerNormForward) X(LayerNormBackward)                                                              \
  X(BatchNormSums) X(BatchNormStatistics) X(BatchNormMerge) X(BatchNormForward) X(BatchNormBackward)    \
  X(Unscale) X(UpdateScale)

namespace GRADLINT_TARGET {

template <class Result> struct Verdict { static constexpr bool given = true; };
template <> struct Verdict<void> { static constexpr bool given = false; };

// False if the item refused its input.
template <class Phase> INLINE bool run_item(const Phase& phase, Index item) {
  if constexpr (Verdict<decltype(phase(item))>::given) return phase(item);
  else return phase(item), true;
}

}  // namespace GRADLINT_TARGET
