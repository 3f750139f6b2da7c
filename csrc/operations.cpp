// The operations of a program, but for attention, recurrent layers and experts. Each checks its
// arguments, and adds what a pass runs.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "program.h"

namespace forerun {

void Program::require_counts(const Arguments& a, size_t operands, size_t numbers, size_t vectors) {
  require(
      a.operands.size() >= operands && a.numbers.size() >= numbers && a.vectors.size() >= vectors,
      "an operation lacks arguments");
}

void Program::add(std::string_view name, const Arguments& arguments) {
  static constexpr std::pair<std::string_view, void (Program::*)(const Arguments&)> kNamed[] = {
      {"input", &Program::input},
      {"output", &Program::output},
      {"embed", &Program::embed},
      {"linear", &Program::linear},
      {"rope", &Program::rope},
      {"attend", &Program::attend},
      {"copy", &Program::copy},
      {"repeat", &Program::repeat},
      {"convolve", &Program::convolve},
      {"scan", &Program::scan},
      {"clustered_linear", &Program::clustered_linear},
  };
  const std::lock_guard guard(mutex_);
  const auto check = [&](View view) {
    require(view.reg >= 0 && size_t(view.reg) < registers_.size() && view.offset >= 0 &&
                view.width > 0 && view.width <= registers_[view.reg].width - view.offset,
            "a view lies outside its register");
  };
  check(arguments.out);
  for (View operand : arguments.operands) check(operand);
  for (const auto& matrix : arguments.matrices) require(bool(matrix), "a matrix is missing");
  for (const auto& [own, make] : kNamed) {
    if (own == name) return (this->*make)(arguments);
  }
  constexpr std::string_view kExperts = "experts_";
  if (name.starts_with(kExperts))
    return experts(row_kernel(name.substr(kExperts.size())), arguments);
  row_wise(row_kernel(name), arguments);
}

const RowKernel& Program::row_kernel(std::string_view name) const {
  const RowKernel* kernel = kernels_.row_kernels;
  while (kernel->name && kernel->name != name) ++kernel;
  require(kernel->name, "no such operation");
  return *kernel;
}

void Program::row_wise(const RowKernel& kernel, const Arguments& a) {
  require_counts(a, kernel.operands, kernel.numbers, kernel.vectors);
  require(std::max(a.operands.size(), a.vectors.size()) <= kMaxRowArguments, "too many arguments");
  const size_t width = a.vectors.empty() ? a.out.width : a.vectors[0].size();
  require(width > 0 && a.out.width % width == 0, "the vectors do not divide the operands");
  for (const auto& vector : a.vectors) require(vector.size() == width, "the vectors differ");
  for (View operand : a.operands) require(alike(operand, a.out), "the operands differ in shape");
  for_each_row(a.out, [=, this](Run&, int index) {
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
}

// Fills `out` from the pass's next input table.
void Program::input(const Arguments& a) {
  const View out = a.out;
  const size_t index = input_count_++;
  for_each_row(
      out,
      [=, this](Run& run, int row) {
        std::copy_n(run.inputs[index].data + size_t(row) * out.width, out.width, rows(out)[row]);
      },
      [=, this](Run& run) {
        const InputTable& table = run.inputs[index];
        require(table.rows == size_t(count(out, run.pass)) && table.width == size_t(out.width),
                "an input has the wrong shape");
      });
}

// Copies `out` into the pass's next output table.
void Program::output(const Arguments& a) {
  const View x = a.out;
  const size_t index = output_count_++, width = x.width;
  for_each_row(
      x,
      [=, this](Run& run, int row) {
        std::copy_n(rows(x)[row], width, &run.outputs[index].data[row * width]);
      },
      [=, this](Run& run) {
        const int n = count(x, run.pass);
        run.outputs.push_back({std::unique_ptr<float[]>(new float[n * width]), n, x.width});
      });
}

// Looks each row's token up in the matrix, or its position if the number is not 0.
void Program::embed(const Arguments& a) {
  require_counts(a, 0, 1);
  require(a.matrices.size() == 1 && a.matrices[0]->inputs() == a.out.width,
          "the embedding has the wrong width");
  const View out = a.out;
  const std::shared_ptr<Matrix> table = a.matrices[0];
  const bool by_position = a.numbers[0] != 0;
  const auto id = by_position ? &Pass::Row::position : &Pass::Row::token;
  for_each_row(
      out,
      [=, this](Run& run, int row) {
        table->read(run.pass.rows[pass_row(out, run.pass, row)].*id, rows(out)[row]);
      },
      [=](Run& run) {
        for (const Pass::Row& row : run.pass.rows) {
          require(
              row.*id >= 0 && row.*id < table->outputs(),
              by_position ? "a position is past the context" : "a token is not in the vocabulary");
        }
      });
}

// Multiplies the operand by the matrices, which are stacked along their outputs, and adds the
// vector if there is one. It also overwrites up to kGroup columns past `out`.
void Program::linear(const Arguments& a) {
  require_counts(a, 1, 0);
  const View out = a.out, x = a.operands[0];
  int64_t outputs = 0;
  for (const auto& matrix : a.matrices) {
    require(matrix->inputs() == x.width, "a matmul's operands do not fit");
    outputs += matrix->outputs();
  }
  require(out.width == outputs && logit_rows_only(out) == logit_rows_only(x) &&
              (a.vectors.empty() || a.vectors[0].size() == size_t(out.width)),
          "a matmul's operands do not fit");

  prepare_inputs(x, a.matrices);
  open_stage().for_all_rows = [=, this, matrices = a.matrices](Run& run) {
    if (const int n = count(x, run.pass)) multiply(matrices, rows(out), n);
  };
  if (a.vectors.empty()) return;
  for_each_row(out, [this, out, bias = a.vectors[0], add = row_kernel("add").run](Run&, int row) {
    const float one = 1;
    add({rows(out)[row], out.width, {rows(out)[row], bias.data()}, {}, &one});
  });
}

// Multiplies the first operand by only some clusters of the matrix's outputs, and gives the others
// -infinity. The second operand has a value for each cluster, which is kNotChosen for those others.
// The number is the size of a cluster.
void Program::clustered_linear(const Arguments& a) {
  require_counts(a, 2, 1);
  const View out = a.out, x = a.operands[0], chosen = a.operands[1];
  const int size = index_below(a.numbers[0], kMaxDimension);
  require(a.matrices.size() == 1 && a.matrices[0]->inputs() == x.width &&
              a.matrices[0]->outputs() == out.width && size > 0 &&
              chosen.width == divide_up(out.width, size) &&
              logit_rows_only(out) == logit_rows_only(x) &&
              logit_rows_only(chosen) == logit_rows_only(x),
          "a matmul's operands do not fit");
  const auto end_of = [=](int cluster) { return std::min((cluster + 1) * size, out.width); };

  prepare_inputs(x, a.matrices);
  open_stage().for_all_rows = [=, this, matrix = a.matrices[0]](Run& run) {
    const int n = count(x, run.pass);
    std::vector<std::pair<int, int>> runs;  // of the groups that any row needs
    for (int cluster = 0, done = 0; cluster < chosen.width; ++cluster) {
      bool needed = false;
      for (int row = 0; row < n; ++row) needed |= rows(chosen)[row][cluster] != kNotChosen;
      for (done = std::max(done, cluster * size / kGroup);
           needed && done * kGroup < end_of(cluster);) {
        const int first = done;
        done = std::min(first + kMostItemGroups, divide_up(end_of(cluster), kGroup));
        runs.emplace_back(first, done);
      }
    }
    if (runs.empty()) return;
    parallel(Work::matmul, int(runs.size()), [&](int item, int) {
      const auto [first, end] = runs[item];
      const uint8_t* next = matrix->group(runs[(item + 1) % runs.size()].first);
      matrix->multiply({0, n, first, end, matrix->slabs(n), next}, prepared_[0].data(), n,
                       {rows(out).data + first * kGroup, rows(out).stride});
    });
  };
  for_each_row(out, [=, this](Run&, int row) {
    for (int cluster = 0; cluster < chosen.width; ++cluster) {
      if (rows(chosen)[row][cluster] != kNotChosen) continue;
      std::fill(rows(out)[row] + cluster * size, rows(out)[row] + end_of(cluster), -INFINITY);
    }
  });
}

void Program::prepare_inputs(View x, const std::vector<std::shared_ptr<Matrix>>& matrices) {
  prepared_.resize(std::max(prepared_.size(), matrices.size()));
  for (size_t i = 0; i < matrices.size(); ++i) {
    const std::shared_ptr<Matrix> matrix = matrices[i];
    for_each_row(
        x,
        [=, this](Run& run, int row) {
          matrix->prepare(rows(x)[row], 0, x.width, row, count(x, run.pass), prepared_[i].data());
        },
        [=, this](Run& run) { prepared_[i].reserve(matrix->prepared_bytes(count(x, run.pass))); });
  }
}

// The matrices share a region, unless one would overwrite the first columns of the next.
void Program::multiply(const std::vector<std::shared_ptr<Matrix>>& matrices, Rows out, int rows) {
  struct Part {
    const Matrix* matrix;
    Partition partition;
    const uint8_t* prepared;
    Rows out;
  };
  std::vector<Part> parts;
  int items = 0;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Matrix& matrix = *matrices[i];
    parts.push_back({&matrix, matrix.partition(rows, pool_->size()), prepared_[i].data(), out});
    items += parts.back().partition.items;
    out.data += matrix.outputs();
    if (i + 1 < matrices.size() && matrix.outputs() % kGroup == 0) continue;
    parallel(Work::matmul, std::exchange(items, 0), [&](int item, int) {
      const Part* part = parts.data();
      for (; item >= part->partition.items; ++part) item -= part->partition.items;
      part->matrix->multiply(part->partition, item, part->prepared, part->out);
    });
    parts.clear();
  }
}

// Rotates pair i of each head by position * vector[i]. The numbers are the scale of the sines and
// cosines, the columns at the end of a head that stay as they are, and Rope's growth and period.
void Program::rope(const Arguments& a) {
  require_counts(a, 1, 4, 1);
  const View out = a.out, x = a.operands[0];
  const int half = int(std::min<size_t>(a.vectors[0].size(), kMaxDimension));
  const int unturned = index_below(a.numbers[1], x.width), head = 2 * half + unturned;
  require(alike(out, x) && half > 0 && x.width % head == 0, "RoPE does not fit its operand");
  // Layers with the same settings share one table of angles.
  const Rope own{a.vectors[0], a.numbers[0], a.numbers[2], a.numbers[3], {}};
  const size_t index = std::ranges::find(ropes_, own) - ropes_.begin();
  if (index == ropes_.size()) ropes_.push_back(own);
  for_each_row(out, [=, this](Run& run, int row) {
    const float* cos = ropes_[index].table.data() + size_t(pass_row(x, run.pass, row)) * 2 * half;
    for (int at = 0; at < x.width; at += head) {
      float *from = rows(x)[row] + at, *to = rows(out)[row] + at;
      kernels_.rotate(from, cos, cos + half, to, half);
      if (unturned) std::memmove(to + 2 * half, from + 2 * half, unturned * sizeof(float));
    }
  });
}

// Copies the operands side by side. If `out` has only the rows that need logits, it picks those.
void Program::copy(const Arguments& a) {
  int64_t width = 0;
  for (View x : a.operands) {
    require(logit_rows_only(a.out) >= logit_rows_only(x), "a copy lacks rows");
    width += x.width;
  }
  require(width == a.out.width, "a copy does not fit");
  for_each_row(a.out, [=, this](Run& run, int row) {
    float* to = rows(a.out)[row];
    for (View x : a.operands) {
      const bool picks = logit_rows_only(a.out) != logit_rows_only(x);
      std::memmove(to, rows(x)[picks ? run.pass.logit_rows[row] : row], x.width * sizeof(float));
      to += x.width;
    }
  });
}

// Fills `out` with the operand's first value.
void Program::repeat(const Arguments& a) {
  require_counts(a, 1, 0);
  const View out = a.out, x = a.operands[0];
  require(logit_rows_only(out) == logit_rows_only(x), "a copy lacks rows");
  for_each_row(out,
               [=, this](Run&, int row) { std::fill_n(rows(out)[row], out.width, *rows(x)[row]); });
}

}  // namespace forerun
