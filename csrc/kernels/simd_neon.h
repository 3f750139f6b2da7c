// NEON primitives, with sdot and i8mm where the unit is compiled for them. See simd.h.
#pragma once

constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Floats load_f16(const void* p) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t*)p)));
}
INLINE Bits load_u16(const void* p) {
  return vmovl_u16(vreinterpret_u16_u8(vld1_u8((const uint8_t*)p)));
}

// The four first halves of the pairs, then the four second halves, as add_pairs wants them.
INLINE Ints widen_pairs(Ints w, bool odd) {
  const uint8x8_t even = {0, 4, 8, 12, 2, 6, 10, 14};
  return (Ints)vmovl_s8(vqtbl1_s8((int8x16_t)w, vadd_u8(even, vdup_n_u8(odd))));
}

INLINE void store_f16(void* p, Floats x) {
  vst1_u8((uint8_t*)p, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

INLINE bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }

INLINE void add_product(Floats& sum, Floats w, Floats x) { sum = fma(w, x, sum); }

INLINE void add_pairs(Ints& sum, Ints w, Ints x) {
  sum = vmlal_laneq_s16(sum, vget_low_s16((int16x8_t)w), (int16x8_t)x, 0);
  sum = vmlal_high_laneq_s16(sum, (int16x8_t)w, (int16x8_t)x, 1);
}

#ifdef __ARM_FEATURE_DOTPROD
constexpr bool kDotsBytes = true;
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  sum = vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
}
#else
constexpr bool kDotsBytes = false;
INLINE void add_quads(Ints& sum, Ints w, Ints x) {
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)w), vget_low_s8((int8x16_t)x));
  const int16x8_t high = vmull_high_s8((int8x16_t)w, (int8x16_t)x);
  sum = vpadalq_s16(sum, vpaddq_s16(low, high));
}
#endif

#ifdef FORERUN_I8MM
// smmla multiplies two rows by two outputs, over eight inputs: twice the work of sdot.
constexpr bool kDotsMatrices = true;

// From two quads of four outputs, to eight inputs of the first two outputs and of the others.
INLINE void zip_quads(Ints& a, Ints& b) {
  const Ints first = vzip1q_s32(a, b);
  b = vzip2q_s32(a, b);
  a = first;
}

// Between two rows of four outputs, and two squares of two rows by two outputs.
INLINE void swap_halves(Ints& a, Ints& b) {
  const Ints first = (Ints)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
  b = (Ints)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
  a = first;
}

// Adds zipped weights times inputs(row, quad). A last odd row is its own partner.
template <int R, int V, int Quads, class Inputs>
INLINE void add_matrices(Ints (&totals)[R][V], const Ints (&weights)[Quads][V], Inputs inputs) {
  UNROLL for (int r = 0; r < R; r += 2) {
    const int partner = r + 1 < R ? r + 1 : r;
    Ints squares[V][2];
    UNROLL for (int v = 0; v < V; ++v) {
      swap_halves(squares[v][0] = totals[r][v], squares[v][1] = totals[partner][v]);
    }
    UNROLL for (int quad = 0; quad < Quads; quad += 2) {
      const int8x16_t x = vcombine_s8(vld1_s8(inputs(r, quad)), vld1_s8(inputs(partner, quad)));
      UNROLL for (int v = 0; v < V; ++v) {
        UNROLL for (int i = 0; i < 2; ++i) {
          squares[v][i] = vmmlaq_s32(squares[v][i], x, (int8x16_t)weights[quad + i][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < V; ++v) {
      swap_halves(squares[v][0], squares[v][1]);
      totals[partner][v] = squares[v][1];
      totals[r][v] = squares[v][0];
    }
  }
}
#endif

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

#include "simd_signed.h"
