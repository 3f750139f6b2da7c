// Zeroed, aligned memory, on huge pages where it is large and the system grants them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace forerun {

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes);
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Buffer();

  // For what lives long. A buffer too small for huge pages of its own shares them with others.
  static Buffer lasting(size_t bytes);

  uint8_t* data() const { return data_; }
  float* floats() const { return reinterpret_cast<float*>(data_); }
  size_t size() const { return size_; }

  // For scratch space: growing loses the contents.
  void reserve(size_t bytes) {
    if (bytes > size_) *this = Buffer(bytes + bytes / 4);
  }

 private:
  void swap(Buffer& other) noexcept;

  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  void* mapping_ = nullptr;  // null when the memory is from the heap
  size_t mapping_size_ = 0;
  std::shared_ptr<Buffer> shared_;  // owns the memory, if it is set
};

}  // namespace forerun
