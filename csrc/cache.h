// The memory of a paged KV cache, for a group of layers that have the same shape and window.
// Python decides which sequence holds which page.
#pragma once

#include <algorithm>
#include <mutex>
#include <span>
#include <vector>

#include "buffer.h"
#include "kernels/api.h"

namespace forerun {

// A page holds kPageSlots positions as [layer][head][keys, values].
class Cache {
 public:
  // A window of 0 is full attention.
  Cache(int layers, int heads, int head_dim, int window, CacheType type);

  int layers() const { return layers_; }
  int heads() const { return heads_; }
  int head_dim() const { return head_dim_; }
  // The first position that a query at this one sees.
  int first_seen(int position) const { return window_ ? std::max(0, position + 1 - window_) : 0; }
  int padded_dim() const { return padded_dim_; }
  size_t page_bytes() const { return 2 * block_bytes_ * heads_ * layers_; }

  int allocate();
  void release(int page);
  void copy(int from, int to);
  // Sets every byte, so that tests can fill unused slots with NaN.
  void fill(int page, uint8_t byte);
  // Copies slot from[i] to slot `to + i`, in order, within the sequence that has these pages.
  void move_slots(std::span<const int> pages, std::span<const int> from, int to);

  // A pass holds this lock while it uses the two functions below.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  // Pages that lie before `first_slot` may have been freed, so their addresses are null.
  std::vector<uint8_t*> addresses(std::span<const int> pages, int first_slot) const;
  HeadCache head(uint8_t* const* pages, int layer, int head) const;

 private:
  uint8_t* address(int page) const;

  int layers_, heads_, head_dim_, padded_dim_, window_;
  CacheType type_;
  size_t block_bytes_;  // one head's keys, or its values
  std::mutex mutex_;
  std::vector<Buffer> pages_;
  std::vector<int> released_;
};

}  // namespace forerun
