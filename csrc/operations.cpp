// The operations of a program. Each function checks its arguments, and returns what a pass runs.
#include <algorithm>
#include <cstring>

#include "program.h"

namespace forerun {
namespace {

void require_counts(const Arguments& a, size_t operands, size_t numbers, size_t vectors = 0) {
  require(
      a.operands.size() >= operands && a.numbers.size() >= numbers && a.vectors.size() >= vectors,
      "an operation lacks arguments");
}

int index_below(float number, size_t limit) {
  require(number >= 0 && number < float(limit), "an index is out of range");
  return int(number);
}

}  // namespace

void Program::add(std::string_view name, const Arguments& arguments) {
  static constexpr std::pair<std::string_view, Operation (Program::*)(const Arguments&)> kNamed[] =
      {
          {"input", &Program::input},   {"output", &Program::output}, {"embed", &Program::embed},
          {"linear", &Program::linear}, {"rope", &Program::rope},     {"attend", &Program::attend},
          {"copy", &Program::copy},
  };
  const std::lock_guard guard(mutex_);
  const auto check = [&](View view) {
    require(view.reg >= 0 && size_t(view.reg) < registers_.size() && view.offset >= 0 &&
                view.width > 0 && view.width <= registers_[view.reg].width - view.offset,
            "a view lies outside its register");
  };
  check(arguments.out);
  for (View operand : arguments.operands) check(operand);
  for (const auto& [own, make] : kNamed) {
    if (own == name) return operations_.push_back((this->*make)(arguments));
  }
  operations_.push_back(row_wise(row_kernel(name), arguments));
}

const RowKernel& Program::row_kernel(std::string_view name) const {
  const RowKernel* kernel = kernels_.row_kernels;
  while (kernel->name && kernel->name != name) ++kernel;
  require(kernel->name, "no such operation");
  return *kernel;
}

Program::Operation Program::row_wise(const RowKernel& kernel, const Arguments& a) {
  require_counts(a, kernel.operands, kernel.numbers, kernel.vectors);
  require(std::max(a.operands.size(), a.vectors.size()) <= kMaxRowArguments, "too many arguments");
  const size_t width = a.vectors.empty() ? a.out.width : a.vectors[0].size();
  require(width > 0 && a.out.width % width == 0, "the vectors do not divide the operands");
  for (const auto& vector : a.vectors) require(vector.size() == width, "the vectors differ");
  for (View operand : a.operands) require(alike(operand, a.out), "the operands differ in shape");
  return [=, this](Run& run) {
    for_each_row(a.out, run.pass, [&](int index) {
      Row row{nullptr, int(width), {}, {}, a.numbers.data()};
      for (size_t i = 0; i < a.vectors.size(); ++i) row.vectors[i] = a.vectors[i].data();
      for (int at = 0; at < a.out.width; at += row.width) {
        row.out = rows(a.out)[index] + at;
        for (size_t i = 0; i < a.operands.size(); ++i) {
          row.operands[i] = rows(a.operands[i])[index] + at;
        }
        kernel.run(row);
      }
    });
  };
}

// Fills `out` from the pass's next input table.
Program::Operation Program::input(const Arguments& a) {
  return [this, out = a.out, index = input_count_++](Run& run) {
    const InputTable& table = run.inputs[index];
    require(table.rows == size_t(count(out, run.pass)) && table.width == size_t(out.width),
            "an input has the wrong shape");
    for_each_row(out, run.pass, [&](int row) {
      std::copy_n(table.data + row * table.width, out.width, rows(out)[row]);
    });
  };
}

// Copies `out` into the pass's next output table.
Program::Operation Program::output(const Arguments& a) {
  return [this, x = a.out](Run& run) {
    const int n = count(x, run.pass);
    const size_t width = x.width;
    Table table{std::unique_ptr<float[]>(new float[n * width]), n, x.width};
    for_each_row(x, run.pass,
                 [&](int row) { std::copy_n(rows(x)[row], width, &table.data[row * width]); });
    run.outputs.push_back(std::move(table));
  };
}

// Looks each row's token up in the matrix, or its position if the number is not 0.
Program::Operation Program::embed(const Arguments& a) {
  require_counts(a, 0, 1);
  require(a.matrix && a.matrix->inputs() == a.out.width, "the embedding has the wrong width");
  return [this, out = a.out, table = a.matrix, by_position = a.numbers[0] != 0](Run& run) {
    const auto id = [&](const Pass::Row& row) { return by_position ? row.position : row.token; };
    for (const Pass::Row& row : run.pass.rows) {
      require(id(row) >= 0 && id(row) < table->outputs(),
              by_position ? "a position is past the context" : "a token is not in the vocabulary");
    }
    for_each_row(out, run.pass,
                 [&](int row) { table->read(id(row_of(out, run.pass, row)), rows(out)[row]); });
  };
}

// Multiplies the operand by the matrix, and adds the vector if there is one. It also overwrites up
// to kGroup columns past `out`, so the parts of one register are computed from left to right.
Program::Operation Program::linear(const Arguments& a) {
  require_counts(a, 1, 0);
  const View out = a.out, x = a.operands[0];
  require(a.matrix && out.width == a.matrix->outputs() && x.width == a.matrix->inputs() &&
              logit_rows_only(out) == logit_rows_only(x) &&
              (a.vectors.empty() || a.vectors[0].size() == size_t(out.width)),
          "a matmul's operands do not fit");
  return [=, this, add = row_kernel("add").run](Run& run) {
    const int n = count(x, run.pass);
    if (n == 0) return;
    a.matrix->multiply(rows(x), rows(out), n, prepared_, *pool_);
    if (a.vectors.empty()) return;
    for_each_row(out, run.pass, [&](int row) {
      const float one = 1;
      add({rows(out)[row], out.width, {rows(out)[row], a.vectors[0].data()}, {}, &one});
    });
  };
}

// Rotates pair i of each head by position * vector[i]. The number scales the sines and cosines.
Program::Operation Program::rope(const Arguments& a) {
  require_counts(a, 1, 1, 1);
  const View out = a.out, x = a.operands[0];
  const size_t half = a.vectors[0].size();
  require(alike(out, x) && half > 0 && x.width % (2 * half) == 0, "RoPE does not fit its operand");
  // Layers with the same settings share one table of angles.
  const size_t index = std::ranges::find_if(ropes_,
                                            [&](const Rope& other) {
                                              return other.frequencies == a.vectors[0] &&
                                                     other.scale == a.numbers[0];
                                            }) -
                       ropes_.begin();
  if (index == ropes_.size()) ropes_.push_back({a.vectors[0], a.numbers[0], {}});
  return [=, this](Run& run) {
    for_each_row(out, run.pass, [&](int row) {
      const size_t pass_row = logit_rows_only(x) ? run.pass.logit_rows[row] : row;
      const float* cos = ropes_[index].table.data() + pass_row * 2 * half;
      for (int at = 0; at < x.width; at += int(2 * half)) {
        kernels_.rotate(rows(x)[row] + at, cos, cos + half, rows(out)[row] + at, int(half));
      }
    });
  };
}

// Copies the operands side by side. If `out` has only the rows that need logits, it picks those.
Program::Operation Program::copy(const Arguments& a) {
  int64_t width = 0;
  for (View x : a.operands) {
    require(logit_rows_only(a.out) >= logit_rows_only(x), "a copy lacks rows");
    width += x.width;
  }
  require(width == a.out.width, "a copy does not fit");
  return [=, this](Run& run) {
    for_each_row(a.out, run.pass, [&](int row) {
      float* to = rows(a.out)[row];
      for (View x : a.operands) {
        const bool picks = logit_rows_only(a.out) != logit_rows_only(x);
        std::memmove(to, rows(x)[picks ? run.pass.logit_rows[row] : row], x.width * sizeof(float));
        to += x.width;
      }
    });
  };
}

// Stores every row's key and value, and attends. The operands are the query, key and value, and
// the numbers are the cache, the layer within it, and the scale of the scores. If `out` has a
// further column per head, that gets the entropy of the head's attention.
Program::Operation Program::attend(const Arguments& a) {
  require_counts(a, 3, 3);
  const View out = a.out, query = a.operands[0], key = a.operands[1], value = a.operands[2];
  const int group = index_below(a.numbers[0], caches_.size());
  const Cache* cache = caches_[group].get();
  const int layer = index_below(a.numbers[1], cache->layers());
  const int dim = cache->head_dim(), extra = out.width - query.width;
  require(
      logit_rows_only(out) == logit_rows_only(query) && (extra == 0 || extra == query.width / dim),
      "attention's output does not fit its queries");
  require(alike(key, value) && !logit_rows_only(key) && key.width == cache->heads() * dim &&
              query.width % key.width == 0,
          "attention's operands do not fit the cache");
  return [=, this, scale = a.numbers[2]](Run& run) {
    const auto started = std::chrono::steady_clock::now();
    // Keys and values are written first and read back rounded, so prefill equals decoding.
    pool_->run(cache->heads(), [&](int head, int) {
      for (const Pass::Sequence& sequence : run.pass.sequences) {
        const HeadCache own = cache->head(sequence.pages[group].data(), layer, head);
        for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
          const bool fits =
              kernels_.store_slot(own, run.pass.rows[row].slot, rows(key)[row] + head * dim,
                                  rows(value)[row] + head * dim);
          if (!fits && run.clamped) {
            const std::lock_guard guard(run.clamping);
            run.clamped->insert(row);
          }
        }
      }
    });
    run_attention(run.pass, out, query, group, layer, scale);
    attention_time_ += std::chrono::steady_clock::now() - started;
  };
}

void Program::run_attention(const Pass& pass, View out, View query, int group, int layer,
                            float scale) {
  const Cache& cache = *caches_[group];
  const int heads = cache.heads(), dim = cache.head_dim(), threads = pool_->size();
  const int fan_out = query.width / (heads * dim);  // query heads per KV head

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
        int64_t{fan_out} * (logit_rows_only(query) ? sequence.num_logits : sequence.rows);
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
  const size_t scratch = kMaxQueries * (score_stride + 2 * cache.padded_dim());
  attention_scratch_.reserve(scratch * threads * sizeof(float));
  pool_->run(int(shares.size()) * heads, [&](int item, int thread) {
    const int head = item / int(shares.size());
    const Share& share = shares[item % shares.size()];
    Query queries[kMaxQueries];
    for (int64_t i = share.begin; i < share.end; ++i) {
      const int index = share.first_row + int(i / fan_out);
      const int column = (head * fan_out + int(i % fan_out)) * dim;
      const Pass::Row& row = row_of(query, pass, index);
      const int length = row.position + 1;
      queries[i - share.begin] = {
          rows(query)[index] + column,
          rows(out)[index] + column,
          cache.window() ? std::max(0, length - cache.window()) : 0,
          row.prefix_len,
          pass.branches.data() + row.branch_start,
          length - row.prefix_len,
          out.width > query.width ? rows(out)[index] + query.width + column / dim : nullptr};
    }
    kernels_.attend({cache.head(share.sequence->pages[group].data(), layer, head), queries,
                     int(share.end - share.begin), scale,
                     attention_scratch_.floats() + thread * scratch, score_stride});
  });
}

}  // namespace forerun
