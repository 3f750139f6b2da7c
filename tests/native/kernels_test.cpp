// Checks every set of kernels that this processor runs. It needs no Python, so it also runs under
// the sanitizers and, cross-compiled, under qemu.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

#include "dispatch.h"
#include "program.h"

using namespace forerun;

namespace forerun {
Kernels kernels_amx_model();
}

namespace {

constexpr int kVocabulary = 75, kWidth = 72, kHeadDim = 12, kKeys = 24, kTree = 14;
constexpr int kExperts = 5, kInner = 40;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::printf("FAILED: %s\n", what);
  std::exit(1);
}

struct Setting {
  Format format;
  CacheType cache_type = format == Format::f32 ? CacheType::f32 : CacheType::f16;
  int prompt = 58;
  int window = 40;
  int threads = 3;
  bool experts = false;  // with sinks and a partial RoPE, in place of the activations
};

// One layer with every kind of operation.
class Network {
 public:
  Network(const Kernels& kernels, Setting setting, int threads)
      : cache_(std::make_shared<Cache>(1, kKeys / kHeadDim, kHeadDim, setting.window,
                                       setting.cache_type)),
        program_(kernels, std::make_shared<ThreadPool>(threads), {cache_}),
        pages_(divide_up(setting.prompt + kTree, kPageSlots)) {
    std::mt19937 random(1);
    const auto matrix = [&](int outputs, int inputs = kWidth) {
      std::vector<float> values(outputs * inputs);
      for (float& value : values) value = (float(random() % 2001) - 1000) / 4000;
      auto packed = std::make_shared<Matrix>(kernels, setting.format, outputs, inputs);
      expect(packed->fill(0, {values.data(), Format::f32, outputs, inputs, inputs, 1}), "fill");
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
    program_.add("embed", {x, {}, {0}, {}, {table}});
    program_.add("layer_norm", {y, {x}, {1e-5f}, {std::vector<float>(kWidth, 1)}});
    program_.add("linear",
                 {qkv, {y}, {}, {std::vector<float>(qkv.width, 0.1f)}, {matrix(qkv.width)}});
    if (setting.experts) {
      program_.add("rope", {rotated, {rotated}, {1, 2, 0.1f, 20}, {{1, .5f, .2f, .1f, .05f}}});
      program_.add("attend", {y, {query, key, value}, {0, 0, 0.3f}, {{1, -1, 0, 2, 3, -2}}});
      program_.add("add", {x, {x, y}, {1}});
      const View routes = fresh(kExperts);
      const int inner = kExperts * round_up(kInner, kGroup),
                outer = kExperts * round_up(kWidth, kGroup);
      const std::vector<float> bias(kExperts * kInner, 0.2f), last_bias(kExperts * kWidth, 0.1f);
      program_.add("embed", {routes, {}, {0}, {}, {routers(kernels)}});
      program_.add("softmax_route",
                   {routes, {routes}, {2, 1}, {std::vector<float>(routes.width, 1)}});
      program_.add("experts_clamped_swiglu",
                   {y,
                    {x, routes},
                    {1.7f, 1},
                    {bias, bias, last_bias},
                    {matrix(inner), matrix(inner), matrix(outer, kInner)}});
      program_.add("add", {x, {x, y}, {1}});
    } else {
      program_.add("rope", {rotated, {rotated}, {1, 0, 0, 1}, {{1, .5f, .2f, .1f, .05f, .01f}}});
      program_.add("attend", {y, {query, key, value}, {0, 0, 0.3f}});
      program_.add("add", {x, {x, y}, {1}});
      for (const char* activation : {"silu", "gelu", "gelu_tanh"}) {
        program_.add(activation, {y, {x, y}});
        program_.add("add", {x, {x, y}, {1}});
      }
    }
    program_.add("scale", {x, {x}, {0.7f}});
    program_.add("linear", {logits, {x}, {}, {}, {table}});
    program_.add("output", {logits});
    for (int& page : pages_) cache_->fill(page = cache_->allocate(), 0xff);
  }

  std::vector<float> run(int committed, std::vector<int> parents, std::vector<int> tokens) {
    const auto tables =
        program_.run({{{pages_}, committed, parents, tokens, int(tokens.size())}}, {});
    return {tables[0].data.get(), tables[0].data.get() + tokens.size() * kVocabulary};
  }

 private:
  // Each token's logits for the experts, in f32 so that all formats choose the same ones.
  static std::shared_ptr<Matrix> routers(const Kernels& kernels) {
    std::vector<float> logits(kVocabulary * kExperts);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = float(i * i % 11) / 5;
    auto table = std::make_shared<Matrix>(kernels, Format::f32, kVocabulary, kExperts);
    expect(table->fill(0, {logits.data(), Format::f32, kVocabulary, kExperts, kExperts, 1}),
           "fill");
    return table;
  }

  std::shared_ptr<Cache> cache_;
  Program program_;
  std::vector<int> pages_;
};

// Returns the logits of a tree after a prompt, having checked them against plain decoding.
std::vector<float> check_identity(const Kernels& kernels, Setting setting) {
  Network batched(kernels, setting, setting.threads), plain(kernels, setting, 1);
  const int length = setting.prompt;
  std::vector<int> prompt(length), chain(length), tokens(kTree), parents(kTree, -1);
  for (int i = 0; i < length; ++i) prompt[i] = (i + 3) % kVocabulary;
  std::iota(chain.begin(), chain.end(), -1);
  std::iota(tokens.begin(), tokens.end(), 20);
  for (int row = 1; row < kTree; ++row) parents[row] = (row - 1) * 2 / 3;
  const auto same = [](const std::vector<float>& one, const std::vector<float>& all, int row) {
    return std::memcmp(one.data(), &all[row * kVocabulary], kVocabulary * sizeof(float)) == 0;
  };

  const auto prefilled = batched.run(0, chain, prompt);
  for (int i = 0; i < length; ++i)
    expect(same(plain.run(i, {-1}, {prompt[i]}), prefilled, i), "prefill");
  for (int size = 1; size <= kTree; ++size) {
    const auto tree = batched.run(length, {parents.begin(), parents.begin() + size},
                                  {tokens.begin(), tokens.begin() + size});
    std::vector<int> path;
    for (int row = size - 1; row >= 0; row = parents[row]) path.insert(path.begin(), tokens[row]);
    std::vector<float> last;
    for (size_t i = 0; i < path.size(); ++i) last = plain.run(length + int(i), {-1}, {path[i]});
    expect(same(last, tree, size - 1), "tree");
  }
  return batched.run(length, parents, tokens);
}

double relative_error(const std::vector<float>& found, const std::vector<float>& exact) {
  double error = 0, size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(found[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  return std::sqrt(error / size);
}

// A convolution, a scan, and an output layer of which each row computes some clusters.
class Recurrent {
 public:
  static constexpr int kHeads = 4, kKeyDim = 10, kValueDim = 35, kClusters = 5;
  static constexpr int kKeyWidth = 2 * kKeyDim, kValues = kHeads * kValueDim;
  static constexpr int kChannels = 2 * kKeyWidth + kValues + 2 * kHeads;

  Recurrent(const Kernels& kernels, int threads)
      : stores_{
            std::make_shared<PageStore>(4 * (3 * kChannels + kHeads * kKeyDim * 2 * kStateStrip)),
            std::make_shared<PageStore>(4 * (kChannels + kHeads * (kKeyDim + kValueDim + 2)))},
        program_(kernels, std::make_shared<ThreadPool>(threads), {}, stores_),
        state_(stores_.states->allocate()) {
    std::mt19937 random(1);
    const auto values = [&](int count) {
      std::vector<float> own(count);
      for (float& value : own) value = (float(random() % 2001) - 1000) / 2000;
      return own;
    };
    const auto matrix = [&](int outputs, int inputs) {
      auto packed = std::make_shared<Matrix>(kernels, Format::f32, outputs, inputs);
      expect(packed->fill(
                 0, {values(outputs * inputs).data(), Format::f32, outputs, inputs, inputs, 1}),
             "fill");
      return packed;
    };
    const auto fresh = [&](int width) {
      return View{program_.add_register(width, false), 0, width};
    };
    const View x = fresh(kChannels), y = fresh(kChannels), out = fresh(kValues);
    const View chosen = fresh(kClusters), logits = fresh(kVocabulary);
    const View decay{y.reg, kChannels - 2 * kHeads, kHeads},
        strength{y.reg, kChannels - kHeads, kHeads};
    program_.add("embed", {x, {}, {0}, {}, {matrix(kVocabulary, kChannels)}});
    program_.add("convolve", {y, {x}, {}, {values(4 * kChannels)}});
    program_.add("decay", {decay, {decay}, {}, {std::vector(kHeads, -0.1f), values(kHeads)}});
    program_.add("sigmoid", {strength, {strength}});
    program_.add("scan", {out,
                          {{y.reg, 0, kKeyWidth},
                           {y.reg, kKeyWidth, kKeyWidth},
                           {y.reg, 2 * kKeyWidth, kValues},
                           decay,
                           strength},
                          {kKeyDim, 0}});
    program_.add("sigmoid_route",
                 {chosen, {{x.reg, 0, kClusters}}, {2, 1}, {values(kClusters), values(kClusters)}});
    program_.add(
        "clustered_linear",
        {logits, {out, chosen}, {kVocabulary / kClusters}, {}, {matrix(kVocabulary, kValues)}});
    program_.add("soft_cap", {logits, {logits}, {0.5f}});
    program_.add("output", {logits});
  }

  // The first rows go into the state. The next pass replays the others that are `accepted`.
  std::vector<float> run(std::vector<int> parents, std::vector<int> tokens, int absorbed,
                         const std::vector<int>& accepted = {}) {
    StatePages pages{state_, std::exchange(replayed_, {}), absorbed, {}, {}};
    for (size_t i = absorbed; i < tokens.size(); ++i)
      pages.records.push_back(stores_.records->allocate());
    for (int row : accepted) replayed_.push_back(pages.records[row - absorbed]);
    const auto tables = program_.run({{{}, 0, parents, tokens, int(tokens.size()), pages}}, {});
    return {tables[0].data.get(), tables[0].data.get() + tokens.size() * kVocabulary};
  }

 private:
  StateStores stores_;
  Program program_;
  int state_;
  std::vector<int> replayed_;
};

// Returns the logits after a prompt and a path through a tree, having checked them against a chain.
std::vector<float> check_recurrent(const Kernels& kernels) {
  Recurrent tree(kernels, 3), chain(kernels, 1);
  tree.run({-1, 0, 1, 2, 2, 3, 4, 4, 7}, {1, 2, 3, 4, 5, 6, 7, 8, 9}, 2, {2, 4, 7});
  for (int token : {1, 2, 3, 5, 8}) chain.run({-1}, {token}, 1);
  const std::vector<float> logits = tree.run({-1}, {10}, 0);
  expect(logits == chain.run({-1}, {10}, 1), "replay");
  return logits;
}

constexpr int kOutputs = 70, kRows = 40, kStride = 3 * kGroup;

void multiply(const Matrix& matrix, const std::vector<float>& in, int rows, std::vector<float>& out,
              int threads = 1) {
  const Buffer prepared(matrix.prepared_bytes(rows));
  for (int row = 0; row < rows; ++row) {
    matrix.prepare(&in[row * matrix.inputs()], 0, matrix.inputs(), row, rows, prepared.data());
  }
  Partition partition = matrix.partition(rows, threads);
  partition.slabs = threads == 1 ? 1 : 2;
  for (int item = 0; item < partition.items; ++item) {
    matrix.multiply(partition, item, prepared.data(), {out.data(), kStride});
  }
}

// Returns a product, having checked it against doubles, and against fewer rows and more slabs.
std::vector<float> check_product(const Matrix& matrix) {
  const int inputs = matrix.inputs();
  std::mt19937 random(3);
  std::vector<float> in(kRows * inputs), all(kRows * kStride), some(all), exact(all), own(inputs);
  for (float& x : in) x = float(random() % 2001) - 1000;
  for (int output = 0; output < kOutputs; ++output) {
    matrix.read(output, own.data());
    for (int row = 0; row < kRows; ++row) {
      exact[row * kStride + output] =
          float(std::inner_product(own.begin(), own.end(), &in[row * inputs], 0.0));
    }
  }
  multiply(matrix, in, kRows, all);
  expect(relative_error(all, exact) < 0.01, "accuracy of a product");
  for (int rows = 1; rows <= kRows; rows += rows < 18 ? 1 : 7) {
    for (int row = 0; row < rows; ++row) std::fill_n(&some[row * kStride], kOutputs, NAN);
    multiply(matrix, in, rows, some, rows % 3 ? 3 : 1);
    expect(std::memcmp(some.data(), all.data(), rows * kStride * sizeof(float)) == 0, "few rows");
  }
  return all;
}

std::vector<float> check_rounded(const Kernels& kernels, Format format) {
  constexpr int kInputs = 100;
  std::mt19937 random(2);
  std::vector<float> values(kOutputs * kInputs);
  for (float& value : values) value = float(random() % 2001) - 1000.5f;
  Matrix matrix(kernels, format, kOutputs, kInputs);
  expect(matrix.fill(0, {values.data(), Format::f32, kOutputs, kInputs, kInputs, 1}), "fill");
  return check_product(matrix);
}

// The Python tests tie the portable kernels' weights to the gguf package's.
std::vector<float> check_blocks(const Kernels& kernels, int index) {
  constexpr int kInputs = 512;
  const BlockType& type = kBlockTypes[index];
  std::mt19937 random(2);
  std::vector<uint8_t> stored(kOutputs * kInputs / type.length * type.bytes);
  for (uint8_t& byte : stored) byte = uint8_t(random());
  for (size_t at = 0; at < stored.size(); at += type.bytes) {
    if (type.kind == Scale::power_of_two) stored[at] = uint8_t(125 + random() % 4);
    if (type.kind == Scale::f16) stored[at + type.d + 1] = 0x30;
    if (type.m >= 0) stored[at + type.m + 1] = 0xb0;
  }
  const auto format = Format(int(Format::first_block_type) + index);
  Matrix matrix(kernels, format, kOutputs, kInputs);
  Matrix portable(*instruction_sets().back().kernels, format, kOutputs, kInputs);
  for (Matrix* each : {&matrix, &portable}) each->fill_blocks(0, kOutputs, stored);
  for (int output = 0; output < kOutputs; ++output) {
    std::vector<float> found(kInputs), expected(kInputs);
    matrix.read(output, found.data());
    portable.read(output, expected.data());
    expect(found == expected, "dequantised weights");
  }
  return check_product(matrix);
}

// Returns the products of all integer formats.
std::vector<std::vector<float>> check_products(const Kernels& kernels) {
  for (Format format : {Format::f32, Format::f16, Format::bf16}) check_rounded(kernels, format);
  std::vector products{check_rounded(kernels, Format::int8), check_rounded(kernels, Format::int4)};
  for (int index = 0; index < kBlockTypeCount; ++index) {
    products.push_back(check_blocks(kernels, index));
  }
  return products;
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

// Each thread takes one item, and waits in it for all the others to do so.
void check_stealing() {
  constexpr int kThreads = 64;
  ThreadPool pool(kThreads);
  std::atomic<int> arrived = 0;
  pool.run(kThreads, [&](int, int) {
    for (++arrived; arrived < kThreads;) std::this_thread::yield();
  });
  expect(pool.probes() >= kThreads && pool.probes() <= 6 * kThreads, "a few looks for each thread");
}

// All threads but one are so slow that they end their first items last.
void check_unequal_cores(int fast) {
  constexpr int kThreads = 8, kItems = 200;
  ThreadPool pool(kThreads);
  std::atomic<int> started = 0;
  int taken = 0;
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::seconds(30);
  pool.run(kItems, [&](int, int thread) {
    ++started;
    if (thread == fast) return void(++taken);
    while (started < kItems && Clock::now() < deadline) std::this_thread::yield();
  });
  expect(taken > kItems - kThreads, "a fast core takes over the items of slow ones");
}

void check(const Kernels& kernels) {
  // The Python tests tie the portable f32 kernels to transformers.
  const Kernels& portable = *instruction_sets().back().kernels;
  constexpr double kErrors[] = {1e-5, 3e-3, 2e-2, 2e-2, 3e-2, 0.35};
  static const std::vector<float> exacts[] = {
      check_identity(portable, {Format::f32}),
      check_identity(portable, {.format = Format::f32, .experts = true})};
  for (const bool experts : {false, true}) {
    const auto& exact = exacts[experts];
    for (int format = 0; format < int(Format::first_block_type); ++format) {
      const auto logits = check_identity(kernels, {.format = Format(format), .experts = experts});
      expect(relative_error(logits, exact) < kErrors[format], "accuracy");
    }
  }
  static const std::vector<float> recurrent = check_recurrent(portable);
  expect(relative_error(check_recurrent(kernels), recurrent) < 1e-5, "accuracy of a scan");
  check_sampling(kernels);
}

// The tree crosses into a third span, and threads share the spans.
void check_spans(const Kernels& kernels) {
  Setting setting{Format::f32, CacheType::f32, 2 * kSpan - 3, kSpan + 100, 9};
  static const auto exact = check_identity(*instruction_sets().back().kernels, setting);
  expect(relative_error(check_identity(kernels, setting), exact) < 1e-5, "accuracy over spans");
  setting.cache_type = CacheType::int8;
  expect(relative_error(check_identity(kernels, setting), exact) < 3e-2,
         "accuracy of an int8 cache");
}

}  // namespace

int main() {
  check_pool();
  check_stealing();
  for (int fast : {0, 5}) check_unequal_cores(fast);
  for (const InstructionSet& set : instruction_sets()) {
    check(kernels_named(set.name));
    check_spans(*set.kernels);
    const auto products = check_products(*set.kernels);
#ifdef FORERUN_AMX_MODEL
    if (set.name == "avx512_vnni") {
      const Kernels model = kernels_amx_model();
      check(model);
      expect(check_products(model) == products, "the integer formats keep VNNI's bits");
      std::printf("amx_model\n");
    }
#endif
    std::printf("%s\n", std::string(set.name).c_str());
  }
}
