// Forerun's own integer formats, to which float weights are rounded at load. A block has a bf16
// scale per output.
#pragma once

// Quantises kLanes outputs' weights, one output per lane, to integers in [lowest, highest]. Each
// divisor maps the weight of largest magnitude to a level; the one with the least error wins.
template <int N>
INLINE void quantize_weights(const float* values, float lowest, float highest,
                             const float (&divisors)[N], Ints (&levels)[kBlock], uint8_t* scales) {
  const auto level = LAMBDA(int k, Floats inverse) {
    return round(min(max(load(values + k * kPanel) * inverse, splat(lowest)), splat(highest)));
  };
  const auto invert = LAMBDA(Floats x) { return abs(x) > 1e-30f ? 1.0f / x : Floats{}; };
  Floats peak{}, poison{};
  for (int k = 0; k < kBlock; ++k) {
    const Floats x = load(values + k * kPanel);
    peak = abs(x) > abs(peak) ? x : peak;
    poison += x * 0.0f;
  }
  Floats scale[N], inverse[N], error[N] = {};
  UNROLL for (int i = 0; i < N; ++i) {
    scale[i] = round_to_bf16(peak / divisors[i]);
    inverse[i] = invert(scale[i]);
  }
  for (int k = 0; k < kBlock; ++k) {
    UNROLL for (int i = 0; i < N; ++i) {
      const Floats difference = fma(level(k, inverse[i]), scale[i], -load(values + k * kPanel));
      error[i] = fma(difference, difference, error[i]);
    }
  }
  UNROLL for (int i = 1; i < N; ++i) {
    scale[0] = error[i] < error[0] ? scale[i] : scale[0];
    error[0] = min(error[0], error[i]);
  }
  const Floats best_inverse = invert(scale[0]);
  for (int k = 0; k < kBlock; ++k) levels[k] = round_to_ints(level(k, best_inverse));
  const Bits bits = (Bits)(scale[0] + poison);
  for (int lane = 0; lane < kLanes; ++lane) store(scales + 2 * lane, uint16_t(bits[lane] >> 16));
}

// Q8_0 and Q4_0 with a bf16 scale, which has the range of any float weights.
constexpr BlockType kInt8{
    .name = "int8", .length = kBlock, .bytes = 0, .low = {0, 8}, .zero = 128, .kind = Scale::bf16};
constexpr BlockType kInt4{
    .name = "int4", .length = kBlock, .bytes = 0, .low = {0, 4}, .zero = 8, .kind = Scale::bf16};

// The divisors are in tenths.
template <const BlockType& T, bool Precise, int... Divisors>
struct Rounded : Quantized<T, Precise> {
  static bool pack(const float* values, uint8_t* block) {
    using Layout = BlockLayout<T>;
    constexpr int kBits = T.low.bits, kPerLine = 32 / kBits;
    constexpr float kDivisors[] = {Divisors / 10.0f ...};
    for (int lane = 0; lane < Layout::kOutputs; lane += kLanes) {
      Ints levels[kBlock];
      quantize_weights(values + lane, -T.zero, T.zero - 1, kDivisors, levels, block + 2 * lane);
      for (int line = 0; line < kBits; ++line) {
        Bits word{};
        UNROLL for (int k = 0; k < kPerLine; ++k) {
          const Bits level = (Bits)levels[kPerLine * line + k] + Layout::kZero;
          word |= (level & ((1u << kBits) - 1)) << (k % 4 * 8 + k / 4 * kBits);
        }
        store(block + Layout::kLevelsAt + line * Layout::kStripe + lane * 4, word);
      }
    }
    return true;
  }
};

// int8's inputs get 16 bits: with 8, their rounding would cost more accuracy than the weights'.
using Int8 = Rounded<kInt8, true, -1280, -1270, -1260, -1250>;
using Int4 = Rounded<kInt4, false, -80, -83, -86, -77, -74, -70, 70, 74>;
