// A network as a list of operations on registers: described once from Python, replayed per pass.
// Each operation is checked when it is added and each pass before it starts, so no argument can
// make a kernel leave its memory.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cache.h"
#include "matrix.h"
#include "pass.h"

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

class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, std::shared_ptr<Cache> cache);

  // A register has a row for every row of the pass, or only for the wanted ones.
  int add_register(int width, bool logit_rows_only);
  // The angle of pair i is position * frequencies[i]; sines and cosines are scaled.
  int add_rope(std::vector<float> frequencies, float scale);

  void input(View out);
  void embed(View out, std::shared_ptr<Matrix> table, bool by_position);
  void linear(View out, View x, std::shared_ptr<Matrix> matrix, std::vector<float> bias);
  // Normalises each run of `group` columns by itself. Weight and bias may be empty.
  void norm(View out, View x, int group, std::vector<float> weight, std::vector<float> bias,
            float epsilon, bool center);
  void rotate(View out, View x, int rotation);
  // Stores every row's key and value. A window of 0 is no window. If `out` has a further column
  // per head, that gets the entropy of the head's attention.
  void attend(View out, View query, View key, View value, int layer, int window, float scale);
  void activate(View out, View x, Activation kind, const View* gate);
  void add(View out, View x, View y, float scale);
  // From all rows to the wanted ones, if the registers differ in that.
  void copy(View out, View x);
  void output(View x);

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

  void check(View view) const;
  void check_alike(View a, View b) const;
  bool logit_rows_only(View view) const { return registers_[view.reg].logit_rows_only; }
  Rows rows(View view) const;
  int count(View view, const Pass& pass) const;
  const Pass::Row& row_of(View view, const Pass& pass, int index) const;
  template <class Body>
  void for_each_row(View view, const Pass& pass, const Body& body);
  void run_attention(const Pass& pass, View out, View query, int layer, int window, float scale);

  const Kernels& kernels_;
  std::shared_ptr<ThreadPool> pool_;
  std::shared_ptr<Cache> cache_;  // its lock guards the program too
  std::vector<Register> registers_;
  std::vector<Rope> ropes_;
  std::vector<Operation> operations_;
  size_t input_count_ = 0;
  Buffer prepared_, attention_scratch_;
  std::chrono::duration<double> attention_time_{};
};

}  // namespace forerun
