#include "pass.h"

#include <algorithm>

#include "support.h"

namespace forerun {

Pass::Pass(const std::vector<Segment>& segments, const Caches& caches) {
  for (const Segment& segment : segments) {
    const std::vector<int>& parents = segment.parents;
    require(parents.size() <= kMaxRows && rows.size() + segment.tokens.size() <= kMaxRows,
            "a pass has too many rows");
    const int pending = int(parents.size()), fresh = int(segment.tokens.size());
    require(fresh >= 1 && fresh <= pending, "each new row needs a parent");
    require(segment.num_logits >= 0 && segment.num_logits <= fresh,
            "more rows need logits than are given");
    require(segment.committed >= 0 && segment.committed <= kMaxDimension, "a sequence is too long");
    require(segment.page_tables.size() == caches.size(), "each cache needs a page table");
    most_pending = std::max(most_pending, pending);
    sequences.push_back({{},
                         segment.committed,
                         int(rows.size()),
                         fresh,
                         int(logit_rows.size()),
                         segment.num_logits});
    for (size_t i = 0; i < caches.size(); ++i) {
      const std::vector<int>& table = segment.page_tables[i];
      require(segment.committed + parents.size() <= table.size() * kPageSlots,
              "the rows do not fit their pages");
      const int first_seen = caches[i]->first_seen(segment.committed);
      sequences.back().pages.push_back(caches[i]->addresses(table, first_seen));
    }

    // The pending rows that form a chain from the start lie in the slots of their positions.
    int chain = 0;
    while (chain < pending && parents[chain] == chain - 1) ++chain;
    for (int i = chain; i < pending; ++i) {
      require(parents[i] >= -1 && parents[i] < i, "a parent must come before its child");
    }
    for (int i = pending - fresh; i < pending; ++i) {
      const size_t start = branches.size();
      int node = i;
      for (; node >= chain; node = parents[node]) branches.push_back(segment.committed + node);
      std::reverse(branches.begin() + start, branches.end());
      const int prefix_len = segment.committed + node + 1;
      const int logit_row = i >= pending - segment.num_logits ? int(logit_rows.size()) : -1;
      if (logit_row >= 0) logit_rows.push_back(int(rows.size()));
      rows.push_back({segment.tokens[i - (pending - fresh)], segment.committed + i,
                      prefix_len + int(branches.size() - start) - 1, prefix_len, start, logit_row});
    }
  }
}

}  // namespace forerun
