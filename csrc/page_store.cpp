#include "page_store.h"

#include <cstring>

#include "support.h"

namespace forerun {

int PageStore::allocate() {
  const auto guard = lock();
  Buffer memory(page_bytes());
  if (released_.empty()) {
    pages_.push_back(std::move(memory));
    return int(pages_.size()) - 1;
  }
  const int page = released_.back();
  released_.pop_back();
  pages_[page] = std::move(memory);
  return page;
}

void PageStore::release(int page) {
  const auto guard = lock();
  address(page);
  released_.push_back(page);
  pages_[page] = Buffer();
}

void PageStore::copy(int from, int to) {
  const auto guard = lock();
  std::memmove(address(to), address(from), page_bytes());
}

void PageStore::fill(int page, uint8_t byte) {
  const auto guard = lock();
  std::memset(address(page), byte, page_bytes());
}

uint8_t* PageStore::address(int page) const {
  require(page >= 0 && size_t(page) < pages_.size() && pages_[page].data(), "no such page");
  return pages_[page].data();
}

}  // namespace forerun
