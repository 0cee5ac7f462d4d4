// RoIAlign. Bilinear weights split by axis, so with one weight table per axis
//   output[k, c, p, q] = sum over y, x of Wy[k, p, y] * Wx[k, q, x] * input[image(k), c, y, x],
// and the backward is the transpose of that, gathered by the owner of each input pixel.
#pragma once
#include "pack.h"

namespace GRADLINT_TARGET {

// Pixels [begin, end) along one axis. For a bin, pixel i has the weight at offset + i in its RoI's table.
struct Band { int begin, end, offset; };
struct Reach { int image, top, bottom, left, right; };

template <class A> struct RoiTables {
  Reach* reaches;  // [rois]
  Band* bands;     // [rois, pooled_height + pooled_width]
  A* weights;      // [rois, height + width + 2 * (pooled_height + pooled_width)]
  Index rois, images, channels, height, width, pooled_height, pooled_width;

  INLINE Band* rows_of(Index k) const { return bands + k * (pooled_height + pooled_width); }
  INLINE Band* columns_of(Index k) const { return rows_of(k) + pooled_height; }
  INLINE A* weights_of(Index k) const { return weights + k * (height + width + 2 * (pooled_height + pooled_width)); }
};

// Coordinates are double for every storage type, so that a fix and the reference sample the same points.
template <class T, class A> struct RoiWeights : RoiTables<A> {
  const double* boxes;  // [rois, 5]: image, x1, y1, x2, y2
  double scale;
  Index sampling_ratio, aligned;

  INLINE Index items() const { return ceil_div(this->rois, TEAM); }

  // Fills one axis of a RoI's table, and returns the pixels that any of its bins touches.
  INLINE Band axis(double low, double high, int size, int bins, Band* band, A* table, int offset) const {
    const double start = low * scale - (aligned ? 0.5 : 0.0), end = high * scale - (aligned ? 0.5 : 0.0);
    const double length = aligned ? end - start : greater(end - start, 1.0);
    // Like torchvision's, an adaptive grid has no samples if their number is NaN or overflows 32 bits.
    const double grid = sampling_ratio > 0 ? double(sampling_ratio) : length <= 0x1p31 ? ceil(length / bins) : 0.0;
    const double step = sampling_ratio <= 0 && grid > 0 ? length / (bins * grid) : 0.0;
    Band reach{size, 0, 0};
    for (int p = 0; p < bins; ++p) {
      // Samples are monotonic, so neighbouring bins share at most two pixels: a shift of two keeps them apart.
      Band own{size, 0, offset + 2 * (length < 0 ? bins - 1 - p : p)};
      double first = p * grid, last = first + grid;
      if (step > 0) {  // a RoI may be far larger than the map
        first = greater(first, floor((-1 - start) / step) - 2);
        last = lesser(last, ceil((size - start) / step) + 2);
      }
      for (int adding = 0; adding < 2; ++adding) {
        for (double sample = first; sample < last; ++sample) {
          // Dividing last keeps a sample exact where it can be, as on the map's very edge.
          double at = start + (sample + 0.5) * length / (bins * grid);
          if (at < -1 || at > size) continue;
          at = lesser(greater(at, 0.0), size - 1.0);
          // A sample at NaN gives the first pixels a weight of NaN, as on a GPU.
          const int under = at == at ? int(at) : 0, above = lesser(under + 1, size - 1);
          if (adding) {
            table[own.offset + under] += A((1 - (at - under)) / grid);
            table[own.offset + above] += A((at - under) / grid);
          } else {
            own.begin = lesser(own.begin, under);
            own.end = greater(own.end, above + 1);
          }
        }
        if (!adding)
          for (int i = own.begin; i < own.end; ++i) table[own.offset + i] = 0;
      }
      band[p] = own;
      reach = Band{lesser(reach.begin, own.begin), greater(reach.end, own.end), 0};
    }
    return reach;
  }

  INLINE bool operator()(Index item) const {
    const Index k = item * TEAM + member();
    if (k >= this->rois) return true;
    const double* box = boxes + 5 * k;
    if (!(box[0] > -1 && box[0] < this->images)) return false;
    const int height = int(this->height), bins = int(this->pooled_height);
    const Band y = axis(box[2], box[4], height, bins, this->rows_of(k), this->weights_of(k), 0);
    const Band x = axis(box[1], box[3], int(this->width), int(this->pooled_width), this->columns_of(k),
                        this->weights_of(k), height + 2 * bins);
    this->reaches[k] = Reach{int(box[0]), y.begin, y.end, x.begin, x.end};
    return true;
  }
};

template <class T, class A> struct RoiForward : RoiTables<A> {
  const T* input;  // fastest with its channels innermost
  T* output;       // [rois, channels, pooled_height, pooled_width]
  Index image_stride, channel_stride, row_stride, column_stride;

  INLINE Index bins() const { return this->pooled_height * this->pooled_width; }
  INLINE Index items() const { return tiles<A>(this->channels) * this->rois * ceil_div(bins(), SPAN); }

  INLINE void operator()(Index item) const {
    const Index channels = this->channels, spans = ceil_div(bins(), SPAN), first = item % spans * SPAN;
    const Index k = item / spans % this->rois, channel = item / spans / this->rois * WIDTH<A>;
    const T* image = input + this->reaches[k].image * image_stride + channel * channel_stride;
    const A* table = this->weights_of(k);
    const int length = int(lesser<Index>(SPAN, bins() - first));
    Index p = first / this->pooled_width, q = first % this->pooled_width;
    Pack<A> pooled[SPAN];
    for (int i = 0; i < length; ++i) {
      const Band rows = this->rows_of(k)[p], columns = this->columns_of(k)[q];
      Pack<A> total{};
      for (int y = rows.begin; y < rows.end; ++y) {
        const A wy = table[rows.offset + y];
        if (wy == 0) continue;
        for (int x = columns.begin; x < columns.end; ++x) {
          const A wx = table[columns.offset + x];
          if (wx == 0) continue;
          const T* pixel = image + y * row_stride + x * column_stride;
          total += Pack<A>::load(pixel, channel_stride, channels - channel) * (wy * wx);
        }
      }
      pooled[i] = total;
      if (++q == this->pooled_width) q = 0, ++p;
    }
    Pack<A>::store_transposed(output + (k * channels + channel) * bins() + first, bins(), pooled, length,
                              channels - channel);
  }
};

// An item owns SPAN pixels of one row for one pack of channels, and takes the RoIs in order.
template <class T, class A> struct RoiBackward : RoiTables<A> {
  const T* grad_output;  // [rois, pooled_height, pooled_width, channels]
  T* grad_input;         // [images, channels, height, width]

  INLINE Index items() const {
    return this->images * tiles<A>(this->channels) * this->height * ceil_div(this->width, SPAN);
  }

  INLINE void add_roi(Index k, int y, int left, int right, Index channel, Pack<A>* pixels) const {
    const Index channels = this->channels;
    const Band* rows = this->rows_of(k);
    const A* table = this->weights_of(k);
    int first = 0, last = int(this->pooled_height);
    const auto misses = [&](int p) { return y < rows[p].begin || y >= rows[p].end || table[rows[p].offset + y] == 0; };
    while (first < last && misses(first)) ++first;
    if (first == last) return;
    while (misses(last - 1)) --last;
    for (int q = 0; q < this->pooled_width; ++q) {
      const Band columns = this->columns_of(k)[q];
      const int begin = greater(columns.begin, left), end = lesser(columns.end, right);
      if (begin >= end) continue;
      Pack<A> share{};
      for (int p = first; p < last; ++p) {
        const Index bin = (k * this->pooled_height + p) * this->pooled_width + q;
        share += Pack<A>::load(grad_output + bin * channels + channel, channels - channel) * table[rows[p].offset + y];
      }
      for (int x = begin; x < end; ++x) {
        const A wx = table[columns.offset + x];
        if (wx != 0) pixels[x - left] += share * wx;
      }
    }
  }

  INLINE void operator()(Index item) const {
    const Index height = this->height, width = this->width, spans = ceil_div(width, SPAN);
    const int left = int(item % spans) * SPAN, right = lesser(left + SPAN, int(width)), y = int(item / spans % height);
    const Index plane = item / spans / height, image = plane / tiles<A>(this->channels);
    const Index channel = plane % tiles<A>(this->channels) * WIDTH<A>;
    T* row = grad_input + ((image * this->channels + channel) * height + y) * width + left;
    const int length = right - left, count = Pack<A>::clip(this->channels - channel);
    Pack<A> pixels[SPAN];
    bool touched = false;
    for (Index k = 0; k < this->rois; ++k) {
      const Reach at = this->reaches[k];
      if (!((at.image == image) & (y >= at.top) & (y < at.bottom) & (right > at.left) & (left < at.right))) continue;
      if (!touched)
        for (int x = 0; x < length; ++x) pixels[x] = Pack<A>{};
      touched = true;
      add_roi(k, y, left, right, channel, pixels);
    }
    if (touched) return Pack<A>::store_transposed(row, height * width, pixels, length, count);
    for (int c = 0; c < count; ++c)  // much of a large map
      along<A>(length, [&](Index x, Index n) INLINED { Pack<A>{}.store(row + c * height * width + x, n); });
  }
};

}  // namespace GRADLINT_TARGET
