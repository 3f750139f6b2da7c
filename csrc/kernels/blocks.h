// The matmul for blocks of small integers. It unpacks one group of one strip at a time, and runs
// all rows past it, so any number of rows share the unpacking. Many rows keep their sums in `out`.
#pragma once

// Up to this many rows, each count has a kernel of its own, which takes time to compile.
#if defined(FORERUN_PORTABLE)
constexpr int kFewRows = 1;
#else
constexpr int kFewRows = kLanes == 16 && kDotsBytes ? 10 : 6;
#endif

INLINE void start_sums(const Matmul& task) {
  for (int row = 0; row < task.rows && !task.resume; ++row) {
    UNROLL for (int at = 0; at < kGroup; at += kLanes) {
      store(task.out + row * task.out_stride + at, Floats{});
    }
  }
}

// `Precise` gives the inputs 16 bits.
template <const BlockType& T, bool Precise = false>
struct Quantized : BlockLayout<T> {
  using Layout = BlockLayout<T>;
  using Layout::kBytes, Layout::kGroups, Layout::kHasMinimum, Layout::kLevelBits;

  // A running sum has room for 32 levels of 5 bits only if they are centred on zero.
  static constexpr int kCentre = kHasMinimum && kLevelBits == 5 && !kDotsBytes ? 16 : 0;
  static constexpr int kZero = Layout::kZero + kCentre;
  static constexpr int kLevels = Layout::kWide ? 256 : T.table ? 64 : 1 << kLevelBits;
  using Arithmetic = Groups<GroupShape{T.group, kLevels, kZero, kHasMinimum, Precise}>;
  using Input = typename Arithmetic::Input;
  static constexpr int kInputLength = T.group;
  static constexpr auto peak = Arithmetic::peak;

  static INLINE void prepare(const float* x, Input& input) { Arithmetic::prepare(x, input); }

  static constexpr int kVectors = kGroup / kLanes, kPanels = kGroup / Layout::kOutputs;

  struct Block : PanelBlocks<Layout::kOutputs> {
    INLINE auto vector(int v) const {
      return [*this, v](int offset, int lane_bytes)
                 __attribute__((always_inline)) { return this->at(v, offset, lane_bytes); };
    }
  };

  struct Scales {
    Floats scales[kGroups][kVectors], minimums[kGroups][kVectors];

    // Each s and t has a place of its own, which is a constant only in an unrolled loop.
    INLINE explicit Scales(Block block) {
      _Pragma("GCC unroll 2") for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int group = 0; group < kGroups; ++group) {
          const Floats scale = scales[group][v] = Layout::scale(block.vector(v), group);
          if constexpr (kHasMinimum) {
            const Floats minimum = Layout::minimum(block.vector(v), group);
            minimums[group][v] = kCentre ? fma(scale, splat(kCentre), minimum) : minimum;
          }
        }
      }
    }
  };

  // One group of a block's inputs, with a scale and a minimum for each vector of outputs.
  struct Group {
    Block block;
    int run, part;  // `part` counts the groups in a run of 32 inputs
    const Floats *scales, *minimums;

    INLINE Ints levels(int v, int quad) const {
      return Layout::levels(block.vector(v), Layout::kLevelsAt + run * Layout::kRunBytes,
                            part * Arithmetic::kQuads + quad);
    }
  };

  // Calls body(group, the rows' inputs) for each group in turn.
  template <class Body>
  static INLINE void for_each_group(const Matmul& task, Body body) {
    constexpr int kRuns = T.length / kBlock, kRunLines = (kBytes / kRuns + kLine - 1) / kLine;
    static_assert(kBytes % kRuns == 0);
    constexpr int kLead = prefetch_lead(kPanels, kBytes, kRuns);
    const int input_rows = task.input_rows;
    const uint8_t* ahead = task.weights + min(kLead, task.blocks * kRuns) * (kBytes / kRuns);
    const uint8_t* end = task.weights + task.blocks * kBytes;
    const Input* in = reinterpret_cast<const Input*>(task.input) + task.first_row;
    Block block{{task.weights, task.panel_stride}};
    for (int left = task.blocks; left > 0; --left, block.first += kBytes) {
      const Scales own(block);
      _Pragma("GCC unroll 1") for (int run = 0; run < kRuns; ++run, ahead += kBytes / kRuns) {
        if (ahead == end) ahead = task.next;
        UNROLL for (int line = 0; line < kRunLines; ++line) {
          UNROLL for (int p = 0; p < kPanels; ++p) {
            prefetch_line(ahead + p * block.panel_stride + line * kLine);
          }
        }
        UNROLL for (int part = 0; part < kBlock / T.group; ++part, in += input_rows) {
          const int index = run * (kBlock / T.group) + part;
          body(Group{block, run, part, own.scales[index], own.minimums[index]}, in);
        }
      }
    }
  }

  // Adds all groups to `sums`. With R above 0 there are that many rows, which are too few to pay
  // for unpacking ahead.
  template <int R>
  static INLINE void accumulate(const Matmul& task, float* sums, size_t stride) {
    const int rows = task.rows;
    int fetched = 0;
    for_each_group(
        task, LAMBDA(Group group, const Input* first_in) {
          // The next outputs' sums would otherwise miss the cache all at once.
          for (const int end = min(fetched + 4, R ? 0 : rows); fetched < end; ++fetched) {
            UNROLL for (int p = 0; p < kGroupPanels; ++p) {
              prefetch_line(sums + fetched * stride + kGroup + p * kPanel);
            }
          }
          _Pragma("GCC unroll 1") for (int strip = 0; strip < kVectors; strip += kStrip) {
            const Input* in = first_in;
            float* out = sums + strip * kLanes;
            const auto add = LAMBDA(auto r, auto& weights) {
              Arithmetic::template add<decltype(r)::value>(weights, group.scales + strip,
                                                           group.minimums + strip, in, out, stride);
              in += r.value;
              out += r.value * stride;
            };
            const auto levels = LAMBDA(int v, int quad) { return group.levels(strip + v, quad); };
            typename Arithmetic::template Packed<decltype(levels)> packed{levels};
            if constexpr (R > 0) {
              // Where the sums and the totals do not both fit in registers, the totals must.
              if constexpr (2 * R * kStrip > kAccumulators) asm("" : : "r"(sums) : "memory");
              add(Constant<R>{}, packed);
            } else {
              typename Arithmetic::Unpacked weights(packed);
              int left = rows;
              for (; left >= kBatchRows; left -= kBatchRows) add(Constant<kBatchRows>{}, weights);
              if (left) with_constant<kBatchRows - 1>(left, LAMBDA(auto r) { add(r, weights); });
            }
          }
        });
  }

  template <int R>
  __attribute__((noinline)) static void multiply_few(const Matmul& task) {
    Floats sums[R][kVectors];
    const auto out = LAMBDA(int r, int v) { return task.out + r * task.out_stride + v * kLanes; };
    UNROLL for (int r = 0; r < R; ++r) {
      // Another core has read these lines, and taking the next item would wait to get them back.
      UNROLL for (int v = 0; v < kVectors; v += kPanelVectors) __builtin_prefetch(out(r, v), 1);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          task.resume ? load(out(r, v)) : Floats{};
    }
    accumulate<R>(task, reinterpret_cast<float*>(sums), kGroup);
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) store(out(r, v), sums[r][v]);
    }
  }

  static void multiply(const Matmul& task) {
    if (task.rows <= kFewRows) {
      return with_constant<kFewRows>(task.rows,
                                     [&](auto r) { multiply_few<decltype(r)::value>(task); });
    }
    start_sums(task);
    accumulate<0>(task, task.out, task.out_stride);
  }
};

// A template takes a reference only to a whole object.
template <int Index>
constexpr BlockType kBlockType = kBlockTypes[Index];
