#include "lineage.h"

#include <algorithm>

#include "support.h"

namespace forerun {

Lineage::Lineage(const StatePages& pages, const StateStores& stores, std::span<const int> parents,
                 int fresh, int first_row) {
  const int pending = int(parents.size()), first_fresh = pending - fresh;
  require(pages.absorbed >= 0 && pages.absorbed + pages.records.size() == parents.size() &&
              pages.replayed.size() <= kMaxDimension,
          "each pending row must go into the state or have a record");
  const auto floats = [](const PageStore& store, int page) {
    return reinterpret_cast<float*>(store.address(page));
  };
  state = floats(*stores.states, pages.state);
  for (int page : pages.replayed) {
    nodes.push_back({int(nodes.size()) - 1, -1, floats(*stores.records, page)});
  }

  const int known = std::min(pages.absorbed, first_fresh);  // in the state since an earlier pass
  const int shift = int(nodes.size()) - known;              // from a pending row to its node
  absorbed = pages.absorbed + shift;
  for (int i = known; i < pending; ++i) {
    const bool absorbs = i < pages.absorbed;
    require(parents[i] >= std::min(i, pages.absorbed) - 1,
            "a row branches off before the recurrent state");
    nodes.push_back(
        {parents[i] + shift, i < first_fresh ? -1 : first_row + i - first_fresh,
         absorbs ? nullptr : floats(*stores.records, pages.records[i - pages.absorbed])});
  }
  for (const auto& [rows, page] : pages.snapshots) {
    require(rows >= known && rows <= pages.absorbed, "the state does not pass by a snapshot");
    snapshots.push_back({rows + shift, floats(*stores.states, page)});
  }
  assign_buffers();
}

// A node's last child takes over its buffer, so a chain needs only one.
void Lineage::assign_buffers() {
  const int count = int(nodes.size());
  std::vector<int> children(count), unused;
  const auto is_needed = [&](int i) { return nodes[i].row >= 0 || children[i]; };
  for (int i = count - 1; i >= absorbed; --i) {
    if (is_needed(i) && nodes[i].parent >= absorbed) ++children[nodes[i].parent];
  }
  for (int i = 0; i < count; ++i) {
    Node& node = nodes[i];
    if (i < absorbed) {
      node.from = node.to = 0;
    } else if (is_needed(i)) {
      node.from = node.parent < absorbed ? 0 : nodes[node.parent].to;
      if (node.from && --children[node.parent] == 0) unused.push_back(node.from);
      if (!children[i]) continue;
      if (unused.empty()) unused.push_back(buffers++);
      node.to = unused.back();
      unused.pop_back();
    }
  }
}

}  // namespace forerun
