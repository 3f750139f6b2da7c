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

// Of one head's keys in a page, or its values.
size_t block_bytes(CacheType type, int head_dim) {
  const size_t padded_dim = round_up(checked_dimension(head_dim), kPanel);
  if (type == CacheType::int8) return kPageSlots * (padded_dim + sizeof(float));
  return kPageSlots * padded_dim * (type == CacheType::f16 ? 2 : 4);
}

}  // namespace

Cache::Cache(int layers, int heads, int head_dim, int window, CacheType type)
    : PageStore(2 * block_bytes(type, head_dim) * heads * layers),
      layers_(checked_dimension(layers)),
      heads_(checked_dimension(heads)),
      head_dim_(head_dim),
      padded_dim_(round_up(head_dim, kPanel)),
      window_(window),
      type_(type),
      block_bytes_(block_bytes(type, head_dim)) {
  require(double(layers) * heads * head_dim <= kMaxDimension, "a position's cache is too large");
  require(window >= 0, "a window is negative");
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
