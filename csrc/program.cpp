#include "program.h"

#include <algorithm>
#include <cmath>

namespace forerun {

Program::Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool, Caches caches)
    : kernels_(kernels), pool_(std::move(pool)), caches_(std::move(caches)) {
  std::set<Cache*> distinct;
  for (const auto& cache : caches_) {
    require(cache && distinct.insert(cache.get()).second, "a cache is missing or given twice");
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

const Pass::Row& Program::row_of(View view, const Pass& pass, int index) const {
  return pass.rows[logit_rows_only(view) ? pass.logit_rows[index] : index];
}

std::vector<Table> Program::run(const std::vector<Segment>& segments,
                                const std::vector<InputTable>& inputs, std::set<int>* clamped) {
  const std::lock_guard guard(mutex_);
  std::vector<std::unique_lock<std::mutex>> locks;
  for (Cache* cache : lock_order_) locks.push_back(cache->lock());
  require(inputs.size() == input_count_, "the number of inputs is wrong");
  const FloatMode mode;
  const Pass pass(segments, caches_);
  for (Register& reg : registers_) {
    const size_t n = reg.logit_rows_only ? pass.logit_rows.size() : pass.rows.size();
    reg.memory.reserve(std::max<size_t>(n, 1) * reg.stride * sizeof(float));
  }
  for (Rope& rope : ropes_) {
    const size_t half = rope.frequencies.size();
    rope.table.resize(pass.rows.size() * 2 * half);
    for (size_t row = 0; row < pass.rows.size(); ++row) {
      for (size_t i = 0; i < half; ++i) {
        const float angle = float(pass.rows[row].position) * rope.frequencies[i];
        rope.table[row * 2 * half + i] = std::cos(angle) * rope.scale;
        rope.table[row * 2 * half + half + i] = std::sin(angle) * rope.scale;
      }
    }
  }
  Run run{pass, inputs, {}, clamped, {}};
  for (const Operation& operation : operations_) operation(run);
  return std::move(run.outputs);
}

}  // namespace forerun
