// Attention over a paged cache, for the queries of one KV head.
//
// The text's positions are cut into spans at fixed multiples of kSpan. Each span has a softmax and
// a sum of values of its own, and these parts are merged in order. So the scores stay in the
// processor's cache however long the text is, and threads can share one query's spans.
//
// Scores are computed per slot, moved to their logical positions, and only then summed, so a row
// gets the same bits wherever its ancestors are stored. All queries read the positions that they
// share together. Each begins the same sums with the start of its window, and ends them with its
// branch.
#pragma once

// out[q] (+)= sum over i < depth of factors[q][i] * matrix[i], in the order of i.
template <class Stored>
struct Gemm {
  const float* factors;
  size_t factor_stride;
  const Stored* matrix;
  const Stored* ahead;  // a matrix of the same shape to prefetch
  int depth;
  int width;
  float* out;
  size_t out_stride;
  bool resume;
};

// Prefetches `step` bytes from `ahead` on with each row of the matrix.
// Inlined, it would keep its sums on the stack.
template <int Q, int V, class Stored>
__attribute__((noinline)) void gemm_tile(const Gemm<Stored>& gemm, int query, int column,
                                         const char* ahead, size_t step) {
  const size_t stride = gemm.factor_stride, width = gemm.width;
  const float* factors = gemm.factors + query * stride;
  float* out = gemm.out + query * gemm.out_stride + column;
  Floats sums[Q][V];
  UNROLL for (int q = 0; q < Q; ++q) {
    UNROLL for (int v = 0; v < V; ++v) {
      sums[q][v] = gemm.resume ? load(out + q * gemm.out_stride + v * kLanes) : Floats{};
    }
  }
  const Stored* row = gemm.matrix + column;
  for (int i = 0, depth = gemm.depth; i < depth; ++i, row += width, ahead += step) {
    UNROLL for (size_t at = 0; at < V * kLanes * sizeof(Stored); at += kLine) {
      prefetch_line(ahead + at);
    }
    add_products(
        sums, LAMBDA(int v) { return load_stored(row + v * kLanes); },
        LAMBDA(int q) { return factors + q * stride + i; });
  }
  UNROLL for (int q = 0; q < Q; ++q) {
    UNROLL for (int v = 0; v < V; ++v) store(out + q * gemm.out_stride + v * kLanes, sums[q][v]);
  }
}

// Each tile prefetches its share of `ahead`, which keeps the memory bus busy throughout.
template <class Stored>
void run_gemm(const Gemm<Stored>& gemm, int queries) {
  constexpr int kQueries = kAccumulators < 12 ? 2 : 6;
  const int tiles = (queries + kQueries - 1) / kQueries;
  const char* ahead = reinterpret_cast<const char*>(gemm.ahead);
  for (int tile = 0, query = 0; tile < tiles; ++tile) {
    const int count = (queries - query) / (tiles - tile);
    with_constant<kQueries>(count, [&](auto q) {
      constexpr int Q = decltype(q)::value;
      const auto columns = LAMBDA(auto v, int column) {
        constexpr int V = decltype(v)::value;
        const size_t step = (V * kLanes * sizeof(Stored) + tiles - 1) / tiles;
        for (; column + V * kLanes <= gemm.width; column += V * kLanes) {
          gemm_tile<Q, V>(gemm, query, column, ahead, step);
          ahead += step * gemm.depth;
        }
        return column;
      };
      columns(Constant<kPanelVectors>{}, columns(Constant<tile_panels(Q, 4) * kPanelVectors>{}, 0));
    });
    query += count;
  }
}

// 2^x for x <= 0, to within 2e-7 of the result, and exactly 0 from -127 down, which masks rely on.
// Scores are scaled by log2(e), since this takes half the instructions of e^x.
INLINE Floats exp2(Floats x) {
  const Floats clamped = max(x, splat(-127)), shifted = clamped + (kRounder + 127);
  const Floats r = clamped - (shifted - (kRounder + 127));
  constexpr float kSeries[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
  Floats series = splat(0.00132647271f);
  UNROLL for (float coefficient : kSeries) series = fma(series, r, splat(coefficient));
  return series * (Floats)((Bits)shifted << 23);
}

// What follows a part's sum of values. Each weight in that sum is 2^(score - peak).
struct PartSums {
  float peak;
  float total;  // of the weights
  float entropy;
};

INLINE PartSums& sums_of(float* part, size_t dim) {
  return *reinterpret_cast<PartSums*>(part + dim);
}

// The positions that a query sees in one span.
struct Seen {
  int from, to;

  INLINE Seen(const Query& query, int span)
      : from(max(query.first, span * kSpan)),
        to(min(query.prefix_len + query.branch_length, (span + 1) * kSpan)) {}
  INLINE explicit operator bool() const { return from < to; }
};

INLINE int slot_of(const Query& query, int position) {
  return position < query.prefix_len ? position : query.branch[position - query.prefix_len];
}

// Turns a query's scores by slot into weights by position. Both are counted from `base`.
INLINE PartSums softmax(const Query& query, Seen seen, float* scores, int base) {
  for (int i = max(query.prefix_len, seen.from); i < seen.to; ++i) {
    scores[i - base] = scores[slot_of(query, i) - base];
  }
  const int length = seen.to - base, end = (length + kLanes - 1) / kLanes * kLanes;
  for (int i = 0; i < seen.from - base; ++i) scores[i] = -kInfinity;
  for (int i = length; i < end; ++i) scores[i] = -kInfinity;
  Floats largest = load(scores), other = largest, total{};  // two, to halve the latency
  for (int low = 0, high = end - kLanes; low <= high; low += kLanes, high -= kLanes) {
    largest = max(largest, load(scores + low));
    other = max(other, load(scores + high));
  }
  const float peak = max_lanes(max(largest, other));
  for (int i = 0; i < end; i += kLanes) {
    const Floats weights = exp2(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return {peak, sum_lanes(total), 0};
}

INLINE double surprise(double share) { return share > 0 ? -share * __builtin_log2(share) : 0; }

// Writes each query's part for one span, if it sees any of that span.
template <class Stored>
void attend_span(const AttentionTask& task, int span, const float* scaled, float* parts) {
  const HeadCache& cache = task.cache;
  const size_t stride = task.score_stride, dim = cache.padded_dim, part_size = dim + kPartExtra;
  const int start = span * kSpan;
  int first = start + kSpan, last_slot = -1;
  int shared_from = start,
      shared_to = first;  // what all queries see, in the slots of its positions
  for (int q = 0; q < task.count; ++q) {
    const Query& query = task.queries[q];
    const Seen seen(query, span);
    first = min(first, seen.from);
    shared_from = max(shared_from, seen.from);
    shared_to = min(shared_to, seen ? query.prefix_len : start);
    if (seen) last_slot = max(last_slot, slot_of(query, seen.to - 1));
  }
  if (last_slot < 0) return;

  const int first_page = first / kPageSlots, last_page = last_slot / kPageSlots;
  const int base = first_page * kPageSlots;
  float* scores = task.scratch;
  for (int page = first_page; page <= last_page; ++page) {
    const Stored* keys = keys_of<Stored>(cache, page);
    const Stored* ahead =
        page < last_page ? keys_of<Stored>(cache, page + 1) : value_of<Stored>(cache, base);
    float* own = scores + (page - first_page) * kPageSlots;
    if (kHasScales<Stored>) prefetch_scales(cache, keys);
    run_gemm<Stored>({scaled, dim, keys, ahead, cache.head_dim, kPageSlots, own, stride, false},
                     task.count);
    for (int q = 0; kHasScales<Stored> && q < task.count; ++q) {
      apply_scales(own + q * stride, scales_of(cache, keys), kPageSlots);
    }
    if (kHasScales<Stored>) prefetch_scales(cache, value_of<Stored>(cache, page * kPageSlots));
  }

  for (int q = 0; q < task.count; ++q) {
    const Query& query = task.queries[q];
    const Seen seen(query, span);
    if (!seen) continue;
    float *weights = scores + q * stride, *part = parts + q * part_size;
    for (size_t d = 0; d < dim; d += kLanes) store(part + d, Floats{});
    PartSums& sums = sums_of(part, dim) = softmax(query, seen, weights, base);
    if (query.entropy) {
      double entropy = 0;
      for (int i = seen.from; i < seen.to; ++i) entropy += surprise(weights[i - base] / sums.total);
      sums.entropy = float(entropy);
    }
  }

  // After the last values come the next span's keys, or else probably the next head's.
  const int tasks_first = max(task.first_span * kSpan, task.queries[0].first);
  const Stored* afterwards = span + 1 < task.end_span
                                 ? keys_of<Stored>(cache, (start + kSpan) / kPageSlots)
                                 : next_heads_keys<Stored>(cache, tasks_first / kPageSlots);
  // Adds the values of consecutive slots, which hold the positions [from, to).
  const auto add_values = [&](int query, int queries, int from, int to, int slot) {
    for (int count; from < to; from += count, slot += count) {
      count = min(to - from, kPageSlots - slot % kPageSlots);
      const int page = slot / kPageSlots;
      float* weights = scores + query * stride + from - base;
      for (int q = 0; kHasScales<Stored> && q < queries; ++q) {
        const float* scales = scales_of(cache, value_of<Stored>(cache, page * kPageSlots));
        apply_scales(weights + q * stride, scales + slot % kPageSlots, count);
      }
      const Stored* ahead =
          page < last_page ? value_of<Stored>(cache, (page + 1) * kPageSlots) : afterwards;
      run_gemm<Stored>({weights, stride, value_of<Stored>(cache, slot), ahead, count, int(dim),
                        parts + query * part_size, part_size, true},
                       queries);
    }
  };
  // Even with a weight of zero, a value that a query does not see could bring it a NaN.
  const auto add_own = [&](int q, int begin, int end) {
    const Query& query = task.queries[q];
    const Seen seen(query, span);
    end = min(end, seen.to);
    for (int from = max(begin, seen.from), to; from < end; from = to) {
      const int slot = slot_of(query, from);
      to = max(from + 1, min(query.prefix_len, end));
      while (to < end && slot_of(query, to) == slot + to - from) ++to;
      add_values(q, 1, from, to, slot);
    }
  };
  shared_from = min(shared_from, shared_to);
  for (int q = 0; q < task.count && first < shared_from; ++q) add_own(q, first, shared_from);
  add_values(0, task.count, shared_from, shared_to, shared_from);
  for (int q = 0; q < task.count; ++q) add_own(q, shared_to, start + kSpan);
}

// Merges one span's parts into those of the spans before it.
void merge_span(const AttentionTask& task, int span, float* parts, float* merged) {
  const size_t dim = task.cache.padded_dim, part_size = dim + kPartExtra;
  for (int q = 0; q < task.count; ++q, parts += part_size, merged += part_size) {
    const Query& query = task.queries[q];
    const Seen seen(query, span);
    if (!seen) continue;
    PartSums &all = sums_of(merged, dim), own = sums_of(parts, dim);
    if (seen.from == query.first) {
      for (size_t d = 0; d < dim; d += kLanes) store(merged + d, load(parts + d));
      all = own;
      continue;
    }
    const float peak = max(all.peak, own.peak);
    const Floats factors = exp2(Floats{all.peak, own.peak} - peak);
    for (size_t d = 0; d < dim; d += kLanes) {
      store(merged + d, fma(load(merged + d), splat(factors[0]), load(parts + d) * factors[1]));
    }
    const float before = all.total * factors[0], total = before + own.total * factors[1];
    if (query.entropy) {
      const double share = before / total;
      all.entropy = float(share * all.entropy + (1 - share) * own.entropy + surprise(share) +
                          surprise(1 - share));
    }
    all.peak = peak;
    all.total = total;
  }
}

// After the scores, the scratch space has three tables with a part's size for each query.
INLINE float* scratch_table(const AttentionTask& task, int index) {
  return task.scratch +
         task.count * (task.score_stride + index * (task.cache.padded_dim + kPartExtra));
}

void write_results(const AttentionTask& task, float* merged) {
  const int dim = task.cache.padded_dim;
  for (int q = 0; q < task.count; ++q, merged += dim + kPartExtra) {
    const Query& query = task.queries[q];
    const PartSums& sums = sums_of(merged, dim);
    const float sunk = query.sink ? __builtin_exp2f(*query.sink * kLog2E - sums.peak) : 0;
    const float inverse = 1 / (sums.total + sunk);
    for (int d = 0; d < task.cache.head_dim; d += kLanes) {
      store_up_to(query.out + d, task.cache.head_dim - d, load(merged + d) * inverse);
    }
    if (query.entropy) *query.entropy = sums.entropy;
  }
}

void attend(const AttentionTask& task) {
  const int dim = task.cache.padded_dim, head_dim = task.cache.head_dim;
  const float scale = task.scale * kLog2E;
  float *scaled = scratch_table(task, 0), *merged = scratch_table(task, 1);
  for (int q = 0; q < task.count; ++q) {
    for (int d = 0; d < head_dim; d += kLanes) {
      store(scaled + q * dim + d, load_up_to(task.queries[q].in + d, head_dim - d) * scale);
    }
  }
  float* parts = task.parts ? task.parts : scratch_table(task, 2);
  for (int span = task.first_span; span < task.end_span; ++span) {
    with_stored_type(task.cache.type, [&](auto stored) {
      attend_span<decltype(stored)>(task, span, scaled, parts);
    });
    if (task.parts) {
      parts += task.count * (dim + kPartExtra);
    } else {
      merge_span(task, span, parts, merged);
    }
  }
  if (!task.parts) write_results(task, merged);
}

void merge_parts(const AttentionTask& task) {
  float *parts = task.parts, *merged = scratch_table(task, 1);
  for (int span = task.first_span; span < task.end_span; ++span) {
    merge_span(task, span, parts, merged);
    parts += task.count * (task.cache.padded_dim + kPartExtra);
  }
  write_results(task, merged);
}
