// The integer weight formats. A block has a bf16 scale per output, stored after its integers, and
// each row's 32 inputs have a scale of their own. A block is summed exactly in integers, then
// scaled and added to the f32 total.
#pragma once

// Rounds 32 inputs to integers within +-limit, and returns their scale.
template <class Integer>
INLINE float quantize_inputs(const float* x, float limit, Integer* out) {
  Floats largest{}, poison{};
  for (int k = 0; k < kBlock; k += kLanes) {
    largest = max(largest, abs(load(x + k)));
    poison += load(x + k) * 0.0f;  // carries a NaN through, which integers would hide
  }
  const float peak = max_lanes(largest);
  const float inverse = peak > 1e-30f ? limit / peak : 0;
  int32_t rounded[kBlock];
  for (int k = 0; k < kBlock; k += kLanes) store(rounded + k, round_to_ints(load(x + k) * inverse));
  for (int k = 0; k < kBlock; ++k) out[k] = Integer(rounded[k]);
  return peak / limit + sum_lanes(poison);
}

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

INLINE float lane_scale(const uint8_t* scales, int lane) {
  return __builtin_bit_cast(float, uint32_t{load<uint16_t>(scales + 2 * lane)} << 16);
}

template <int R, int V, class Input, class Total>
INLINE void add_scaled(Floats (&sums)[R][V], const Blocks<V>& w, int scales, const Input* in,
                       Total total) {
  UNROLL for (int v = 0; v < V; ++v) {
    const Floats scale = load_bf16(w.at(v, scales, 2));
    UNROLL for (int r = 0; r < R; ++r) {
      sums[r][v] = fma(to_floats(total(r, v)), scale * in[r].scale, sums[r][v]);
    }
  }
}

// [pair of inputs][output][2], then the scales. Inputs get 16 bits: with 8, their rounding would
// cost more accuracy than that of the weights.
struct Int8 {
  static constexpr int kScales = kBlock * kPanel;
  static constexpr int kBytes = kScales + 2 * kPanel;

  struct Input {
    int16_t x[kBlock];
    float scale;
  };

  static INLINE void prepare(const float* x, Input& input) {
    input.scale = quantize_inputs(x, 32767, input.x);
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
    const float scale = lane_scale(block + kScales, lane);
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
    add_scaled(sums, w, kScales, in, LAMBDA(int r, int v) { return totals[r][v]; });
  }
};

// [eight inputs][output][4], then the scales. The low nibbles of a lane's four bytes are the first
// four inputs' levels plus 8, and the high nibbles are the other four's.
struct Int4 {
  static constexpr int kScales = kBlock * kPanel / 2;
  static constexpr int kBytes = kScales + 2 * kPanel;

  struct Input {
    int8_t x[kBlock];
    float scale;
    int32_t start;  // -8 times the inputs' sum, as a running sum of add_nibbles
  };

  static INLINE void prepare(const float* x, Input& input) {
    input.scale = quantize_inputs(x, 127, input.x);
    int8_t negated[kBlock];
    for (int k = 0; k < kBlock; ++k) negated[k] = int8_t(-input.x[k]);
    Ints start{};
    for (int k = 0; k < kBlock; k += 4) {
      add_nibbles(start, Ints{} + 0x08080808, splat_word(negated + k));
    }
    input.start = start[0];
  }

  static bool pack(const float* values, uint8_t* block) {
    constexpr float kDivisors[] = {-8, -8.3f, -8.6f, -7.7f, -7.4f, -7, 7, 7.4f};
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Ints levels[kBlock];
      quantize_weights(values + lane, -8, 7, kDivisors, levels, block + kScales + 2 * lane);
      for (int line = 0; line < kBlock / 8; ++line) {
        Bits word{};
        UNROLL for (int k = 0; k < 8; ++k) {
          word |= (((Bits)levels[8 * line + k] + 8) & 15) << (k % 4 * 8 + k / 4 * 4);
        }
        store(block + line * 64 + lane * 4, word);
      }
    }
    return true;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    const float scale = lane_scale(block + kScales, lane);
    for (int k = 0; k < kBlock; ++k) {
      const int byte = block[k / 8 * 64 + lane * 4 + k % 4];
      values[k] = scale * float((byte >> (k & 4) & 15) - 8);
    }
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    Ints totals[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) totals[r][v] = splat_word(&in[r].start);
    }
    _Pragma("GCC unroll 2") for (int line = 0; line < kBlock / 8; ++line) {
      w.prefetch(line);
      UNROLL for (int half = 0; half < 8; half += 4) {
        outer_product(
            totals,
            LAMBDA(int v) {
              return (Ints)(load<Bits>(w.at(v, line * 64, 4)) >> half & 0x0f0f0f0f);
            },
            LAMBDA(int r) { return splat_word(in[r].x + 8 * line + half); },
            LAMBDA(Ints & sum, Ints a, Ints b) { add_nibbles(sum, a, b); });
        asm("" ::: "memory");  // load the weights again: keeping them would spill totals
      }
    }
    w.prefetch(kBlock / 8);
    add_scaled(sums, w, kScales, in, LAMBDA(int r, int v) { return finish_nibbles(totals[r][v]); });
  }
};
