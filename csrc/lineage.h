// The way from a sequence's recurrent state to each new row of a pass.
//
// A state cannot be rewound, so it takes in only rows that are certain. Any other row leaves a
// record of what the recurrent layers got for it. If the row is accepted, the next pass replays
// that record into the state, with the instructions that computed the row.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "page_store.h"

namespace forerun {

// A page of `states` holds a state of all recurrent layers, and one of `records` a row's record.
struct StateStores {
  std::shared_ptr<PageStore> states, records;
};

// One sequence's pages in those stores.
struct StatePages {
  int state;
  std::vector<int> replayed;  // the records of the committed tokens that the state lacks
  int absorbed;               // the first pending rows, which go into the state and have no record
  std::vector<int> records;   // of the other pending rows
  std::vector<std::pair<int, int>> snapshots;  // after this many pending rows, copy to this page
};

struct Lineage {
  // A scan takes a node from one buffer to another. Buffer 0 is the state, and others are scratch.
  static constexpr int kNoBuffer = -1;

  struct Node {
    int parent;            // -1 is the state
    int row;               // in the pass, or -1 if it is known only from its record
    float* record;         // null for a new row that goes into the state
    int from = kNoBuffer;  // stays so if no new row descends from the node
    int to = kNoBuffer;    // stays so for a leaf
  };

  struct Snapshot {
    int nodes;  // that have gone into it
    float* state;
  };

  // The last `fresh` pending rows are those of the pass from `first_row` on.
  Lineage(const StatePages&, const StateStores&, std::span<const int> parents, int fresh,
          int first_row);

  float* state;
  std::vector<Node> nodes;  // parents first
  int absorbed;             // the first nodes, which are a chain, and go into the state
  std::vector<Snapshot> snapshots;
  int buffers = 1;

 private:
  void assign_buffers();
};

}  // namespace forerun
