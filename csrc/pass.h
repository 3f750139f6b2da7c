// The rows of one pass, checked, with each row's place in its sequence's tree worked out.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cache.h"
#include "lineage.h"

namespace forerun {

constexpr int kMaxRows = 1 << 14;

// One sequence's share of a pass. The sequence has `committed` positions, followed by a tree of
// pending rows, one per slot, of which the last tokens.size() are new.
//
// Rows that have no parents at all only read another model's cache. Each has the position after
// the committed ones, and sees what the last of those saw.
struct Segment {
  std::vector<std::vector<int>> page_tables;  // one for each cache
  int committed;
  std::vector<int> parents;  // of every pending row; -1 continues the committed positions
  std::vector<int> tokens;
  int num_logits;                        // how many of the last rows need logits
  std::optional<StatePages> state = {};  // if the model has recurrent layers
};

using Caches = std::vector<std::shared_ptr<Cache>>;

struct Pass {
  struct Row {
    int slot;
    int position;
    int last_seen;   // a position, which is usually its own
    int prefix_len;  // see Query
    size_t branch_start;
    int token = 0;
    int logit_row = -1;  // its index in `logit_rows`, or -1
  };

  struct Sequence {
    std::vector<std::vector<uint8_t*>> pages;  // by cache
    int common;                                // all its rows see up to this position at least
    int first_row;
    int rows;
    int first_logit_row;  // an index into `logit_rows`
    int num_logits;
  };

  Pass(const std::vector<Segment>& segments, const Caches& caches, const StateStores& stores);

  std::vector<Row> rows;
  std::vector<Sequence> sequences;
  std::vector<Lineage> lineages;  // by sequence, if the model has recurrent layers
  std::vector<int> logit_rows;    // rows
  std::vector<int> branches;      // slots, for all rows end to end
  int most_pending = 0;

 private:
  void add_tree(const Segment&);
  void add_row(const Segment&, int index, Row);
};

}  // namespace forerun
