// AVX2 primitives, with FMA and F16C. See simd.h.
#pragma once

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE __m128i load_128(const void* p) { return _mm_loadu_si128((const __m128i*)p); }
INLINE Floats load_f16(const void* p) { return _mm256_cvtph_ps(load_128(p)); }
INLINE Bits load_u16(const void* p) { return (Bits)_mm256_cvtepu16_epi32(load_128(p)); }
INLINE Ints load_i8_pairs(const void* p) { return (Ints)_mm256_cvtepi8_epi16(load_128(p)); }

INLINE void store_f16(void* p, Floats x) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE bool any_greater(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
}

// In assembly for the reason given in simd_avx512.h.
INLINE void add_product(Floats& sum, Floats w, Floats x) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
}
INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)w, (__m256i)x)));
}
INLINE void add_nibbles(Ints& sum, Ints w, Ints x) {
  asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16((__m256i)w, (__m256i)x)));
}
INLINE Ints finish_nibbles(Ints sum) {
  return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
}
