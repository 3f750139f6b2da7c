// The operations of recurrent layers. Each has a part of every state and of every record, in the
// order in which they were added. lineage.h says how they go through a tree.
#include <algorithm>

#include "program.h"

namespace forerun {
namespace {

constexpr int kItemChannels = 512;

}  // namespace

Program::StateOffsets Program::claim_state(double state_floats, double record_floats) {
  const StateOffsets first = claimed_;
  require(
      stores_.states &&
          (first.state + state_floats) * sizeof(float) <= double(stores_.states->page_bytes()) &&
          (first.record + record_floats) * sizeof(float) <= double(stores_.records->page_bytes()),
      "a recurrent layer does not fit the state");
  claimed_ = {first.state + size_t(state_floats), first.record + size_t(record_floats)};
  return first;
}

// Its state is the last taps - 1 inputs, the oldest first, and a row's record is its input.
struct Program::Convolution {
  Program& program;
  View out, x;
  std::vector<float> weights;  // [tap][channel]
  int taps;
  StateOffsets at;

  // Lists the inputs that end with a node's own, from this channel on. Node -1 is the state's last.
  void gather(const Lineage& own, int node, int channel, int count, const float** inputs) const {
    for (int i = count - 1; i >= 0; --i, node = node < 0 ? node - 1 : own.nodes[node].parent) {
      if (node < 0) {
        inputs[i] = own.state + at.state + size_t(taps - 1 + node) * x.width + channel;
      } else if (const int row = own.nodes[node].row; row >= 0) {
        inputs[i] = program.rows(x)[row] + channel;
      } else {
        inputs[i] = own.nodes[node].record + at.record + channel;
      }
    }
  }

  void run_channels(const Lineage& own, int first, int width) const {
    const float* inputs[kMaxTaps];
    for (int i = 0; i < int(own.nodes.size()); ++i) {
      const Lineage::Node& node = own.nodes[i];
      if (node.row < 0) continue;
      gather(own, i, first, taps, inputs);
      program.kernels_.convolve(inputs, taps, weights.data() + first, x.width, width,
                                program.rows(out)[node.row] + first);
      if (node.record) std::copy_n(inputs[taps - 1], width, node.record + at.record + first);
    }
    const auto save = [&](int nodes, float* state) {
      gather(own, nodes - 1, first, taps - 1, inputs);
      for (int i = 0; i < taps - 1; ++i) {
        std::copy_n(inputs[i], width, state + at.state + size_t(i) * x.width + first);
      }
    };
    for (const Lineage::Snapshot& snapshot : own.snapshots) save(snapshot.nodes, snapshot.state);
    if (own.absorbed) save(own.absorbed, own.state);
  }

  void operator()(Run& run) const {
    const int across = divide_up(x.width, kItemChannels);
    program.parallel(Work::attention, across * int(run.pass.lineages.size()), [&](int item, int) {
      const int first = item % across * kItemChannels;
      run_channels(run.pass.lineages[item / across], first,
                   std::min(kItemChannels, x.width - first));
    });
  }
};

// A causal convolution of each channel by itself. The vector has the weights as [tap][channel],
// and the last tap is the row's own.
void Program::convolve(const Arguments& a) {
  require_counts(a, 1, 0, 1);
  const View out = a.out, x = a.operands[0];
  const size_t taps = a.vectors[0].size() / x.width;
  require(alike(out, x) && !logit_rows_only(x) && taps >= 2 && taps <= kMaxTaps &&
              taps * x.width == a.vectors[0].size(),
          "a convolution does not fit its operand");
  const StateOffsets at = claim_state(double(taps - 1) * x.width, x.width);
  open_stage().for_all_rows = Convolution{*this, out, x, a.vectors[0], int(taps), at};
}

// A head's state is [strip][key][kStateStrip values], and its record is the key, the value, the
// decay and the strength.
struct Program::Scan {
  Program& program;
  View out, query, key, value, decay, strength;
  int key_dim, value_dim, heads, key_heads;
  bool tiled;
  StateOffsets at = {};

  size_t strip_floats() const { return size_t(key_dim) * kStateStrip; }
  size_t head_floats() const { return divide_up(value_dim, kStateStrip) * strip_floats(); }
  size_t record_floats() const { return size_t(key_dim) + value_dim + 2; }
  float* record_of(const Lineage::Node& node, int head) const {
    return node.record + at.record + head * record_floats();
  }

  // Returns the step of a node for a head's values from this column on, without its states.
  DeltaStep step_of(const Lineage::Node& node, int head, int column) const {
    const int columns = std::min(kStateStrip, value_dim - column), row = node.row;
    if (row < 0) {
      const float *own = record_of(node, head), *gates = own + key_dim + value_dim;
      return {key_dim, columns, own, own + key_dim + column, gates[0], gates[1]};
    }
    const int key_at = (tiled ? head % key_heads : head / (heads / key_heads)) * key_dim;
    const int value_at = head * value_dim + column;
    return {key_dim,
            columns,
            program.rows(key)[row] + key_at,
            program.rows(value)[row] + value_at,
            program.rows(decay)[row][head],
            program.rows(strength)[row][head],
            program.rows(query)[row] + key_at,
            program.rows(out)[row] + value_at};
  }

  // A strip goes through all nodes while it is in the first-level cache.
  void run_strip(const Lineage& own, int head, int column, float* scratch) const {
    const size_t offset = at.state + head * head_floats() + column / kStateStrip * strip_floats();
    float* state = own.state + offset;
    const auto buffer = [&](int index) {
      return index > 0 ? scratch + (index - 1) * strip_floats() : index == 0 ? state : nullptr;
    };
    for (int i = 0;; ++i) {
      for (const Lineage::Snapshot& snapshot : own.snapshots) {
        if (snapshot.nodes == i) std::copy_n(state, strip_floats(), snapshot.state + offset);
      }
      if (i == int(own.nodes.size())) return;
      const Lineage::Node& node = own.nodes[i];
      if (node.from == Lineage::kNoBuffer) continue;
      DeltaStep step = step_of(node, head, column);
      step.from = buffer(node.from);
      step.to = buffer(node.to);
      step.ahead = i == 0 ? state + strip_floats() : nullptr;
      program.kernels_.delta_step(step);
    }
  }

  void run_head(const Lineage& own, int head, float* scratch) const {
    for (int column = 0; column < value_dim; column += kStateStrip)
      run_strip(own, head, column, scratch);
    for (const Lineage::Node& node : own.nodes) {
      if (node.row < 0 || !node.record) continue;
      const DeltaStep step = step_of(node, head, 0);
      float* next = std::copy_n(step.key, key_dim, record_of(node, head));
      next = std::copy_n(step.value, value_dim, next);
      next[0] = step.decay;
      next[1] = step.strength;
    }
  }

  void operator()(Run& run) const {
    const std::vector<Lineage>& all = run.pass.lineages;
    if (all.empty()) return;
    const size_t scratch =
        std::ranges::max_element(all, {}, &Lineage::buffers)->buffers * strip_floats();
    program.attention_scratch_.reserve(scratch * program.pool_->size() * sizeof(float));
    program.parallel(Work::attention, heads * int(all.size()), [&](int item, int thread) {
      run_head(all[item / heads], item % heads,
               program.attention_scratch_.floats() + thread * scratch);
    });
  }
};

// The gated delta rule. The operands are the queries, keys and values, and each value head's decay
// and strength. The numbers are the width of a key, and whether value head h has key head h modulo
// their number. If not, neighbouring value heads share a key head.
void Program::scan(const Arguments& a) {
  require_counts(a, 5, 2);
  const View out = a.out, query = a.operands[0], key = a.operands[1], value = a.operands[2];
  const View decay = a.operands[3], strength = a.operands[4];
  const int key_dim = index_below(a.numbers[0], key.width + 1), heads = decay.width;
  require(std::ranges::none_of(a.operands, [&](View x) { return logit_rows_only(x); }) &&
              alike(out, value) && alike(query, key) && alike(decay, strength) && key_dim > 0 &&
              key.width % key_dim == 0 && value.width % heads == 0 && heads <= kMaxRows &&
              heads % (key.width / key_dim) == 0,
          "a scan's operands do not fit");
  Scan own{*this,
           out,
           query,
           key,
           value,
           decay,
           strength,
           key_dim,
           value.width / heads,
           heads,
           key.width / key_dim,
           a.numbers[1] != 0};
  own.at = claim_state(double(heads) * own.head_floats(), double(heads) * own.record_floats());
  open_stage().for_all_rows = own;
}

}  // namespace forerun
