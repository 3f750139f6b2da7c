#include "program.h"

#include <algorithm>
#include <cmath>

namespace forerun {

// With fewer values than this to work through, an item is not worth handing to another thread.
constexpr int64_t kItemValues = 4096;

Program::Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, Caches caches,
                 StateStores stores)
    : kernels_(kernels),
      pool_(std::move(pool)),
      caches_(std::move(caches)),
      stores_(std::move(stores)) {
  std::set<PageStore*> distinct;
  for (const auto& cache : caches_) {
    require(cache && distinct.insert(cache.get()).second, "a cache is missing or given twice");
  }
  for (PageStore* store : {stores_.states.get(), stores_.records.get()}) {
    require(stores_.states ? store && distinct.insert(store).second : !store,
            "states and records each need a store of their own");
  }
  lock_order_.assign(distinct.begin(), distinct.end());
}

int Program::add_register(int width, bool logit_rows_only) {
  const std::lock_guard guard(mutex_);
  // A matmul writes whole groups from any column. The odd cache line keeps the rows of a tile out
  // of each other's cache sets.
  const size_t stride = round_up(checked_dimension(width), kGroup) + kGroup + kPanel;
  registers_.push_back({width, logit_rows_only, stride, Buffer()});
  return int(registers_.size()) - 1;
}

bool Program::alike(View a, View b) const {
  return a.width == b.width && logit_rows_only(a) == logit_rows_only(b);
}

Rows Program::rows(View view) const {
  const Register& reg = registers_[view.reg];
  return {reg.memory.floats() + view.offset, reg.stride};
}

int Program::count(View view, const Pass& pass) const {
  return int(logit_rows_only(view) ? pass.logit_rows.size() : pass.rows.size());
}

int Program::pass_row(View view, const Pass& pass, int index) const {
  return logit_rows_only(view) ? pass.logit_rows[index] : index;
}

double Program::seconds(Work work) {
  const std::lock_guard guard(mutex_);
  return time_[int(work)].count();
}

std::vector<Region> Program::regions() {
  const std::lock_guard guard(mutex_);
  return regions_;
}

int Program::experts_read() {
  const std::lock_guard guard(mutex_);
  return experts_read_;
}

void Program::Rope::fill(const Pass& pass) {
  const size_t half = frequencies.size();
  table.resize(pass.rows.size() * 2 * half);
  for (size_t row = 0; row < pass.rows.size(); ++row) {
    const float position = float(pass.rows[row].position);
    const float grown = growth ? growth * std::log1p(std::floor(position / period)) : 0;
    for (size_t i = 0; i < half; ++i) {
      const float angle = position * frequencies[i];
      table[row * 2 * half + i] = std::cos(angle) * (scale * (1 + grown));
      table[row * 2 * half + half + i] = std::sin(angle) * (scale * (1 + grown));
    }
  }
}

Program::Stage& Program::open_stage() {
  if (stages_.empty() || stages_.back().for_all_rows) stages_.emplace_back();
  return stages_.back();
}

void Program::for_each_row(View like, std::function<void(Run&, int)> run,
                           std::function<void(Run&)> begin) {
  open_stage().for_each_row.push_back(
      {logit_rows_only(like), like.width, std::move(run), std::move(begin)});
}

void Program::run_rows(const std::vector<RowOperation>& operations, Run& run) {
  const Pass& pass = run.pass;
  int64_t values = 0;
  bool all_rows = false;
  for (const RowOperation& operation : operations) {
    if (operation.begin) operation.begin(run);
    all_rows |= !operation.logit_rows_only;
    values +=
        operation.width * (operation.logit_rows_only ? pass.logit_rows.size() : pass.rows.size());
  }
  if (values == 0) return;
  const int n = int(all_rows ? pass.rows.size() : pass.logit_rows.size());
  const int items = int(std::clamp<int64_t>(values / kItemValues, 1, n));
  parallel(Work::rows, items, [&](int item, int) {
    for (int i = n * item / items; i < n * (item + 1) / items; ++i) {
      const int row = all_rows ? i : pass.logit_rows[i];
      for (const RowOperation& operation : operations) {
        const int index = operation.logit_rows_only ? pass.rows[row].logit_row : row;
        if (index >= 0) operation.run(run, index);
      }
    }
  });
}

std::vector<Table> Program::run(const std::vector<Segment>& segments,
                                const std::vector<InputTable>& inputs, std::set<int>* clamped) {
  const std::lock_guard guard(mutex_);
  std::vector<std::unique_lock<std::mutex>> locks;
  for (PageStore* store : lock_order_) locks.push_back(store->lock());
  require(inputs.size() == input_count_, "the number of inputs is wrong");
  const FloatMode mode;
  const Pass pass(segments, caches_, stores_);
  for (Register& reg : registers_) {
    const size_t n = reg.logit_rows_only ? pass.logit_rows.size() : pass.rows.size();
    reg.memory.reserve(std::max<size_t>(n, 1) * reg.stride * sizeof(float));
  }
  for (Rope& rope : ropes_) rope.fill(pass);
  Run run{pass, inputs, {}, clamped, {}};
  regions_.clear();
  experts_read_ = 0;
  for (const Stage& stage : stages_) {
    run_rows(stage.for_each_row, run);
    if (stage.for_all_rows) stage.for_all_rows(run);
  }
  return std::move(run.outputs);
}

}  // namespace forerun
