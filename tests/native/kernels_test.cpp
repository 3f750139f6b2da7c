// Checks every set of kernels that this processor runs. It needs no Python, so it also runs under
// the sanitizers and, cross-compiled, under qemu.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "dispatch.h"
#include "program.h"

using namespace forerun;

namespace {

constexpr int kVocabulary = 75, kWidth = 72, kHeadDim = 12, kKeys = 24, kPrompt = 58, kTree = 14;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::printf("FAILED: %s\n", what);
  std::exit(1);
}

// One layer with every kind of operation.
class Network {
 public:
  Network(const Kernels& kernels, Format format, int threads)
      : cache_(std::make_shared<Cache>(1, kKeys / kHeadDim, kHeadDim, 40, format != Format::f32)),
        program_(kernels, std::make_shared<ThreadPool>(threads), {cache_}) {
    std::mt19937 random(1);
    const auto matrix = [&](int outputs) {
      std::vector<float> values(outputs * kWidth);
      for (float& value : values) value = (float(random() % 2001) - 1000) / 4000;
      auto packed = std::make_shared<Matrix>(kernels, format, outputs, kWidth);
      expect(packed->fill(0, {values.data(), Format::f32, outputs, kWidth, kWidth, 1}), "fill");
      return packed;
    };
    const auto fresh = [&](int width) {
      return View{program_.add_register(width, false), 0, width};
    };
    const View x = fresh(kWidth), y = fresh(kWidth), qkv = fresh(kWidth + 2 * kKeys);
    const View rotated{qkv.reg, 0, kWidth + kKeys}, logits = fresh(kVocabulary);
    const auto table = matrix(kVocabulary);
    const View query{qkv.reg, 0, kWidth}, key{qkv.reg, kWidth, kKeys};
    const View value{qkv.reg, kWidth + kKeys, kKeys};
    program_.add("embed", {x, {}, {0}, {}, table});
    program_.add("layer_norm", {y, {x}, {1e-5f}, {std::vector<float>(kWidth, 1)}});
    program_.add("linear",
                 {qkv, {y}, {}, {std::vector<float>(qkv.width, 0.1f)}, matrix(qkv.width)});
    program_.add("rope", {rotated, {rotated}, {1}, {{1, .5f, .2f, .1f, .05f, .01f}}});
    program_.add("attend", {y, {query, key, value}, {0, 0, 0.3f}});
    program_.add("add", {x, {x, y}, {1}});
    for (const char* activation : {"silu", "gelu", "gelu_tanh"}) {
      program_.add(activation, {y, {x, y}});
      program_.add("add", {x, {x, y}, {1}});
    }
    program_.add("scale", {x, {x}, {0.7f}});
    program_.add("linear", {logits, {x}, {}, {}, table});
    program_.add("output", {logits});
    for (int& page : pages_) cache_->fill(page = cache_->allocate(), 0xff);
  }

  std::vector<float> run(int committed, std::vector<int> parents, std::vector<int> tokens) {
    const auto tables =
        program_.run({{{pages_}, committed, parents, tokens, int(tokens.size())}}, {});
    return {tables[0].data.get(), tables[0].data.get() + tokens.size() * kVocabulary};
  }

 private:
  std::shared_ptr<Cache> cache_;
  Program program_;
  std::vector<int> pages_ = {0, 0};
};

// Returns the logits of a tree after a prompt, having checked them against plain decoding.
std::vector<float> check_identity(const Kernels& kernels, Format format) {
  Network batched(kernels, format, 3), plain(kernels, format, 1);
  std::vector<int> prompt(kPrompt), chain(kPrompt), tokens(kTree), parents(kTree, -1);
  std::iota(prompt.begin(), prompt.end(), 3);
  std::iota(chain.begin(), chain.end(), -1);
  std::iota(tokens.begin(), tokens.end(), 20);
  for (int row = 1; row < kTree; ++row) parents[row] = (row - 1) * 2 / 3;
  const auto same = [](const std::vector<float>& one, const std::vector<float>& all, int row) {
    return std::memcmp(one.data(), &all[row * kVocabulary], kVocabulary * sizeof(float)) == 0;
  };

  const auto prefilled = batched.run(0, chain, prompt);
  for (int i = 0; i < kPrompt; ++i)
    expect(same(plain.run(i, {-1}, {prompt[i]}), prefilled, i), "prefill");
  for (int size = 1; size <= kTree; ++size) {
    const auto tree = batched.run(kPrompt, {parents.begin(), parents.begin() + size},
                                  {tokens.begin(), tokens.begin() + size});
    std::vector<int> path;
    for (int row = size - 1; row >= 0; row = parents[row]) path.insert(path.begin(), tokens[row]);
    std::vector<float> last;
    for (size_t i = 0; i < path.size(); ++i) last = plain.run(kPrompt + int(i), {-1}, {path[i]});
    expect(same(last, tree, size - 1), "tree");
  }
  return batched.run(kPrompt, parents, tokens);
}

double relative_error(const std::vector<float>& found, const std::vector<float>& exact) {
  double error = 0, size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(found[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  return std::sqrt(error / size);
}

void check_sampling(const Kernels& kernels) {
  std::vector<float> logits(101);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = float(i * 37 % 101) / 10;
  int32_t ids[2];
  float values[2];
  kernels.top_k(logits.data(), 101, 2, ids, values);
  expect(ids[0] == 30 && ids[1] == 60, "top_k");
  expect(std::abs(kernels.log_sum_exp(logits.data(), 101) - 12.352127) < 1e-4, "log_sum_exp");
}

void check_pool() {
  ThreadPool pool(5);
  std::vector<int> counts(9);
  for (int round = 0; round < 3000; ++round) pool.run(9, [&](int item, int) { ++counts[item]; });
  expect(std::count(counts.begin(), counts.end(), 3000) == 9, "each item runs once");
}

}  // namespace

int main() {
  check_pool();
  // The Python tests tie the portable f32 kernels to transformers.
  const auto exact = check_identity(*instruction_sets().back().kernels, Format::f32);
  constexpr double kErrors[kFormatCount] = {1e-5, 3e-3, 2e-2, 2e-2, 3e-2, 0.35};
  for (const InstructionSet& set : instruction_sets()) {
    for (int format = 0; format < kFormatCount; ++format) {
      const auto logits = check_identity(*set.kernels, Format(format));
      expect(relative_error(logits, exact) < kErrors[format], "accuracy");
    }
    check_sampling(*set.kernels);
    std::printf("%s\n", std::string(set.name).c_str());
  }
}
