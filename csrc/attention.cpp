// The attention operation, and how its work is shared among threads.
#include <algorithm>
#include <atomic>

#include "program.h"

namespace forerun {
namespace {

// Some of a sequence's queries, over some spans. With a KV head, that is one item of work.
struct Share {
  const Pass::Sequence* sequence;
  int length;          // the positions up to the sequence's last new row
  int64_t begin, end;  // a head's queries are numbered row by row
  int first_span, end_span;
  bool stores;  // whether it holds all that reads the new keys and values
  int split;    // if other shares have the same queries, the index of their Split; else -1
};

// Queries whose spans are in several shares. The thread that ends the last one merges the parts.
struct Split {
  int shares;
  int first_span, end_span;
  size_t first_part;  // parts are [head][span][query]
};

}  // namespace

struct Program::Attention {
  Program& program;
  View out, query;
  std::vector<View> stored;  // the keys and the values, unless an earlier layer has stored them
  int group, layer;
  float scale;
  bool causal;               // or else the new rows are a block, and see each other
  std::vector<float> sinks;  // by query head, or none

  const Cache& cache() const { return *program.caches_[group]; }
  // Query heads per KV head.
  int fan_out() const { return query.width / (cache().heads() * cache().head_dim()); }

  HeadCache head_of(const Pass::Sequence& sequence, int head) const {
    return cache().head(sequence.pages[group].data(), layer, head);
  }

  int64_t queries_of(const Pass::Sequence& sequence) const {
    return int64_t{fan_out()} *
           (program.logit_rows_only(query) ? sequence.num_logits : sequence.rows);
  }

  struct Plan {
    std::vector<Share> shares;
    std::vector<Split> splits;
    size_t parts = 0;
  };

  Plan plan(const Pass& pass) const {
    const int heads = cache().heads(), threads = program.pool_->size();
    int64_t items = 0;
    for (const Pass::Sequence& sequence : pass.sequences) {
      items += heads * std::max<int64_t>(1, divide_up<int64_t>(queries_of(sequence), kMaxQueries));
    }
    require(items <= kMaxDimension / 4, "a pass has too many queries");
    const bool even = pass.sequences.size() == 1 && items % threads == 0;
    const int wanted = even || threads == 1 ? 1 : int(divide_up<int64_t>(2 * threads, items));

    Plan plan;
    for (const Pass::Sequence& sequence : pass.sequences) {
      const int64_t queries = queries_of(sequence);
      int length = 0;
      for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
        length = std::max(length, pass.rows[row].last_seen + 1);
      }
      const int first = cache().first_seen(sequence.common) / kSpan, end = divide_up(length, kSpan);
      // Cutting by span reads nothing twice, so it comes first. No cut lies past the committed
      // positions, which keeps the new ones in the last share.
      const int spans = sequence.common / kSpan + 1 - first;
      const int by_span = queries && queries <= kMaxQueries ? std::min(wanted, spans) : 1;
      const int64_t least = std::max<int64_t>(1, divide_up<int64_t>(queries, kMaxQueries));
      const int64_t most = std::max(least, items * by_span < threads ? queries : queries / 3);
      const int64_t by_query = std::min(least * divide_up(wanted, by_span), most);
      for (int64_t i = 0; i < by_query; ++i) {
        const int64_t begin = queries * i / by_query, stop = queries * (i + 1) / by_query;
        if (by_span > 1) {
          plan.splits.push_back({by_span, first, end, plan.parts});
          plan.parts += heads * (end - first) * (stop - begin);
        }
        for (int j = 0; j < by_span; ++j) {
          const bool last = j + 1 == by_span;
          plan.shares.push_back({&sequence, length, begin, stop, first + spans * j / by_span,
                                 last ? end : first + spans * (j + 1) / by_span,
                                 last && by_query == 1,
                                 by_span > 1 ? int(plan.splits.size()) - 1 : -1});
        }
      }
    }
    return plan;
  }

  // Keys and values are written first and read back rounded, so prefill equals decoding.
  void store(Run& run, const Pass::Sequence& sequence, int head) const {
    const HeadCache own = head_of(sequence, head);
    const Rows keys = program.rows(stored[0]), values = program.rows(stored[1]);
    const int column = head * cache().head_dim();
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const bool fits = program.kernels_.store_slot(own, run.pass.rows[row].slot,
                                                    keys[row] + column, values[row] + column);
      if (!fits && run.clamped) {
        const std::lock_guard guard(run.clamping);
        run.clamped->insert(row);
      }
    }
  }

  Query query_of(const Pass& pass, const Share& share, int head, int64_t number) const {
    const Pass::Sequence& sequence = *share.sequence;
    const int first =
        program.logit_rows_only(query) ? sequence.first_logit_row : sequence.first_row;
    const int index = first + int(number / fan_out());
    const int query_head = head * fan_out() + int(number % fan_out());
    const int column = query_head * cache().head_dim();
    const Pass::Row& row = pass.rows[program.pass_row(query, pass, index)];
    float* result = program.rows(out)[index];
    // A window reaches as far ahead as it does back.
    const int ahead = causal ? 0 : share.length - 1 - row.last_seen;
    const int seen_ahead = ahead - cache().first_seen(ahead);
    return {program.rows(query)[index] + column,
            result + column,
            cache().first_seen(row.last_seen),
            row.prefix_len + seen_ahead,
            pass.branches.data() + row.branch_start,
            row.last_seen + 1 - row.prefix_len,
            out.width > query.width ? result + query.width + query_head : nullptr,
            sinks.empty() ? nullptr : &sinks[query_head]};
  }

  void operator()(Run& run) const {
    const Pass& pass = run.pass;
    if (pass.sequences.empty()) return;
    require(causal || pass.branches.empty(), "rows that see each other must form a chain");
    const Plan own = plan(pass);
    const int heads = cache().heads(), shares = int(own.shares.size());
    const bool stores_apart =
        !stored.empty() &&
        size_t(std::ranges::count(own.shares, true, &Share::stores)) < pass.sequences.size();
    if (stores_apart) {
      const int sequences = int(pass.sequences.size());
      program.parallel(Work::attention, heads * sequences, [&](int item, int) {
        store(run, pass.sequences[item % sequences], item / sequences);
      });
    }

    const size_t part_size = cache().padded_dim() + kPartExtra;
    const size_t score_stride =
        kSpan + round_up(pass.most_pending, kPageSlots) + 2 * kPageSlots + kPanel;
    const size_t scratch = kMaxQueries * (score_stride + 3 * part_size);
    program.attention_scratch_.reserve(scratch * program.pool_->size() * sizeof(float));
    program.attention_parts_.reserve(own.parts * part_size * sizeof(float));
    std::vector<std::atomic<int>> done(own.splits.size() * heads);
    program.parallel(Work::attention, shares * heads, [&](int item, int thread) {
      const int head = item / shares;
      const Share& share = own.shares[item % shares];
      if (share.stores && !stores_apart && !stored.empty()) store(run, *share.sequence, head);
      const int count = int(share.end - share.begin);
      if (count == 0) return;
      Query queries[kMaxQueries];
      for (int i = 0; i < count; ++i) {
        queries[i] = query_of(pass, share, head, share.begin + i);
      }
      AttentionTask task{head_of(*share.sequence, head),
                         queries,
                         count,
                         scale,
                         share.first_span,
                         share.end_span,
                         nullptr,
                         program.attention_scratch_.floats() + thread * scratch,
                         score_stride};
      if (share.split < 0) return program.kernels_.attend(task);

      const Split& split = own.splits[share.split];
      const auto parts_from = [&](int span) {
        const size_t before =
            size_t(head) * (split.end_span - split.first_span) + span - split.first_span;
        return program.attention_parts_.floats() + (split.first_part + before * count) * part_size;
      };
      task.parts = parts_from(share.first_span);
      program.kernels_.attend(task);
      if (++done[share.split * heads + head] < split.shares) return;
      task.parts = parts_from(task.first_span = split.first_span);
      task.end_span = split.end_span;
      program.kernels_.merge_parts(task);
    });
  }
};

// Attends with the first operand, after it has stored any other two as the keys and values. The
// numbers are the cache, the layer within it, and the scale of the scores. If a fourth is not 0,
// a row also sees the later rows of its sequence. If `out` has a further column per head, that gets
// the entropy of the head's attention. A vector has each head's sink.
void Program::attend(const Arguments& a) {
  require_counts(a, 1, 3);
  const View out = a.out, query = a.operands[0];
  const std::vector<View> stored(a.operands.begin() + 1, a.operands.end());
  const int group = index_below(a.numbers[0], caches_.size());
  const Cache& cache = *caches_[group];
  const int layer = index_below(a.numbers[1], cache.layers());
  const int dim = cache.head_dim(), extra = out.width - query.width;
  require(
      logit_rows_only(out) == logit_rows_only(query) && (extra == 0 || extra == query.width / dim),
      "attention's output does not fit its queries");
  const auto fits = [&](View x) { return !logit_rows_only(x) && x.width == cache.heads() * dim; };
  require((stored.empty() || stored.size() == 2) && std::ranges::all_of(stored, fits) &&
              query.width % (cache.heads() * dim) == 0,
          "attention's operands do not fit the cache");
  const std::vector<float> sinks = a.vectors.empty() ? std::vector<float>() : a.vectors[0];
  require(sinks.empty() || sinks.size() == size_t(query.width / dim), "each head needs one sink");
  const bool causal = a.numbers.size() < 4 || a.numbers[3] == 0;
  open_stage().for_all_rows =
      Attention{*this, out, query, stored, group, layer, a.numbers[2], causal, sinks};
}

}  // namespace forerun
