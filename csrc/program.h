// A model as a list of operations on registers, described once from Python and run for each pass.
// Each operation is checked when it is added and each pass before it starts, so no argument can
// make a kernel leave its memory.
//
// Operations that need only their own row are fused: one thread takes a row through all that lie
// between two matmuls, while the row is in its cache. That also saves parallel regions.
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
#include "routing.h"
#include "support.h"
#include "thread_pool.h"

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
  std::vector<std::shared_ptr<Matrix>> matrices = {};
};

enum class Work { rows, matmul, attention };  // which includes recurrent layers

// One call to the thread pool. With a single item, the caller does it alone.
struct Region {
  Work work;
  int items;
};

class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, Caches caches,
          StateStores stores = {});

  // A register has a row for every row of the pass, or only for those that need logits.
  int add_register(int width, bool logit_rows_only);
  // Appends the operation of this name: one of those below, or a row kernel. That of experts is
  // "experts_" and the name of their activation.
  void add(std::string_view name, const Arguments& arguments);

  // `clamped` gets the rows whose keys or values were too large for the cache.
  std::vector<Table> run(const std::vector<Segment>& segments,
                         const std::vector<InputTable>& inputs, std::set<int>* clamped = nullptr);

  double seconds(Work work);      // over all runs
  std::vector<Region> regions();  // of the last run
  int experts_read();             // in the last run, by all layers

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
    float growth, period;  // the scale grows by the share growth * ln(1 + floor(position / period))
    std::vector<float> table;  // for the current pass: [row][cosines, sines]

    bool operator==(const Rope&) const = default;
    void fill(const Pass&);
  };

  struct Run {
    const Pass& pass;
    const std::vector<InputTable>& inputs;
    std::vector<Table> outputs;
    std::set<int>* clamped;
    std::mutex clamping;
  };

  struct RowOperation {
    bool logit_rows_only;
    int width;  // the values that it works through in a row
    std::function<void(Run&, int index)> run;
    std::function<void(Run&)> begin = {};  // comes before all rows, and may throw
  };

  // Fused row operations, and then perhaps one that needs all rows.
  struct Stage {
    std::vector<RowOperation> for_each_row;
    std::function<void(Run&)> for_all_rows;
  };

  // Where a recurrent layer's part of a state and of a record starts, in floats.
  struct StateOffsets {
    size_t state, record;
  };

  struct Attention;
  struct Convolution;
  struct Experts;
  struct Scan;

  void input(const Arguments&);
  void output(const Arguments&);
  void embed(const Arguments&);
  void linear(const Arguments&);
  void clustered_linear(const Arguments&);
  void rope(const Arguments&);
  void attend(const Arguments&);
  void convolve(const Arguments&);
  void scan(const Arguments&);
  void experts(const RowKernel& activation, const Arguments&);
  void copy(const Arguments&);
  void repeat(const Arguments&);
  void row_wise(const RowKernel&, const Arguments&);

  Stage& open_stage();
  void for_each_row(View like, std::function<void(Run&, int)> run,
                    std::function<void(Run&)> begin = {});
  void run_rows(const std::vector<RowOperation>&, Run&);
  void prepare_inputs(View x, const std::vector<std::shared_ptr<Matrix>>&);
  StateOffsets claim_state(double state_floats, double record_floats);
  void multiply(const std::vector<std::shared_ptr<Matrix>>&, Rows out, int rows);

  const RowKernel& row_kernel(std::string_view name) const;
  bool alike(View a, View b) const;
  bool logit_rows_only(View view) const { return registers_[view.reg].logit_rows_only; }
  Rows rows(View view) const;
  int count(View view, const Pass& pass) const;
  int pass_row(View view, const Pass& pass, int index) const;

  static void require_counts(const Arguments&, size_t operands, size_t numbers, size_t vectors = 0);

  template <class Body>
  void parallel(Work work, int items, const Body& body) {
    const auto started = std::chrono::steady_clock::now();
    pool_->run(items, body);
    time_[int(work)] += std::chrono::steady_clock::now() - started;
    regions_.push_back({work, items});
  }

  const Kernels& kernels_;
  std::shared_ptr<ThreadPool> pool_;
  Caches caches_;
  StateStores stores_;
  StateOffsets claimed_ = {};
  std::vector<PageStore*> lock_order_;  // by address, since programs share caches
  std::mutex mutex_;
  std::vector<Register> registers_;
  std::vector<Rope> ropes_;
  std::vector<Stage> stages_;
  size_t input_count_ = 0, output_count_ = 0;
  std::vector<Buffer> prepared_;  // a matmul's inputs, for each of its matrices
  Buffer attention_scratch_, attention_parts_;
  Routing routing_;  // of the last layer that ran
  Buffer expert_scratch_, expert_results_;
  int experts_read_ = 0;
  std::chrono::duration<double> time_[3] = {};
  std::vector<Region> regions_;
};

}  // namespace forerun
