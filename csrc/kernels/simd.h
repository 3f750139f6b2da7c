// Vector helpers. Each instruction set supplies the types Floats, Ints and Bits, and:
//
//   fma, add_product, any_greater, any_nan
//   load_f16, store_f16, load_u16  16 bits per lane in memory
//   load_u8, load_i8, store_i8     8 bits per lane in memory
//   look_up                        replaces each byte in 0..15 by its entry in a table
//   add_quads                      per lane, four bytes of weights times four int8 inputs
//   kDotsBytes, kByteZero          whether add_quads takes any int8 weight, plus kByteZero
//   kHasSpareAdders                whether the cores can add more vectors than they can multiply
//
// Without kDotsBytes, weights are in 0..63, and wider ones need:
//
//   widen_pairs                    a lane's even bytes, or its odd ones, as two int16
//   multiply_pairs, add_pairs      per lane, those times two int16 inputs
//
// Without FORERUN_INT32_SUMS, the running sum of add_quads is two int16. It may wrap around, but
// each half of its products must end within 16 bits. The set then has its own forms of these:
//
//   multiply_quads, negate_quads   start such a sum, and negate it
//   finish_quads                   turns it into int32
#pragma once

#define INLINE inline __attribute__((always_inline))
#define LAMBDA(...) [&](__VA_ARGS__) __attribute__((always_inline))
#ifdef FORERUN_NO_UNROLL
#define UNROLL  // instrumented builds would take very long to compile
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#if defined(FORERUN_PORTABLE)
#include "simd_portable.h"
#elif defined(__AVX512F__)
#include "simd_avx512.h"
#elif defined(__AVX2__)
#include "simd_avx2.h"
#else
#include "simd_neon.h"
#endif

#ifdef FORERUN_INT32_SUMS
INLINE Ints multiply_quads(Ints w, Ints x) {
  Ints sum{};
  add_quads(sum, w, x);
  return sum;
}
INLINE Ints negate_quads(Ints sum) { return -sum; }
INLINE Ints finish_quads(Ints sum) { return sum; }
#endif

#ifndef FORERUN_I8MM
constexpr bool kDotsMatrices = false;  // see simd_neon.h
void zip_quads(auto&...);
void add_matrices(auto&...);
#endif

constexpr int kLine = 64;  // bytes of a cache line, which are four for each output of a panel
constexpr int kPanelVectors = kPanel / kLanes;
constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();
constexpr float kNaN = __builtin_nanf("");

template <class T>
constexpr INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INLINE T max(T a, T b) {
  return b > a ? b : a;
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>) for a run-time n in 1..Limit.
template <int Limit, class Body>
INLINE void with_constant(int n, Body body) {
  if (Limit == 1 || n == Limit) return body(Constant<Limit>{});
  if constexpr (Limit > 1) with_constant<Limit - 1>(n, body);
}

template <class T = Floats>
INLINE T load(const void* p) {
  T x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}

template <class T>
INLINE void store(void* p, T x) {
  __builtin_memcpy(p, &x, sizeof x);
}

// The second-level cache can await more lines than the first: on a Zen 4 a pass of a few rows takes
// up to a quarter less time with it. On a Zen 5, which shares its kernels, it takes a tenth more.
INLINE void prefetch_line(const void* p) {
#ifdef FORERUN_BF16
  if (prefetches_near) return __builtin_prefetch(p, 0, 3);
#endif
  __builtin_prefetch(p, 0, 2);
}

// Makes the compiler forget what it knows of a vector, and keeps it in a register.
template <class Vector>
INLINE void hide(Vector& x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+m"(x));
#endif
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat_word(const void* p) { return load<int32_t>(p) + Ints{}; }
INLINE Ints splat_byte(int x) { return (Ints)(Bits{} + uint8_t(x) * 0x01010101u); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
INLINE Floats load_bf16(const void* p) { return (Floats)(load_u16(p) << 16); }

// The end of a row is padded into a whole vector, so it runs the same instructions as the rest.
INLINE Floats load_up_to(const float* p, int count, float padding = 0) {
  if (count >= kLanes) return load(p);
  Floats x = splat(padding);
  __builtin_memcpy(&x, p, count * sizeof(float));
  return x;
}

INLINE void store_up_to(float* p, int count, Floats x) {
  if (count >= kLanes) return store(p, x);
  __builtin_memcpy(p, &x, count * sizeof(float));
}

INLINE Ints add_bytes(Ints a, Ints b) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof a)));
  return (Ints)((Bytes)a + (Bytes)b);
}

// As int16, with each quad's even lanes before its odd ones, to match widen_pairs.
INLINE void store_pairs(void* p, Ints x) {
  using Words = int16_t __attribute__((vector_size(sizeof x / 2)));
  Ints ordered;
  UNROLL for (int i = 0; i < kLanes; ++i) ordered[i] = x[i / 4 * 4 + i % 2 * 2 + i % 4 / 2];
  store(p, __builtin_convertvector(ordered, Words));
}

template <int Step, class Vector>
INLINE Vector swap_lanes(Vector x) {
  Vector swapped;
  UNROLL for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ Step];
  return swapped;
}

// Folds the lanes by halves.
template <int Step = kLanes / 2, class Vector, class Combine>
INLINE auto reduce(Vector x, Combine combine) {
  if constexpr (Step == 0) {
    return x[0];
  } else {
    return reduce<Step / 2>(combine(x, swap_lanes<Step>(x)), combine);
  }
}

template <class Vector>
INLINE auto sum_lanes(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

INLINE float max_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// The largest magnitude among the vectors that are added.
struct Peak {
  Floats largest{}, poison{};

  INLINE void add(Floats x) {
    largest = max(largest, abs(x));
    poison += x * 0.0f;  // carries a NaN through, which integers would hide
  }
  INLINE bool is_finite() const { return !any_nan(poison); }
  INLINE float value() const { return max_lanes(largest); }

  // The factor that takes the values to within +-limit.
  INLINE float factor_for(float limit) const { return value() > 1e-30f ? limit / value() : 0; }
};

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits. For |x| < 2^22.
constexpr float kRounder = 12582912.0f;
INLINE Floats round(Floats x) { return (x + kRounder) - kRounder; }
INLINE Ints round_to_ints(Floats x) { return (Ints)((Bits)(x + kRounder) - 0x4b400000); }

// The nearest bf16, ties to even, still as an f32.
INLINE Floats round_to_bf16(Floats x) {
  const Bits bits = (Bits)x;
  const Bits rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return (Floats)(rounded & 0xffff0000);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2. It is 0 below -87.
INLINE Floats exp(Floats x) {
  const Floats clamped = min(max(x, splat(-87)), splat(88));
  const Floats n = round(clamped * kLog2E);
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  Floats series = splat(1.f / 5040);
  UNROLL for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  const Floats power = (Floats)((Bits)(round_to_ints(n) + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}
