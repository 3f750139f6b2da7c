// Gumbel noise keyed by seed, position and token: the only randomness in the exact accept rule.
#pragma once

#include <cmath>
#include <cstdint>

namespace forerun {

class Noise {
 public:
  Noise(uint64_t seed, uint64_t position) : key_(mix(mix(seed + kPhi) + kPhi * (position + 1))) {}

  double gumbel(int64_t token) const { return to_gumbel(uniform(token)); }

  // The token with the largest logit / temperature + noise, given the one with the largest logit.
  int argmax(const float* logits, int width, double temperature, int largest) const {
    constexpr int kRun = 64;
    int best = largest;
    double score = logits[best] / temperature + gumbel(best);
    for (int begin = 0; begin < width; begin += kRun) {
      const int end = begin + kRun < width ? begin + kRun : width;
      float peak = -INFINITY;
      for (int i = begin; i < end; ++i) peak = logits[i] > peak ? logits[i] : peak;
      // Since -ln u >= 1 - u, only a token with 1 - u below this can win: few logarithms are taken.
      const double bound = std::exp(peak / temperature - score) * 1.000001;
      if (bound < 0x1p-53) continue;
      for (int i = begin; i < end; ++i) {
        const double u = uniform(i);
        if (1 - u > bound) continue;
        const double candidate = logits[i] / temperature + to_gumbel(u);
        if (candidate > score || (candidate == score && i < best)) {
          score = candidate;
          best = i;
        }
      }
    }
    return best;
  }

 private:
  static constexpr uint64_t kPhi = 0x9E3779B97F4A7C15;

  // SplitMix64's finaliser.
  static uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

  static double to_gumbel(double u) { return -std::log(-std::log(u)); }

  // Strictly between 0 and 1.
  double uniform(int64_t token) const {
    return (double(int64_t(mix(key_ + kPhi * (uint64_t(token) + 1)) >> 12)) + 0.5) * 0x1p-52;
  }

  uint64_t key_;
};

}  // namespace forerun
