#include "pass.h"

#include <algorithm>

#include "support.h"

namespace forerun {

Pass::Pass(const std::vector<Segment>& segments, const Caches& caches, const StateStores& stores) {
  for (const Segment& segment : segments) {
    require(segment.parents.size() <= kMaxRows && rows.size() + segment.tokens.size() <= kMaxRows,
            "a pass has too many rows");
    const int pending = int(segment.parents.size()), fresh = int(segment.tokens.size());
    const int committed = segment.committed, first_row = int(rows.size());
    const bool only_reads = pending == 0 && committed > 0 && !stores.states;
    require(fresh >= 1 && (fresh <= pending || only_reads), "each new row needs a parent");
    require(segment.num_logits >= 0 && segment.num_logits <= fresh,
            "more rows need logits than are given");
    require(committed >= 0 && committed <= kMaxDimension, "a sequence is too long");
    require(segment.page_tables.size() == caches.size(), "each cache needs a page table");
    require(bool(segment.state) == bool(stores.states), "recurrent layers need a state");
    most_pending = std::max(most_pending, pending);
    const int common = committed - only_reads;
    sequences.push_back({{}, common, first_row, fresh, int(logit_rows.size()), segment.num_logits});
    for (size_t i = 0; i < caches.size(); ++i) {
      const std::vector<int>& table = segment.page_tables[i];
      require(size_t(committed + pending) <= table.size() * kPageSlots,
              "the rows do not fit their pages");
      sequences.back().pages.push_back(caches[i]->addresses(table, caches[i]->first_seen(common)));
    }

    if (only_reads) {
      for (int i = 0; i < fresh; ++i)
        add_row(segment, i, {common, committed, common, committed, 0});
    } else {
      add_tree(segment);
    }
    if (segment.state)
      lineages.emplace_back(*segment.state, stores, segment.parents, fresh, first_row);
  }
}

void Pass::add_tree(const Segment& segment) {
  const std::vector<int>& parents = segment.parents;
  const int pending = int(parents.size()), first_fresh = pending - int(segment.tokens.size());
  // The pending rows that form a chain from the start lie in the slots of their positions.
  int chain = 0;
  while (chain < pending && parents[chain] == chain - 1) ++chain;
  for (int i = chain; i < pending; ++i) {
    require(parents[i] >= -1 && parents[i] < i, "a parent must come before its child");
  }
  for (int i = first_fresh; i < pending; ++i) {
    const size_t start = branches.size();
    int node = i;
    for (; node >= chain; node = parents[node]) branches.push_back(segment.committed + node);
    std::reverse(branches.begin() + start, branches.end());
    const int prefix_len = segment.committed + node + 1;
    const int position = prefix_len + int(branches.size() - start) - 1;
    add_row(segment, i - first_fresh,
            {segment.committed + i, position, position, prefix_len, start});
  }
}

// Gives the segment's new row of this index its token, and its place among those with logits.
void Pass::add_row(const Segment& segment, int index, Row row) {
  row.token = segment.tokens[index];
  if (index >= int(segment.tokens.size()) - segment.num_logits) {
    row.logit_row = int(logit_rows.size());
    logit_rows.push_back(int(rows.size()));
  }
  rows.push_back(row);
}

}  // namespace forerun
