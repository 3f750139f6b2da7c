// Zeroed, aligned memory, on huge pages where it is large and the system grants them.
#pragma once

#include <cstddef>
#include <cstdint>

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
};

}  // namespace forerun
