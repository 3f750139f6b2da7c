#include "buffer.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include "support.h"

namespace forerun {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kCacheLine = 64;
// The heap would keep what is freed, and pages of the cache come and go in any order.
constexpr size_t kLeastMapped = size_t{128} << 10;
constexpr size_t kSharedBytes = size_t{64} << 20;
constexpr size_t kLeastShared = size_t{64} << 10;  // a tiny model should not take a huge page

Buffer::Buffer(size_t bytes) : size_(bytes) {
  if (bytes > size_t{1} << 46) throw std::bad_alloc();
  if (bytes < kLeastMapped) {
    void* memory = nullptr;
    if (posix_memalign(&memory, kCacheLine, bytes ? bytes : 1)) throw std::bad_alloc();
    data_ = static_cast<uint8_t*>(std::memset(memory, 0, bytes));
    return;
  }
  mapping_size_ = bytes + kHugePage;
  mapping_ = mmap(nullptr, mapping_size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<uint8_t*>(round_up<uintptr_t>(uintptr_t(mapping_), kHugePage));
#ifdef MADV_HUGEPAGE
  // Whole huge pages only, so that the last one wastes no memory. A refusal just costs speed.
  madvise(data_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Buffer Buffer::lasting(size_t bytes) {
  if (bytes < kLeastShared || bytes > kSharedBytes / 8) return Buffer(bytes);
  static std::mutex mutex;
  static std::weak_ptr<Buffer> current;
  static size_t used = 0;
  const std::lock_guard guard(mutex);
  Buffer part;
  part.shared_ = current.lock();
  if (!part.shared_ || used + bytes > kSharedBytes) {
    current = part.shared_ = std::make_shared<Buffer>(kSharedBytes);
    used = 0;
  }
  part.data_ = part.shared_->data_ + used;
  part.size_ = bytes;
  used += round_up(bytes, kCacheLine);
  return part;
}

Buffer::~Buffer() {
  if (mapping_) {
    munmap(mapping_, mapping_size_);
  } else if (!shared_) {
    std::free(data_);
  }
}

void Buffer::swap(Buffer& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(mapping_, other.mapping_);
  std::swap(mapping_size_, other.mapping_size_);
  std::swap(shared_, other.shared_);
}

}  // namespace forerun
