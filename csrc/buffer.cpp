#include "buffer.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <cstring>
#include <mutex>
#include <new>
#include <utility>

#include "support.h"

namespace forerun {
namespace {

constexpr size_t kCacheLine = 64;
#ifdef MADV_HUGEPAGE
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kAlignment = kHugePage;
#else
constexpr size_t kAlignment = kCacheLine;  // Windows charges for pages that are never touched
#endif
// The heap would keep what is freed, and pages of the cache come and go in any order.
constexpr size_t kLeastMapped = size_t{128} << 10;
constexpr size_t kSharedBytes = size_t{64} << 20;
constexpr size_t kLeastShared = size_t{64} << 10;  // a tiny model should not take a huge page

// Zeroed pages from the system, or null.
void* map_pages(size_t bytes) {
#ifdef _WIN32
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
#else
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
#endif
}

void unmap_pages(void* pages, [[maybe_unused]] size_t bytes) {
#ifdef _WIN32
  VirtualFree(pages, 0, MEM_RELEASE);
#else
  munmap(pages, bytes);
#endif
}

}  // namespace

Buffer::Buffer(size_t bytes) : size_(bytes) {
  if (bytes > size_t{1} << 46) throw std::bad_alloc();
  if (bytes < kLeastMapped) {
    void* memory = operator new(bytes, std::align_val_t{kCacheLine});
    data_ = static_cast<uint8_t*>(std::memset(memory, 0, bytes));
    return;
  }
  mapping_size_ = bytes + kAlignment;
  mapping_ = map_pages(mapping_size_);
  if (!mapping_) throw std::bad_alloc();
  data_ = reinterpret_cast<uint8_t*>(round_up<uintptr_t>(uintptr_t(mapping_), kAlignment));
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
    unmap_pages(mapping_, mapping_size_);
  } else if (!shared_) {
    operator delete(data_, std::align_val_t{kCacheLine});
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
