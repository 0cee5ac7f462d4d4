// The storage formats, and conversions that work alike on one value and on a compiler vector of values.
// No standard header is included here or in any kernel, because NVRTC has none.
#pragma once

#if defined(__CUDACC_RTC__)
#define INLINE __forceinline__
#elif defined(_MSC_VER)
#define INLINE __forceinline
#else
#define INLINE inline __attribute__((always_inline))
#endif

// For lambdas, which GCC otherwise leaves as calls in the innermost loops.
#if defined(__GNUC__) && !defined(__CUDACC_RTC__)
#define INLINED __attribute__((always_inline))
#else
#define INLINED
#endif

#if defined(__CUDACC_RTC__) || defined(__clang__)
#define UNROLLED _Pragma("unroll")
#define UNROLLED_TWICE _Pragma("unroll 2")
#elif defined(__GNUC__)
#define UNROLLED _Pragma("GCC unroll 16")
#define UNROLLED_TWICE _Pragma("GCC unroll 2")
#else
#define UNROLLED
#define UNROLLED_TWICE
#endif

namespace GRADLINT_TARGET {

using Index = long long;

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

template <class N> INLINE N lesser(N a, N b) { return b < a ? b : a; }
template <class N> INLINE N greater(N a, N b) { return a < b ? b : a; }
INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE bool below(Index value, Index limit) { return (unsigned long long)value < (unsigned long long)limit; }

template <class To, class From> INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// F is float or a vector of floats; U is unsigned or the matching vector, with the 16 bits in the low half.
template <class F, class U> INLINE F decode(BFloat16, U bits) { return reinterpret<F>(bits << 16); }

template <class U, class F> INLINE U encode(BFloat16, F value) {
  const U bits = reinterpret<U>(value);
  const U nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return value == value ? nearest_even : U{} + 0x7fc0u;
}

template <class F, class U> INLINE F decode(Half, U bits) {
  const U magnitude = bits & 0x7fffu;
  const U normal = (magnitude << 13) + (112u << 23);  // exponent bias 15 -> 127
  const U special = normal + (112u << 23);
  // 2^-14 * (1 + m) - 2^-14, with no float32 subnormal on the way, so flush-to-zero cannot change it.
  const U subnormal = reinterpret<U>(reinterpret<F>(normal + (1u << 23)) - 6.103515625e-5f);
  const U result = magnitude >= 0x7c00u ? special : (magnitude < 0x400u ? subnormal : normal);
  return reinterpret<F>(result | ((bits & 0x8000u) << 16));
}

template <class U, class F> INLINE U encode(Half, F value) {
  const U bits = reinterpret<U>(value);
  const U magnitude = bits & 0x7fffffffu;
  const U normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // Beside 0.5, float32's last place is 2^-24, the subnormal step of float16: the addition does the rounding.
  const U subnormal = reinterpret<U>(reinterpret<F>(magnitude) + 0.5f) - (126u << 23);
  const U special = magnitude > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
  const U result = magnitude >= (143u << 23) ? special : (magnitude < (113u << 23) ? subnormal : normal);
  return result | ((bits >> 16) & 0x8000u);
}

INLINE float widen(float value) { return value; }
INLINE double widen(double value) { return value; }
INLINE float widen(BFloat16 value) { return decode<float>(value, unsigned(value.bits)); }
INLINE void narrow(float& to, float value) { to = value; }
INLINE void narrow(double& to, double value) { to = value; }
INLINE void narrow(BFloat16& to, float value) { to.bits = (unsigned short)encode<unsigned>(BFloat16{}, value); }

#ifdef __CUDACC_RTC__
INLINE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
INLINE void narrow(Half& to, float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  to.bits = bits;
}
#else
INLINE float widen(Half value) { return decode<float>(value, unsigned(value.bits)); }
INLINE void narrow(Half& to, float value) { to.bits = (unsigned short)encode<unsigned>(Half{}, value); }
#endif

}  // namespace GRADLINT_TARGET
