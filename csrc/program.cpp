#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support.h"

namespace forerun {
namespace {

const float* or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace

Program::Program(const Kernels& kernels, std::shared_ptr<ThreadPool> pool,
                 std::shared_ptr<Cache> cache)
    : kernels_(kernels), pool_(std::move(pool)), cache_(std::move(cache)) {}

int Program::add_register(int width, bool logit_rows_only) {
  const auto guard = cache_->lock();
  // The extra cache line keeps the rows of a tile out of each other's cache sets.
  const size_t stride = round_up(checked_dimension(width), kGroup) + kPanel;
  registers_.push_back({width, logit_rows_only, stride, Buffer()});
  return int(registers_.size()) - 1;
}

int Program::add_rope(std::vector<float> frequencies, float scale) {
  const auto guard = cache_->lock();
  require(!frequencies.empty() && frequencies.size() <= 4096, "a rotation's size is out of range");
  ropes_.push_back({std::move(frequencies), scale, {}});
  return int(ropes_.size()) - 1;
}

void Program::check(View view) const {
  require(view.reg >= 0 && size_t(view.reg) < registers_.size() && view.offset >= 0 &&
              view.width > 0 && view.width <= registers_[view.reg].width - view.offset,
          "a view lies outside its register");
}

void Program::check_alike(View a, View b) const {
  check(a);
  check(b);
  require(a.width == b.width && logit_rows_only(a) == logit_rows_only(b),
          "the operands differ in shape");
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

template <class Body>
void Program::for_each_row(View view, const Pass& pass, const Body& body) {
  const int n = count(view, pass);
  if (int64_t{n} * view.width >= kParallelValues) {
    pool_->run(n, [&](int row, int) { body(row); });
  } else {
    for (int row = 0; row < n; ++row) body(row);
  }
}

void Program::input(View out) {
  const auto guard = cache_->lock();
  check(out);
  operations_.push_back([=, this, index = input_count_++](Run& run) {
    const InputTable& table = run.inputs[index];
    require(table.rows == size_t(count(out, run.pass)) && table.width == size_t(out.width),
            "an input has the wrong shape");
    for_each_row(out, run.pass, [&](int row) {
      std::copy_n(table.data + row * table.width, out.width, rows(out)[row]);
    });
  });
}

void Program::embed(View out, std::shared_ptr<Matrix> table, bool by_position) {
  const auto guard = cache_->lock();
  check(out);
  require(table->inputs() == out.width, "the embedding has the wrong width");
  operations_.push_back([=, this](Run& run) {
    const auto id = [&](const Pass::Row& row) { return by_position ? row.position : row.token; };
    for (const Pass::Row& row : run.pass.rows) {
      require(id(row) >= 0 && id(row) < table->outputs(),
              by_position ? "a position is past the context" : "a token is not in the vocabulary");
    }
    for_each_row(out, run.pass,
                 [&](int row) { table->read(id(row_of(out, run.pass, row)), rows(out)[row]); });
  });
}

void Program::linear(View out, View x, std::shared_ptr<Matrix> matrix, std::vector<float> bias) {
  const auto guard = cache_->lock();
  check(out);
  check(x);
  require(out.offset == 0 && out.width == matrix->outputs() && x.width == matrix->inputs() &&
              logit_rows_only(out) == logit_rows_only(x) &&
              (bias.empty() || bias.size() == size_t(out.width)),
          "a product's operands do not fit");
  operations_.push_back([=, this](Run& run) {
    const int n = count(x, run.pass);
    if (n == 0) return;
    matrix->multiply(rows(x), rows(out), n, prepared_, *pool_);
    if (bias.empty()) return;
    for_each_row(out, run.pass, [&](int row) {
      kernels_.add(rows(out)[row], bias.data(), 1, rows(out)[row], out.width);
    });
  });
}

void Program::norm(View out, View x, int group, std::vector<float> weight, std::vector<float> bias,
                   float epsilon, bool center) {
  const auto guard = cache_->lock();
  check_alike(out, x);
  require(group > 0 && x.width % group == 0 && (weight.empty() || weight.size() == size_t(group)) &&
              (bias.empty() || bias.size() == size_t(group)),
          "a norm's operands do not fit");
  operations_.push_back([=, this](Run& run) {
    for_each_row(out, run.pass, [&](int row) {
      for (int at = 0; at < x.width; at += group) {
        kernels_.norm(rows(x)[row] + at, rows(out)[row] + at, group, or_null(weight), or_null(bias),
                      epsilon, center);
      }
    });
  });
}

void Program::rotate(View out, View x, int rotation) {
  const auto guard = cache_->lock();
  check_alike(out, x);
  require(rotation >= 0 && size_t(rotation) < ropes_.size(), "no such rotation");
  const int half = int(ropes_[rotation].frequencies.size());
  require(x.width % (2 * half) == 0, "a rotation does not divide its operand");
  operations_.push_back([=, this](Run& run) {
    for_each_row(out, run.pass, [&](int row) {
      const size_t index = logit_rows_only(x) ? run.pass.logit_rows[row] : row;
      const float* cos = ropes_[rotation].table.data() + index * 2 * half;
      for (int at = 0; at < x.width; at += 2 * half) {
        kernels_.rotate(rows(x)[row] + at, cos, cos + half, rows(out)[row] + at, half);
      }
    });
  });
}

void Program::attend(View out, View query, View key, View value, int layer, int window,
                     float scale) {
  const auto guard = cache_->lock();
  check(out);
  check(query);
  check_alike(key, value);
  const int dim = cache_->head_dim(), extra = out.width - query.width;
  require(
      logit_rows_only(out) == logit_rows_only(query) && (extra == 0 || extra == query.width / dim),
      "attention's output does not fit its queries");
  require(!logit_rows_only(key) && key.width == cache_->heads() * dim &&
              query.width % key.width == 0 && layer >= 0 && layer < cache_->layers() && window >= 0,
          "attention's operands do not fit the cache");
  operations_.push_back([=, this](Run& run) {
    const auto started = std::chrono::steady_clock::now();
    // Keys and values are written first and read back rounded, so prefill equals decoding.
    pool_->run(cache_->heads(), [&](int head, int) {
      for (const Pass::Sequence& sequence : run.pass.sequences) {
        const HeadCache cache = cache_->head(sequence.pages.data(), layer, head);
        for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
          const bool fits =
              kernels_.store_slot(cache, run.pass.rows[row].slot, rows(key)[row] + head * dim,
                                  rows(value)[row] + head * dim);
          if (!fits && run.clamped) {
            const std::lock_guard guard(run.clamping);
            run.clamped->insert(row);
          }
        }
      }
    });
    run_attention(run.pass, out, query, layer, window, scale);
    attention_time_ += std::chrono::steady_clock::now() - started;
  });
}

void Program::run_attention(const Pass& pass, View out, View query, int layer, int window,
                            float scale) {
  const int heads = cache_->heads(), dim = cache_->head_dim(), threads = pool_->size();
  const int group = query.width / (heads * dim);  // query heads per KV head

  // A sequence's queries for one KV head are numbered row by row, and cut into equal shares.
  struct Share {
    const Pass::Sequence* sequence;
    int first_row;
    int64_t begin, end;
  };
  std::vector<Share> shares;
  for (const Pass::Sequence& sequence : pass.sequences) {
    const int first = logit_rows_only(query) ? sequence.first_logit_row : sequence.first_row;
    const int64_t total =
        int64_t{group} * (logit_rows_only(query) ? sequence.num_logits : sequence.rows);
    int64_t parts = divide_up<int64_t>(total, kMaxQueries);
    // A small model has too few heads to keep every thread busy to the end.
    const auto uneven = [&](int64_t items) { return items % threads && items < 4 * threads; };
    while (pass.sequences.size() == 1 && total >= 3 * (parts + 1) && uneven(parts * heads)) ++parts;
    for (int64_t part = 0; part < parts; ++part) {
      shares.push_back({&sequence, first, total * part / parts, total * (part + 1) / parts});
    }
  }
  require(shares.size() * heads <= kMaxDimension, "a pass has too many queries");

  const size_t score_stride = size_t(pass.most_pages) * kPageSlots + kPanel;
  const size_t scratch = kMaxQueries * (score_stride + 2 * cache_->padded_dim());
  attention_scratch_.reserve(scratch * threads * sizeof(float));
  pool_->run(int(shares.size()) * heads, [&](int item, int thread) {
    const int head = item / int(shares.size());
    const Share& share = shares[item % shares.size()];
    Query queries[kMaxQueries];
    for (int64_t i = share.begin; i < share.end; ++i) {
      const int index = share.first_row + int(i / group);
      const int column = (head * group + int(i % group)) * dim;
      const Pass::Row& row = row_of(query, pass, index);
      const int length = row.position + 1;
      queries[i - share.begin] = {
          rows(query)[index] + column,
          rows(out)[index] + column,
          window ? std::max(0, length - window) : 0,
          row.prefix_len,
          pass.branches.data() + row.branch_start,
          length - row.prefix_len,
          out.width > query.width ? rows(out)[index] + query.width + column / dim : nullptr};
    }
    kernels_.attend({cache_->head(share.sequence->pages.data(), layer, head), queries,
                     int(share.end - share.begin), scale,
                     attention_scratch_.floats() + thread * scratch, score_stride});
  });
}

void Program::activate(View out, View x, Activation kind, const View* gate) {
  const auto guard = cache_->lock();
  check_alike(out, x);
  if (gate) check_alike(out, *gate);
  operations_.push_back([=, this, gated = gate != nullptr, by = gate ? *gate : x](Run& run) {
    for_each_row(out, run.pass, [&](int row) {
      kernels_.activate(kind, rows(x)[row], gated ? rows(by)[row] : nullptr, rows(out)[row],
                        out.width);
    });
  });
}

void Program::add(View out, View x, View y, float scale) {
  const auto guard = cache_->lock();
  check_alike(out, x);
  check_alike(out, y);
  operations_.push_back([=, this](Run& run) {
    for_each_row(out, run.pass, [&](int row) {
      kernels_.add(rows(x)[row], rows(y)[row], scale, rows(out)[row], out.width);
    });
  });
}

void Program::copy(View out, View x) {
  const auto guard = cache_->lock();
  check(out);
  check(x);
  require(out.width == x.width && logit_rows_only(out) >= logit_rows_only(x),
          "a copy does not fit");
  operations_.push_back([=, this, narrows = logit_rows_only(out) != logit_rows_only(x)](Run& run) {
    for_each_row(out, run.pass, [&](int row) {
      std::memmove(rows(out)[row], rows(x)[narrows ? run.pass.logit_rows[row] : row],
                   out.width * sizeof(float));
    });
  });
}

void Program::output(View x) {
  const auto guard = cache_->lock();
  check(x);
  operations_.push_back([=, this](Run& run) {
    const int n = count(x, run.pass);
    const size_t width = x.width;
    Table table{std::unique_ptr<float[]>(new float[n * width]), n, x.width};
    for_each_row(x, run.pass,
                 [&](int row) { std::copy_n(rows(x)[row], width, &table.data[row * width]); });
    run.outputs.push_back(std::move(table));
  });
}

std::vector<Table> Program::run(const std::vector<Segment>& segments,
                                const std::vector<InputTable>& inputs, std::set<int>* clamped) {
  const auto guard = cache_->lock();
  require(inputs.size() == input_count_, "the number of inputs is wrong");
  const FloatMode mode;
  const Pass pass(segments, *cache_);
  for (Register& reg : registers_) {
    const size_t n = reg.logit_rows_only ? pass.logit_rows.size() : pass.rows.size();
    reg.memory.reserve(std::max<size_t>(n, 1) * reg.stride * sizeof(float));
  }
  for (Rope& rotation : ropes_) {
    const size_t half = rotation.frequencies.size();
    rotation.table.resize(pass.rows.size() * 2 * half);
    for (size_t row = 0; row < pass.rows.size(); ++row) {
      for (size_t i = 0; i < half; ++i) {
        const float angle = float(pass.rows[row].position) * rotation.frequencies[i];
        rotation.table[row * 2 * half + i] = std::cos(angle) * rotation.scale;
        rotation.table[row * 2 * half + half + i] = std::sin(angle) * rotation.scale;
      }
    }
  }
  Run run{pass, inputs, {}, clamped, {}};
  for (const Operation& operation : operations_) operation(run);
  return std::move(run.outputs);
}

}  // namespace forerun
