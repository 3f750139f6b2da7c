// The float weight formats. A format says how a block of kLength inputs by 16 outputs is stored,
// what a row's inputs are turned into, and how one block is added to a tile of R rows by V vectors
// of outputs. An output is one lane, summed in input order whatever the tile: that is why a row's
// result does not depend on the other rows.
#pragma once

// One block in each of some panels.
template <int Outputs = kPanel>
struct PanelBlocks {
  const uint8_t* first;
  size_t panel_stride;

  // Vector v's part of the stripe at `offset`, in which each output has `lane_bytes` bytes.
  INLINE const uint8_t* at(int v, int offset, int lane_bytes) const {
    return first + v * kLanes / Outputs * panel_stride + offset + v * kLanes % Outputs * lane_bytes;
  }
};

// Those of a tile.
template <int V>
struct Blocks : PanelBlocks<> {
  static constexpr int kPanels = V / kPanelVectors;
  const uint8_t* ahead;  // what to prefetch
  size_t ahead_step;     // how far `ahead` moves for each cache line that is read

  // Called once per 64 bytes read from each panel; a burst of prefetches would stall.
  INLINE void prefetch(int line) const {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      prefetch_line(ahead + p * panel_stride + line * ahead_step);
    }
  }
};

// Returns how far ahead to prefetch in each of some panels, in parts of which a block has `parts`.
constexpr int prefetch_lead(int panels, int block_bytes, int parts = 1) {
  // With four streams, the processor's own prefetchers do the far work.
  if (panels == 4) return 1024 * parts / block_bytes;
  constexpr int kBytesInFlight = 9216;
  return (kBytesInFlight / panels + block_bytes - 1) / block_bytes * parts;
}

// A full, wide tile has no registers left for all its weights, but has for its inputs.
template <int R, int V>
constexpr bool kHoldsInputs = R < V && R * V == kAccumulators;

// Calls add(sums[r][v], weights(v), input(r)) over the tile, loading each operand once.
template <class Sum, int R, int V, class Weights, class Input, class Add>
INLINE void outer_product(Sum (&sums)[R][V], Weights weights, Input input, Add add) {
  if constexpr (kHoldsInputs<R, V>) {
    decltype(input(0)) x[R];
    UNROLL for (int r = 0; r < R; ++r) x[r] = input(r);
    UNROLL for (int v = 0; v < V; ++v) {
      const auto w = weights(v);
      UNROLL for (int r = 0; r < R; ++r) add(sums[r][v], w, x[r]);
    }
    return;
  }
  decltype(weights(0)) w[V];
  UNROLL for (int v = 0; v < V; ++v) w[v] = weights(v);
  UNROLL for (int r = 0; r < R; ++r) {
    const auto x = input(r);
    UNROLL for (int v = 0; v < V; ++v) add(sums[r][v], w[v], x);
  }
}

// sums[r][v] += weights(v) * *input(r)
template <int R, int V, class Weights, class Input>
INLINE void add_products(Floats (&sums)[R][V], Weights weights, Input input) {
  if constexpr (kHoldsInputs<R, V>) {
    return outer_product(
        sums, weights, LAMBDA(int r) { return splat(*input(r)); },
        LAMBDA(Floats & sum, Floats a, Floats b) { add_product(sum, a, b); });
  }
  Floats w[V];
  UNROLL for (int v = 0; v < V; ++v) w[v] = weights(v);
  UNROLL for (int r = 0; r < R; ++r) {
    const Floats x = splat(*input(r));
    UNROLL for (int v = 0; v < V; ++v) {
#ifdef __AVX512F__
      // Broadcasting inside the instruction saves an issue slot but costs a load: do it for half.
      if (r % 2) {
        asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sums[r][v]) : "v"(w[v]), "m"(*input(r)));
        continue;
      }
#endif
      add_product(sums[r][v], w[v], x);
    }
  }
}

// Runs add(sum, a, b) as fast as the processor can, and returns the products that this made.
template <class Sum, class Operand, class Add>
int64_t run_at_peak(int products_per_lane, Add add) {
  constexpr int kRounds = 1 << 15;
  Sum sums[kAccumulators] = {};
  Operand a = (Operand)(Bits{} + 0x3f353a29), b = (Operand)(Bits{} + 0x3c1d3b47);
  for (int round = 0; round < kRounds; ++round) {
    UNROLL for (Sum& sum : sums) {
      hide(a);
      add(sum, a, b);
    }
  }
  UNROLL for (Sum& sum : sums) hide(sum);
  return int64_t{kRounds} * kAccumulators * kLanes * products_per_lane;
}

struct FloatInputs {
  static int64_t peak() {
    return run_at_peak<Floats, Floats>(
        1, [](Floats& sum, Floats a, Floats b) { add_product(sum, a, b); });
  }

  static constexpr int kLength = kBlock, kInputLength = kBlock;
  struct Input {
    float x[kBlock];
  };
  static INLINE void prepare(const float* x, Input& input) {
    __builtin_memcpy(input.x, x, sizeof input.x);
  }
};

// [input][output]
struct F32 : FloatInputs {
  static constexpr int kBytes = kBlock * kPanel * 4;

  static bool pack(const float* values, uint8_t* block) {
    __builtin_memcpy(block, values, kBytes);
    return true;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    for (int k = 0; k < kBlock; ++k) values[k] = load<float>(block + (k * kPanel + lane) * 4);
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    _Pragma("GCC unroll 2") for (int k = 0; k < kBlock; ++k) {
      w.prefetch(k);
      add_products(
          sums, LAMBDA(int v) { return load(w.at(v, k * 64, 4)); },
          LAMBDA(int r) { return &in[r].x[k]; });
    }
  }
};

// [input][output]
struct F16 : FloatInputs {
  static constexpr int kBytes = kBlock * kPanel * 2;

  static bool pack(const float* values, uint8_t* block) {
    for (int i = 0; i < kBlock * kPanel; i += kLanes) store_f16(block + 2 * i, load(values + i));
    return true;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    for (int k = 0; k < kBlock; ++k) {
      values[k] = load_f16(block + (k * kPanel + lane / kLanes * kLanes) * 2)[lane % kLanes];
    }
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    _Pragma("GCC unroll 1") for (int pair = 0; pair < kBlock / 2; ++pair) {
      w.prefetch(pair);
      UNROLL for (int k = 0; k < 2; ++k) {
        add_products(
            sums, LAMBDA(int v) { return load_f16(w.at(v, pair * 64 + k * 32, 2)); },
            LAMBDA(int r) { return &in[r].x[2 * pair + k]; });
      }
    }
  }
};

// [pair of inputs][output][2]
struct Bf16Layout {
  static constexpr int kBytes = kBlock * kPanel * 2;

  static bool pack(const float* values, uint8_t* block) {
    for (int k = 0; k < kBlock; k += 2) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        const Bits even = (Bits)round_to_bf16(load(values + k * kPanel + lane));
        const Bits odd = (Bits)round_to_bf16(load(values + (k + 1) * kPanel + lane));
        store(block + k * 32 + lane * 4, even >> 16 | odd);
      }
    }
    return true;
  }

  static void unpack(const uint8_t* block, int lane, float* values) {
    for (int k = 0; k < kBlock; ++k) {
      store(values + k, uint32_t{load<uint16_t>(block + k / 2 * 64 + lane * 4 + k % 2 * 2)} << 16);
    }
  }
};

struct Bf16Inputs {
  static constexpr int kLength = kBlock, kInputLength = kBlock;
  struct Input {
    uint16_t x[kBlock];
  };

  static INLINE void prepare(const float* x, Input& input) {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    for (int k = 0; k < kBlock; k += kLanes) {
      store(input.x + k, __builtin_convertvector((Bits)round_to_bf16(load(x + k)) >> 16, Halves));
    }
  }
};

#ifdef FORERUN_BF16
// The bf16 dot product does twice the work per instruction, on inputs rounded to bf16.
struct Bf16 : Bf16Layout, Bf16Inputs {
  static int64_t peak() {
    return run_at_peak<Floats, Ints>(
        2, [](Floats& sum, Ints a, Ints b) { add_bf16_pairs(sum, a, b); });
  }

  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    _Pragma("GCC unroll 2") for (int pair = 0; pair < kBlock / 2; ++pair) {
      w.prefetch(pair);
      outer_product(
          sums, LAMBDA(int v) { return load<Ints>(w.at(v, pair * 64, 4)); },
          LAMBDA(int r) { return splat_word(in[r].x + 2 * pair); },
          LAMBDA(Floats & sum, Ints a, Ints b) { add_bf16_pairs(sum, a, b); });
    }
  }
};
#else
// A shift and a mask widen the two halves of each lane to f32.
struct Bf16 : Bf16Layout, FloatInputs {
  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const Blocks<V>& w, const Input* in) {
    _Pragma("GCC unroll 4") for (int pair = 0; pair < kBlock / 2; ++pair) {
      w.prefetch(pair);
      add_products(
          sums, LAMBDA(int v) { return (Floats)(load<Bits>(w.at(v, pair * 64, 4)) << 16); },
          LAMBDA(int r) { return &in[r].x[2 * pair]; });
      asm("" ::: "memory");  // load the weights again: keeping them would spill sums
      add_products(
          sums, LAMBDA(int v) { return (Floats)(load<Bits>(w.at(v, pair * 64, 4)) & 0xffff0000); },
          LAMBDA(int r) { return &in[r].x[2 * pair + 1]; });
    }
  }
};
#endif
