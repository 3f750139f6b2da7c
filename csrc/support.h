// Small things that every part needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace forerun {

// Far above any real model's, and low enough that sizes computed from it cannot overflow.
constexpr int kMaxDimension = 1 << 24;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline int checked_dimension(int n) {
  require(n > 0 && n <= kMaxDimension, "a dimension is out of range");
  return n;
}

inline int index_below(float number, size_t limit) {
  require(number >= 0 && number < float(limit), "an index is out of range");
  return int(number);
}

template <class T>
constexpr T divide_up(T n, T unit) {
  return (n + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T n, T unit) {
  return divide_up(n, unit) * unit;
}

// Round to nearest and flush subnormals, whatever another library has set on this thread.
class FloatMode {
 public:
  FloatMode() : saved_(get()) { set(kWanted); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kWanted = 0x9fc0;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kWanted = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kWanted = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace forerun
