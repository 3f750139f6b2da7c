// The memory of a paged KV cache, for a group of layers that have the same shape and window.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/api.h"
#include "page_store.h"

namespace forerun {

// A page holds kPageSlots positions as [layer][head][keys, values].
class Cache : public PageStore {
 public:
  // A window of 0 is full attention.
  Cache(int layers, int heads, int head_dim, int window, CacheType type);

  int layers() const { return layers_; }
  int heads() const { return heads_; }
  int head_dim() const { return head_dim_; }
  // The first position that a query at this one sees.
  int first_seen(int position) const { return window_ ? std::max(0, position + 1 - window_) : 0; }
  int padded_dim() const { return padded_dim_; }

  // Copies slot from[i] to slot `to + i`, in order, within the sequence that has these pages.
  void move_slots(std::span<const int> pages, std::span<const int> from, int to);

  // Pages that lie before `first_slot` may have been freed, so their addresses are null.
  std::vector<uint8_t*> addresses(std::span<const int> pages, int first_slot) const;
  HeadCache head(uint8_t* const* pages, int layer, int head) const;

 private:
  int layers_, heads_, head_dim_, padded_dim_, window_;
  CacheType type_;
  size_t block_bytes_;  // one head's keys, or its values
};

}  // namespace forerun
