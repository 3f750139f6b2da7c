// The rows of one pass, checked, with each row's place in its sequence's tree worked out.
#pragma once

#include <memory>
#include <vector>

#include "cache.h"

namespace forerun {

constexpr int kMaxRows = 1 << 14;

// One sequence's share of a pass. The sequence has `committed` positions, followed by a tree of
// pending rows, one per slot, of which the last tokens.size() are new.
struct Segment {
  std::vector<std::vector<int>> page_tables;  // one for each cache
  int committed;
  std::vector<int> parents;  // of every pending row; -1 continues the committed positions
  std::vector<int> tokens;
  int num_logits;  // how many of the last rows need logits
};

using Caches = std::vector<std::shared_ptr<Cache>>;

struct Pass {
  struct Row {
    int token;
    int slot;
    int position;
    int prefix_len;  // see Query
    size_t branch_start;
    int logit_row;  // its index in `logit_rows`, or -1
  };

  struct Sequence {
    std::vector<std::vector<uint8_t*>> pages;  // by cache
    int committed;
    int first_row;
    int rows;
    int first_logit_row;  // an index into `logit_rows`
    int num_logits;
  };

  Pass(const std::vector<Segment>& segments, const Caches& caches);

  std::vector<Row> rows;
  std::vector<Sequence> sequences;
  std::vector<int> logit_rows;  // rows
  std::vector<int> branches;    // slots, for all rows end to end
  int most_pending = 0;
};

}  // namespace forerun
