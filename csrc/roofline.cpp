#include "roofline.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "buffer.h"
#include "dispatch.h"

namespace forerun {

double read_bandwidth(ThreadPool& pool) {
  constexpr int kParts = 256;
  constexpr size_t kPart = size_t{8} << 20;
  const Kernels& kernels = *instruction_sets().front().kernels;
  const Buffer memory(kParts * kPart);
  pool.run(kParts, [&](int part, int) { std::memset(memory.data() + part * kPart, 1, kPart); });
  double best = 0;
  for (const int streams : {1, 2, 4}) {
    for (const size_t prefetch : {0, 4096}) {
      const auto start = std::chrono::steady_clock::now();
      pool.run(kParts, [&](int part, int) {
        kernels.read(memory.data() + part * kPart, kPart, streams, prefetch);
      });
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      best = std::max(best, double(memory.size()) / seconds.count());
    }
  }
  return best;
}

double peak_arithmetic(const FormatKernels& format, ThreadPool& pool) {
  double best = 0;
  for (int attempt = 0; attempt < 3; ++attempt) {
    std::atomic<int64_t> products = 0;
    const auto start = std::chrono::steady_clock::now();
    pool.run(128 * pool.size(), [&](int, int) { products += format.peak(); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, double(products) / seconds.count());
  }
  return best;
}

}  // namespace forerun
