#include "cache.h"

#include <cstring>

#include "support.h"

namespace forerun {
namespace {

template <class Stored>
void move_slot(const HeadCache& cache, int from, int to) {
  const auto at = [&](int slot, size_t offset) {
    return reinterpret_cast<Stored*>(cache.pages[slot / kPageSlots] + offset);
  };
  const Stored* old_key = at(from, cache.key_offset) + from % kPageSlots;
  Stored* new_key = at(to, cache.key_offset) + to % kPageSlots;
  for (int d = 0; d < cache.head_dim; ++d) new_key[d * kPageSlots] = old_key[d * kPageSlots];
  std::memmove(at(to, cache.value_offset) + to % kPageSlots * cache.padded_dim,
               at(from, cache.value_offset) + from % kPageSlots * cache.padded_dim,
               cache.padded_dim * sizeof(Stored));
  if constexpr (sizeof(Stored) == 1) {
    for (const size_t offset : {cache.key_offset, cache.value_offset}) {
      const auto scale = [&](int slot) {
        return at(slot, offset) + kPageSlots * cache.padded_dim + slot % kPageSlots * sizeof(float);
      };
      std::memmove(scale(to), scale(from), sizeof(float));
    }
  }
}

// Of one head's key, or its value.
size_t slot_bytes(CacheType type, size_t padded_dim) {
  if (type == CacheType::int8) return padded_dim + sizeof(float);
  return padded_dim * (type == CacheType::f16 ? 2 : 4);
}

}  // namespace

Cache::Cache(int layers, int heads, int head_dim, int window, CacheType type)
    : layers_(checked_dimension(layers)),
      heads_(checked_dimension(heads)),
      head_dim_(checked_dimension(head_dim)),
      padded_dim_(round_up(head_dim, kPanel)),
      window_(window),
      type_(type),
      block_bytes_(kPageSlots * slot_bytes(type, padded_dim_)) {
  require(double(layers) * heads * head_dim <= kMaxDimension, "a position's cache is too large");
  require(window >= 0, "a window is negative");
}

int Cache::allocate() {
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

void Cache::release(int page) {
  const auto guard = lock();
  address(page);
  released_.push_back(page);
  pages_[page] = Buffer();
}

void Cache::copy(int from, int to) {
  const auto guard = lock();
  std::memmove(address(to), address(from), page_bytes());
}

void Cache::fill(int page, uint8_t byte) {
  const auto guard = lock();
  std::memset(address(page), byte, page_bytes());
}

void Cache::move_slots(std::span<const int> pages, std::span<const int> from, int to) {
  const auto guard = lock();
  const std::vector<uint8_t*> table = addresses(pages, to);
  const size_t slots = pages.size() * kPageSlots;
  require(to >= 0 && to + from.size() <= slots, "a slot is out of range");
  for (int slot : from) require(slot >= to && size_t(slot) < slots, "a slot is out of range");
  const auto move = type_ == CacheType::f32   ? move_slot<float>
                    : type_ == CacheType::f16 ? move_slot<uint16_t>
                                              : move_slot<int8_t>;
  for (int layer = 0; layer < layers_; ++layer) {
    for (int index = 0; index < heads_; ++index) {
      const HeadCache cache = head(table.data(), layer, index);
      for (size_t i = 0; i < from.size(); ++i) move(cache, from[i], to + int(i));
    }
  }
}

uint8_t* Cache::address(int page) const {
  require(page >= 0 && size_t(page) < pages_.size() && pages_[page].data(), "no such page");
  return pages_[page].data();
}

std::vector<uint8_t*> Cache::addresses(std::span<const int> pages, int first_slot) const {
  require(pages.size() <= kMaxDimension / kPageSlots, "a sequence is too long");
  std::vector<uint8_t*> table;
  table.reserve(pages.size());
  for (int page : pages) {
    const bool unused = int(table.size()) < first_slot / kPageSlots;
    table.push_back(unused ? nullptr : address(page));
  }
  return table;
}

HeadCache Cache::head(uint8_t* const* pages, int layer, int head) const {
  const size_t keys = (size_t(layer) * heads_ + head) * 2 * block_bytes_;
  return {pages, keys, keys + block_bytes_, head_dim_, padded_dim_, type_};
}

}  // namespace forerun
