// A model as a list of operations on registers, described once from Python and run for each pass.
// Each operation is checked when it is added and each pass before it starts, so no argument can
// make a kernel leave its memory.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "cache.h"
#include "matrix.h"
#include "pass.h"
#include "support.h"

namespace forerun {

// Some columns of a register.
struct View {
  int reg;
  int offset;
  int width;
};

// A dense block of rows that enters or leaves a pass.
struct Table {
  std::unique_ptr<float[]> data;
  int rows;
  int width;
};

struct InputTable {
  const float* data;
  size_t rows;
  size_t width;
};

// What an operation is given. operations.cpp says which arguments each one takes.
struct Arguments {
  View out;
  std::vector<View> operands = {};
  std::vector<float> numbers = {};
  std::vector<std::vector<float>> vectors = {};
  std::shared_ptr<Matrix> matrix = {};
};

class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, Caches caches);

  // A register has a row for every row of the pass, or only for those that need logits.
  int add_register(int width, bool logit_rows_only);
  // Appends the operation of this name: one of those in operations.cpp, or a row kernel.
  void add(std::string_view name, const Arguments& arguments);

  // `clamped` gets the rows whose keys or values were too large for the cache.
  std::vector<Table> run(const std::vector<Segment>& segments,
                         const std::vector<InputTable>& inputs, std::set<int>* clamped = nullptr);

  double attention_seconds() const { return attention_time_.count(); }  // over all runs

 private:
  struct Register {
    int width;
    bool logit_rows_only;
    size_t stride;
    Buffer memory;
  };

  struct Rope {
    std::vector<float> frequencies;
    float scale;
    std::vector<float> table;  // for the current pass: [row][cosines, sines]
  };

  struct Run {
    const Pass& pass;
    const std::vector<InputTable>& inputs;
    std::vector<Table> outputs;
    std::set<int>* clamped;
    std::mutex clamping;
  };

  using Operation = std::function<void(Run&)>;

  Operation input(const Arguments&);
  Operation output(const Arguments&);
  Operation embed(const Arguments&);
  Operation linear(const Arguments&);
  Operation rope(const Arguments&);
  Operation attend(const Arguments&);
  Operation copy(const Arguments&);
  Operation row_wise(const RowKernel&, const Arguments&);
  void run_attention(const Pass& pass, View out, View query, int group, int layer, float scale);

  const RowKernel& row_kernel(std::string_view name) const;
  bool alike(View a, View b) const;
  bool logit_rows_only(View view) const { return registers_[view.reg].logit_rows_only; }
  Rows rows(View view) const;
  int count(View view, const Pass& pass) const;
  const Pass::Row& row_of(View view, const Pass& pass, int index) const;

  template <class Body>
  void for_each_row(View view, const Pass& pass, const Body& body) {
    const int n = count(view, pass);
    if (int64_t{n} * view.width >= kParallelValues) {
      pool_->run(n, [&](int row, int) { body(row); });
    } else {
      for (int row = 0; row < n; ++row) body(row);
    }
  }

  const Kernels& kernels_;
  std::shared_ptr<ThreadPool> pool_;
  Caches caches_;
  std::vector<Cache*> lock_order_;  // by address, since programs share caches
  std::mutex mutex_;
  std::vector<Register> registers_;
  std::vector<Rope> ropes_;
  std::vector<Operation> operations_;
  size_t input_count_ = 0;
  Buffer prepared_, attention_scratch_;
  std::chrono::duration<double> attention_time_{};
};

}  // namespace forerun
