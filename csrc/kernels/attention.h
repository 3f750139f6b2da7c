// Attention over a paged cache, for the queries of one KV head.
//
// Scores are computed per slot, moved to their logical positions, and only then summed, so a row
// gets the same bits wherever its ancestors are stored. All queries read the shared prefix
// together; each then continues the same sums through its own branch.
#pragma once

constexpr float kLargestF16 = 65504;

template <class Stored>
INLINE Floats load_stored(const Stored* p) {
  if constexpr (sizeof(Stored) == 2) {
    return load_f16(p);
  } else {
    return load(p);
  }
}

template <class Stored>
INLINE void store_row(Stored* out, const float* x, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = load_up_to(x + i, width - i);
    if constexpr (sizeof(Stored) == 2) {
      store_f16(out + i, min(max(values, splat(-kLargestF16)), splat(kLargestF16)));
    } else {
      store(out + i, values);
    }
  }
}

template <class Stored>
INLINE Stored* keys_of(const HeadCache& cache, int page) {
  return reinterpret_cast<Stored*>(cache.pages[page] + cache.key_offset);
}

template <class Stored>
INLINE Stored* value_of(const HeadCache& cache, int slot) {
  return reinterpret_cast<Stored*>(cache.pages[slot / kPageSlots] + cache.value_offset) +
         slot % kPageSlots * cache.padded_dim;
}

template <class Stored>
void store_slot_as(const HeadCache& cache, int slot, const float* key, const float* value) {
  Stored* column = keys_of<Stored>(cache, slot / kPageSlots) + slot % kPageSlots;
  for (int d = 0; d < cache.head_dim; d += kLanes) {
    const int count = min(kLanes, cache.head_dim - d);
    Stored rounded[kLanes];
    store_row(rounded, key + d, count);
    for (int i = 0; i < count; ++i) column[(d + i) * kPageSlots] = rounded[i];
  }
  store_row(value_of<Stored>(cache, slot), value, cache.head_dim);
}

bool store_slot(const HeadCache& cache, int slot, const float* key, const float* value) {
  (cache.half ? store_slot_as<uint16_t> : store_slot_as<float>)(cache, slot, key, value);
  int clamped = 0;
  for (int d = 0; d < cache.head_dim; ++d) {
    clamped |= (__builtin_fabsf(key[d]) > kLargestF16) | (__builtin_fabsf(value[d]) > kLargestF16);
  }
  return !(cache.half && clamped);
}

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

template <int Q, int V, class Stored>
void gemm_tile(const Gemm<Stored>& gemm, int query, int column) {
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
  const Stored* ahead = gemm.ahead + column;
  for (int i = 0; i < gemm.depth; ++i, row += width, ahead += width) {
    UNROLL for (int k = 0; k < V * kLanes; k += 64 / sizeof(Stored)) { prefetch_line(ahead + k); }
    add_products(
        sums, LAMBDA(int v) { return load_stored(row + v * kLanes); },
        LAMBDA(int q) { return factors + q * stride + i; });
  }
  UNROLL for (int q = 0; q < Q; ++q) {
    UNROLL for (int v = 0; v < V; ++v) store(out + q * gemm.out_stride + v * kLanes, sums[q][v]);
  }
}

template <class Stored>
void run_gemm(const Gemm<Stored>& gemm, int queries) {
  constexpr int kQueries = kAccumulators < 12 ? 2 : 6;
  const int tiles = (queries + kQueries - 1) / kQueries;
  for (int tile = 0, query = 0; tile < tiles; ++tile) {
    const int count = (queries - query) / (tiles - tile);
    with_constant<kQueries>(count, [&](auto q) {
      constexpr int Q = decltype(q)::value;
      constexpr int V = tile_panels(Q) * kPanelVectors;
      int column = 0;
      for (; column + V * kLanes <= gemm.width; column += V * kLanes) {
        gemm_tile<Q, V>(gemm, query, column);
      }
      for (; column < gemm.width; column += kPanel)
        gemm_tile<Q, kPanelVectors>(gemm, query, column);
    });
    query += count;
  }
}

// Turns a query's scores from `begin` on into weights by logical position, and returns their sum.
INLINE float softmax(const Query& query, float* scores, int begin) {
  const int length = query.prefix_len + query.branch_length;
  const int end = (length + kLanes - 1) / kLanes * kLanes;
  for (int i = max(query.prefix_len, query.first); i < length; ++i) {
    scores[i] = scores[query.branch[i - query.prefix_len]];
  }
  for (int i = begin; i < query.first; ++i) scores[i] = -kInfinity;
  for (int i = length; i < end; ++i) scores[i] = -kInfinity;
  Floats largest = splat(-kInfinity), total{};
  for (int i = begin; i < end; i += kLanes) largest = max(largest, load(scores + i));
  const float peak = max_lanes(largest);
  for (int i = begin; i < end; i += kLanes) {
    const Floats weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total);
}

float entropy_of(const Query& query, const float* weights, float total) {
  double entropy = 0;
  for (int i = query.first; i < query.prefix_len + query.branch_length; ++i) {
    const double share = weights[i] / total;
    if (share > 0) entropy -= share * __builtin_log2(share);
  }
  return float(entropy);
}

template <class Stored>
void attend_as(const AttentionTask& task) {
  const HeadCache& cache = task.cache;
  const size_t stride = task.score_stride, dim = cache.padded_dim;
  float* scores = task.scratch;
  float* scaled = scores + task.count * stride;
  float* mixed = scaled + task.count * dim;

  int first = task.queries[0].first, shared = task.queries[0].prefix_len, last_slot = 0;
  for (int q = 0; q < task.count; ++q) {
    const Query& query = task.queries[q];
    first = min(first, query.first);
    shared = min(shared, query.prefix_len);
    const int own =
        query.branch_length ? query.branch[query.branch_length - 1] : query.prefix_len - 1;
    last_slot = max(last_slot, own);
    for (int d = 0; d < cache.head_dim; ++d) scaled[q * dim + d] = query.in[d] * task.scale;
  }

  const int first_page = first / kPageSlots, last_page = last_slot / kPageSlots;
  for (int page = first_page; page <= last_page; ++page) {
    const Stored* ahead = page < last_page ? keys_of<Stored>(cache, page + 1)
                                           : value_of<Stored>(cache, first_page * kPageSlots);
    run_gemm<Stored>({scaled, dim, keys_of<Stored>(cache, page), ahead, cache.head_dim, kPageSlots,
                      scores + page * kPageSlots, stride, false},
                     task.count);
  }

  float totals[kMaxQueries];
  for (int q = 0; q < task.count; ++q) {
    const Query& query = task.queries[q];
    totals[q] = softmax(query, scores + q * stride, first_page * kPageSlots);
    if (query.entropy) *query.entropy = entropy_of(query, scores + q * stride, totals[q]);
  }

  // Adds the values of `count` slots of one page, which hold the positions from `position` on.
  const auto add_values = [&](int query, int queries, int position, int slot, int count) {
    const int next_page = min(slot / kPageSlots + 1, last_page);
    run_gemm<Stored>({scores + query * stride + position, stride, value_of<Stored>(cache, slot),
                      value_of<Stored>(cache, next_page * kPageSlots), count, int(dim),
                      mixed + query * dim, dim, true},
                     queries);
  };
  const auto add_prefix = [&](int query, int queries, int from, int to) {
    while (from < to) {
      const int count = min(to - from, kPageSlots - from % kPageSlots);
      add_values(query, queries, from, from, count);
      from += count;
    }
  };

  __builtin_memset(mixed, 0, task.count * dim * sizeof(float));
  // Before a query's window its weights are zero and the values finite, which changes no sum.
  add_prefix(0, task.count, first, shared);
  for (int q = 0; q < task.count; ++q) {
    const Query& query = task.queries[q];
    add_prefix(q, 1, max(shared, query.first), query.prefix_len);
    for (int i = max(0, query.first - query.prefix_len); i < query.branch_length; ++i) {
      add_values(q, 1, query.prefix_len + i, query.branch[i], 1);
    }
    const float inverse = 1 / totals[q];
    for (int d = 0; d < cache.head_dim; ++d) query.out[d] = mixed[q * dim + d] * inverse;
  }
}

void attend(const AttentionTask& task) {
  (task.cache.half ? attend_as<uint16_t> : attend_as<float>)(task);
}
