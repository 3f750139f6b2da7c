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

// [pair of inputs][output][2], then the scales. Inputs get 16 bits: with 8, their rounding would
// cost more accuracy than that of the weights.
struct Int8 {
  static constexpr int kLength = kBlock;
  static constexpr int kScales = kBlock * kPanel;
  static constexpr int kBytes = kScales + 2 * kPanel;

  struct Input {
    int16_t x[kBlock];
    float scale;
  };

  static INLINE void prepare(const float* x, Input& input) {
    Ints rounded[kBlock / kLanes];
    input.scale = quantize_inputs<kBlock>(x, 32767, rounded);
    for (int k = 0; k < kBlock; ++k) input.x[k] = int16_t(rounded[k / kLanes][k % kLanes]);
  }

  static bool pack(const float* values, uint8_t* block) {
    constexpr float kDivisors[] = {-128, -127, -126, -125};
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Ints levels[kBlock];
      quantize_weights(values + lane, -128, 127, kDivisors, levels, block + kScales + 2 * lane);
      for (int k = 0; k < kBlock; k += 2) {
        using Pairs = uint16_t __attribute__((vector_size(2 * kLanes)));
        const Bits pairs = ((Bits)levels[k] & 0xff) | (Bits)levels[k + 1] << 8;
        store(block + k * kPanel + 2 * lane, __builtin_convertvector(pairs, Pairs));
      }
    }
    return true;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    const float scale =
        __builtin_bit_cast(float, uint32_t{load<uint16_t>(block + kScales + 2 * lane)} << 16);
    for (int k = 0; k < kBlock; ++k)
      values[k] = scale * int8_t(block[k / 2 * 32 + lane * 2 + k % 2]);
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    Ints totals[R][V] = {};
    _Pragma("GCC unroll 2") for (int line = 0; line < kBlock / 4; ++line) {
      w.prefetch(line);
      UNROLL for (int pair = 0; pair < 2; ++pair) {
        outer_product(
            totals, LAMBDA(int v) { return load_i8_pairs(w.at(v, line * 64 + pair * 32, 2)); },
            LAMBDA(int r) { return splat_word(in[r].x + 4 * line + 2 * pair); },
            LAMBDA(Ints & sum, Ints a, Ints b) { add_pairs(sum, a, b); });
      }
    }
    w.prefetch(kBlock / 4);
    UNROLL for (int v = 0; v < V; ++v) {
      const Floats scale = load_bf16(w.at(v, kScales, 2));
      UNROLL for (int r = 0; r < R; ++r) {
        sums[r][v] = fma(to_floats(totals[r][v]), scale * in[r].scale, sums[r][v]);
      }
    }
  }
};

// Q4_0 with a bf16 scale, which has the range of any float weights.
constexpr BlockType kInt4{
    .name = "int4", .length = kBlock, .bytes = 0, .low = {0, 4}, .zero = 8, .kind = Scale::bf16};

struct Int4 : Quantized<kInt4> {
  static bool pack(const float* values, uint8_t* block) {
    constexpr float kDivisors[] = {-8, -8.3f, -8.6f, -7.7f, -7.4f, -7, 7, 7.4f};
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Ints levels[kBlock];
      quantize_weights(values + lane, -8, 7, kDivisors, levels, block + 2 * lane);
      for (int line = 0; line < kBlock / 8; ++line) {
        Bits word{};
        UNROLL for (int k = 0; k < 8; ++k) {
          word |= (((Bits)levels[8 * line + k] + 8) & 15) << (k % 4 * 8 + k / 4 * 4);
        }
        store(block + kLevelsAt + line * kLine + lane * 4, word);
      }
    }
    return true;
  }
};
