// Lanes as SIMD: a Vec is one register, through the vector types of GCC and Clang.
#pragma once
#ifdef __F16C__
#include <immintrin.h>
#endif
#include <utility>

#include "formats.h"

namespace GRADLINT_TARGET {

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define GRADLINT_AVX512
constexpr int VEC_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VEC_BYTES = 32;
#else
constexpr int VEC_BYTES = 16;
#endif

constexpr int TEAM = 1, VECS = 4, SPAN = 64;
INLINE int member() { return 0; }
INLINE void prefetch_line(const void* line) { __builtin_prefetch(line); }

template <class E, int N> struct VectorOf { typedef E type __attribute__((vector_size(N * sizeof(E)))); };
template <class A> constexpr int LANES = VEC_BYTES / sizeof(A);
template <class A> using Vec = typename VectorOf<A, LANES<A>>::type;
using Words = Vec<unsigned>;
using Shorts = VectorOf<unsigned short, LANES<float>>::type;

// A register's worth of T as it lies in memory.
template <class T> struct Stored { using type = Vec<T>; };
template <> struct Stored<Half> { using type = Shorts; };
template <> struct Stored<BFloat16> { using type = Shorts; };

template <class T> INLINE Vec<T> unpack(T, Vec<T> stored) { return stored; }
template <class T> INLINE Vec<T> repack(T, Vec<T> value) { return value; }

#if defined(GRADLINT_AVX512)
INLINE Words extend(Shorts bits) { return (Words)_mm512_cvtepu16_epi32((__m256i)bits); }
INLINE Shorts truncate(Words bits) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)bits); }
INLINE Vec<float> unpack(Half, Shorts bits) { return _mm512_cvtph_ps((__m256i)bits); }
INLINE Shorts repack(Half, Vec<float> value) { return (Shorts)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__) && defined(__F16C__)
INLINE Words extend(Shorts bits) { return (Words)_mm256_cvtepu16_epi32((__m128i)bits); }
INLINE Shorts truncate(Words bits) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), _mm256_extracti128_si256((__m256i)bits, 1));
}
INLINE Vec<float> unpack(Half, Shorts bits) { return _mm256_cvtph_ps((__m128i)bits); }
INLINE Shorts repack(Half, Vec<float> value) { return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE Words extend(Shorts bits) { return __builtin_convertvector(bits, Words); }
INLINE Shorts truncate(Words bits) { return __builtin_convertvector(bits, Shorts); }
INLINE Vec<float> unpack(Half format, Shorts bits) { return decode<Vec<float>>(format, extend(bits)); }
INLINE Shorts repack(Half format, Vec<float> value) { return truncate(encode<Words>(format, value)); }
#endif
INLINE Vec<float> unpack(BFloat16 format, Shorts bits) { return decode<Vec<float>>(format, extend(bits)); }
INLINE Shorts repack(BFloat16 format, Vec<float> value) { return truncate(encode<Words>(format, value)); }

// Partial registers, for 0 < bytes <= sizeof(S). Nothing past them is touched.
#ifdef GRADLINT_AVX512
template <class S> INLINE S read_bytes(const void* from, int bytes) {
  if constexpr (sizeof(S) == 64) return (S)_mm512_maskz_loadu_epi8(~0ull >> (64 - bytes), from);
  else return (S)_mm256_maskz_loadu_epi8(~0u >> (32 - bytes), from);
}
template <class S> INLINE void write_bytes(void* to, S stored, int bytes) {
  if constexpr (sizeof(S) == 64) _mm512_mask_storeu_epi8(to, ~0ull >> (64 - bytes), (__m512i)stored);
  else _mm256_mask_storeu_epi8(to, ~0u >> (32 - bytes), (__m256i)stored);
}
#else
template <class S> __attribute__((noinline)) S read_bytes(const void* from, int bytes) {
  S stored{};
  memcpy(&stored, from, bytes);
  return stored;
}
template <class S> __attribute__((noinline)) void write_bytes(void* to, S stored, int bytes) {
  memcpy(to, &stored, bytes);
}
#endif

template <class A, class T> INLINE Vec<A> load_lanes(const T* from) {
  typename Stored<T>::type stored;
  memcpy(&stored, from, sizeof stored);
  return unpack(T{}, stored);
}
template <class A, class T> INLINE Vec<A> load_lanes(const T* from, int count) {
  if (count <= 0) return Vec<A>{};
  if (count >= LANES<A>) return load_lanes<A>(from);
  return unpack(T{}, read_bytes<typename Stored<T>::type>(from, count * sizeof(T)));
}

template <class A, class T> INLINE void store_lanes(T* to, Vec<A> value) {
  const auto stored = repack(T{}, value);
  memcpy(to, &stored, sizeof stored);
}
template <class A, class T> INLINE void store_lanes(T* to, Vec<A> value, int count) {
  if (count >= LANES<A>) store_lanes<A>(to, value);
  else if (count > 0) write_bytes(to, repack(T{}, value), count * sizeof(T));
}

template <class A, class T> INLINE Vec<A> gather_lanes(const T* from, Index stride, int count) {
  T values[LANES<A>] = {};
  for (int lane = 0; lane < lesser(count, LANES<A>); ++lane) values[lane] = from[lane * stride];
  return load_lanes<A>(values);
}

template <class A> INLINE Vec<A> keep_matching_lanes(Vec<A> value, const int* keys, int key, int count) {
  typename VectorOf<int, LANES<A>>::type loaded{};
  if (count >= LANES<A>) memcpy(&loaded, keys, sizeof loaded);
  else if (count > 0) loaded = read_bytes<decltype(loaded)>(keys, count * sizeof(int));
  return __builtin_convertvector(loaded == key, decltype(value < value)) ? value : Vec<A>{};
}

template <class A, class F> INLINE void visit_lanes(Vec<A> value, int count, F visit) {
  for (int lane = 0; lane < lesser(count, LANES<A>); ++lane) visit(lane, value[lane]);
}

template <class A, int... I> INLINE Vec<A> count_up(std::integer_sequence<int, I...>) { return Vec<A>{A(I)...}; }
template <class A> INLINE Vec<A> lane_numbers() { return count_up<A>(std::make_integer_sequence<int, LANES<A>>{}); }

// Interleaves the low (HALF = 0) or high (HALF = 1) halves of a and b.
template <int HALF, class V, int... I> INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int n = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (HALF * n / 2 + I / 2 + I % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(HALF * n / 2 + I / 2 + I % 2 * n)...});
#endif
}
template <int HALF, class A> INLINE Vec<A> zip(Vec<A> a, Vec<A> b) {
  return zip<HALF>(a, b, std::make_integer_sequence<int, LANES<A>>{});
}

// Adds the high half to the low half until one lane is left.
template <class A, int N = LANES<A>> INLINE A sum_lanes(typename VectorOf<A, N>::type value) {
  if constexpr (N == 2) {
    return value[0] + value[1];
  } else {
    struct Halves { typename VectorOf<A, N / 2>::type low, high; };
    const Halves halves = reinterpret<Halves>(value);
    return sum_lanes<A, N / 2>(halves.low + halves.high);
  }
}

// to[lane * stride + i] = vec_at(i)[lane], for i < length and lane < count.
template <class A, class T, class F>
INLINE void store_lanes_transposed(T* to, Index stride, int length, int count, F vec_at) {
  constexpr int n = LANES<A>;
  for (int first = 0; first < length && count > 0; first += n) {
    Vec<A> square[n], next[n];
    UNROLLED for (int i = 0; i < n; ++i) square[i] = vec_at(lesser(first + i, length - 1));
    // log2(n) perfect shuffles transpose an n by n square.
    UNROLLED for (int round = 1; round < n; round *= 2) {
      UNROLLED for (int i = 0; i < n / 2; ++i) {
        next[2 * i] = zip<0, A>(square[i], square[i + n / 2]);
        next[2 * i + 1] = zip<1, A>(square[i], square[i + n / 2]);
      }
      UNROLLED for (int i = 0; i < n; ++i) square[i] = next[i];
    }
    UNROLLED for (int lane = 0; lane < n; ++lane)
      if (lane < count) store_lanes<A>(to + lane * stride + first, square[lane], length - first);
  }
}

}  // namespace GRADLINT_TARGET
