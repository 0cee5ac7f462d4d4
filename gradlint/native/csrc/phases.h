// Every phase, for the host and GPU entry points to expand.
//
// A phase is a struct templated on the storage type T and the accumulator type A. Its fields are its arguments,
// eight bytes each, in the order in which Python packs them. It has items() independent items, and operator() runs
// one. No two items write the same place, so their order, and the number of threads, cannot change a bit.
#pragma once
#include "batch_norm.h"
#include "embedding.h"
#include "grad_scaler.h"
#include "layer_norm.h"
#include "matrix.h"
#include "roi_align.h"

#define GRADLINT_PHASES(X)                                                                              \
  X(ColumnSums) X(Transpose)                                                                            \
  X(RoiWeights) X(RoiForward) X(RoiBackward)                                                            \
  X(EmbeddingForward) X(BagForward) X(BagFactorBackward)                                                \
  X(GroupByIndex) X(EmbeddingPartials) X(EmbeddingBackward)                                             \
  X(LayerNormForward) X(LayerNormBackward)                                                              \
  X(BatchNormSums) X(BatchNormStatistics) X(BatchNormMerge) X(BatchNormForward) X(BatchNormBackward)    \
  X(Unscale) X(UpdateScale)
