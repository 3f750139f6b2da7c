// The operation of a mixture of experts. Rows are grouped by expert, so that a pass reads each
// expert once. A matmul gives a row the same bits in any company, and a row adds its experts up in
// the order of their indices, so the grouping changes no result.
#include <algorithm>

#include "program.h"

namespace forerun {
namespace {

constexpr int kMaxExperts = 1 << 12;

// One projection of all experts. Each has whole groups of the matrix's outputs.
struct Stack {
  std::shared_ptr<Matrix> matrix;
  int width;                // one expert's outputs
  std::vector<float> bias;  // [expert][output], or none

  int groups() const { return divide_up(width, kGroup); }
  const uint8_t* weights(int expert, int group) const {
    return matrix->group(expert * groups() + group);
  }
  // Where the prepared rows start, for an expert with this first place.
  size_t offset(int place) const {
    return matrix->prepared_bytes(place) - matrix->prepared_bytes(0);
  }
};

// Some groups of one expert's outputs, and the start of the item that follows.
struct Item {
  Routing::Expert expert;
  int first_group, end_group;
  int next_expert, next_group;

  int first() const { return first_group * kGroup; }
  int end(const Stack& stack) const { return std::min(end_group * kGroup, stack.width); }
};

}  // namespace

struct Program::Experts {
  Program& program;
  View x, weights;
  Stack gate, up, down;
  void (*activate)(const Row&);
  std::vector<float> numbers;  // the activation's
  void (*add)(const Row&);

  size_t result_stride() const { return down.groups() * kGroup + kPanel; }

  // Calls body(item, thread) in one region, over all chosen experts and their groups of outputs.
  template <class Body>
  void for_each_item(const Stack& stack, bool many_rows, const Body& body) const {
    const std::vector<Routing::Expert>& chosen = program.routing_.experts;
    const int count = int(chosen.size()), groups = stack.groups();
    const int length = stack.matrix->item_groups(count * groups, program.pool_->size(), many_rows);
    const int across = divide_up(groups, length);
    program.parallel(Work::matmul, count * across, [&](int item, int thread) {
      const int first = item % across * length, next = (item + 1) % (count * across);
      body(Item{chosen[item / across], first, std::min(first + length, groups),
                chosen[next / across].index, next % across * length},
           thread);
    });
  }

  void project(const Stack& stack, const Item& item, const uint8_t* prepared, const uint8_t* next,
               Rows out) const {
    const int rows = item.expert.rows, base = item.expert.index * stack.groups();
    stack.matrix->multiply(
        {0, rows, base + item.first_group, base + item.end_group, stack.matrix->slabs(rows), next},
        prepared, rows, out);
    const float one = 1;
    for (int row = 0; row < rows && !stack.bias.empty(); ++row) {
      const float* bias = &stack.bias[size_t(item.expert.index) * stack.width + item.first()];
      add({out[row], item.end(stack) - item.first(), {out[row], bias}, {}, &one});
    }
  }

  // A lone row is prepared once, for all its experts.
  void prepare(const Stack& stack, Buffer& prepared, bool lone) const {
    const Routing& routing = program.routing_;
    prepared.reserve(stack.matrix->prepared_bytes(int(routing.row_at.size())));
    program.parallel(Work::rows, lone ? 1 : int(routing.experts.size()), [&](int item, int) {
      const Routing::Expert& expert = routing.experts[item];
      for (int row = 0; row < expert.rows; ++row) {
        stack.matrix->prepare(program.rows(x)[routing.row_at[expert.first_place + row]], 0, x.width,
                              row, expert.rows, prepared.data() + stack.offset(expert.first_place));
      }
    });
  }

  void operator()(Run& run) const {
    Routing& routing = program.routing_;
    const int rows = program.count(x, run.pass);
    routing.group(program.rows(weights), rows, weights.width);
    if (routing.experts.empty()) return;
    program.experts_read_ += int(routing.experts.size());
    const int places = int(routing.row_at.size());
    const int most_rows = std::ranges::max(routing.experts, {}, &Routing::Expert::rows).rows;

    const bool alike = gate.matrix->format() == up.matrix->format();
    Buffer &gate_in = program.prepared_[0], &up_in = program.prepared_[alike ? 0 : 1];
    Buffer& down_in = program.prepared_[2];
    prepare(gate, gate_in, rows == 1);
    if (!alike) prepare(up, up_in, rows == 1);
    down_in.reserve(down.matrix->prepared_bytes(places));

    // An item gates its own outputs and prepares them for `down`, while they are in the cache.
    constexpr size_t kHalf = kMostItemGroups * kGroup, kStride = 2 * kHalf + kPanel;
    program.expert_scratch_.reserve(program.pool_->size() * kStride * most_rows * sizeof(float));
    for_each_item(gate, most_rows >= kManyRows, [&](const Item& item, int thread) {
      const Routing::Expert& expert = item.expert;
      const Rows gates{program.expert_scratch_.floats() + thread * kStride * most_rows, kStride};
      const Rows ups{gates.data + kHalf, kStride};
      const int place = rows == 1 ? 0 : expert.first_place;
      project(gate, item, gate_in.data() + gate.offset(place),
              up.weights(expert.index, item.first_group), gates);
      project(up, item, up_in.data() + up.offset(place),
              gate.weights(item.next_expert, item.next_group), ups);
      for (int row = 0; row < expert.rows; ++row) {
        const int first = item.first(), end = item.end(gate);
        activate({gates[row], end - first, {gates[row], ups[row]}, {}, numbers.data()});
        down.matrix->prepare(gates[row], first, end, row, expert.rows,
                             down_in.data() + down.offset(expert.first_place));
      }
    });

    program.expert_results_.reserve(places * result_stride() * sizeof(float));
    const Rows results{program.expert_results_.floats(), result_stride()};
    for_each_item(down, most_rows >= kManyRows, [&](const Item& item, int) {
      const int place = item.expert.first_place;
      project(down, item, down_in.data() + down.offset(place),
              down.weights(item.next_expert, item.next_group),
              {results[place] + item.first(), results.stride});
    });
  }
};

// Adds up each row's experts, which are gated MLPs. The operands are the input and the result of
// a router. The matrices are the stacked gates, ups and downs, and any vectors are their biases.
// The numbers are the activation's.
void Program::experts(const RowKernel& activation, const Arguments& a) {
  require_counts(a, 2, activation.numbers);
  const View out = a.out, x = a.operands[0], weights = a.operands[1];
  require(activation.operands <= 2 && !activation.vectors, "that is no activation");
  require(alike(out, x) && logit_rows_only(weights) == logit_rows_only(x) &&
              weights.width <= kMaxExperts && a.matrices.size() == 3 &&
              (a.vectors.empty() || a.vectors.size() == 3),
          "the experts' operands do not fit");
  const int inner = a.matrices[2]->inputs();
  const auto stack = [&](int i, int inputs, int width) {
    Stack own{a.matrices[i], width, a.vectors.empty() ? std::vector<float>() : a.vectors[i]};
    require(own.matrix->inputs() == inputs &&
                own.matrix->outputs() == int64_t{weights.width} * own.groups() * kGroup &&
                (a.vectors.empty() || own.bias.size() == size_t(weights.width) * width),
            "the experts' matrices do not fit");
    return own;
  };
  Experts all{*this,
              x,
              weights,
              stack(0, x.width, inner),
              stack(1, x.width, inner),
              stack(2, inner, x.width),
              activation.run,
              a.numbers,
              row_kernel("add").run};
  const size_t stride = all.result_stride();
  const auto add = all.add;
  prepared_.resize(std::max<size_t>(prepared_.size(), 3));
  open_stage().for_all_rows = std::move(all);
  for_each_row(out, [=, this](Run&, int row) {
    float* sum = rows(out)[row];
    std::fill_n(sum, out.width, 0.0f);
    for (int i = routing_.first_choice[row]; i < routing_.first_choice[row + 1]; ++i) {
      const auto [place, weight] = routing_.choices[i];
      add({sum, out.width, {sum, expert_results_.floats() + place * stride}, {}, &weight});
    }
  });
}

}  // namespace forerun
