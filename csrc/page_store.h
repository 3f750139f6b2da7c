// Pages of one size, which Python hands out to sequences and names by number.
#pragma once

#include <mutex>
#include <vector>

#include "buffer.h"

namespace forerun {

class PageStore {
 public:
  explicit PageStore(size_t page_bytes) : page_bytes_(page_bytes) {}

  size_t page_bytes() const { return page_bytes_; }

  int allocate();
  void release(int page);
  void copy(int from, int to);
  void fill(int page, uint8_t byte);

  // A pass holds this lock while it uses addresses.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  uint8_t* address(int page) const;

 private:
  size_t page_bytes_;
  std::mutex mutex_;
  std::vector<Buffer> pages_;
  std::vector<int> released_;
};

}  // namespace forerun
