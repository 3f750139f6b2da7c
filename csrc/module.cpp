// The Python bindings, forerun._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "dispatch.h"
#include "noise.h"
#include "program.h"
#include "roofline.h"
#include "support.h"

namespace nb = nanobind;
using namespace forerun;

namespace {

template <class T, size_t Dimensions>
using In = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using SegmentTuple =
    std::tuple<std::vector<std::vector<int>>, int, std::vector<int>, std::vector<int>, int>;
using StateTuple =
    std::tuple<int, std::vector<int>, int, std::vector<int>, std::vector<std::pair<int, int>>>;

constexpr int kMaxTopK = 1024;  // an insertion sort is the wrong tool for more

// Sampling serves every back end, so it always uses the best kernels.
const Kernels& best_kernels() { return *instruction_sets().front().kernels; }

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::unique_ptr<T[]> data, std::initializer_list<size_t> shape) {
  nb::capsule owner(data.get(), [](void* p) noexcept { delete[] static_cast<T*>(p); });
  return {data.release(), shape, owner};
}

template <class Array>
const auto* aligned_data(const Array& array) {
  require(uintptr_t(array.data()) % array.itemsize() == 0, "an array is not aligned");
  return array.data();
}

int dimension(size_t n) { return checked_dimension(int(std::min<size_t>(n, kMaxDimension + 1))); }

void add(Program& program, const std::string& name, View out, std::vector<View> operands,
         std::vector<float> numbers, const std::vector<In<float, 1>>& vectors,
         std::vector<std::shared_ptr<Matrix>> matrices) {
  Arguments arguments{out, std::move(operands), std::move(numbers), {}, std::move(matrices)};
  for (const auto& vector : vectors) {
    const float* data = aligned_data(vector);
    arguments.vectors.emplace_back(data, data + vector.size());
  }
  program.add(name, arguments);
}

// numpy has no bf16, so those values arrive as uint16. Stored blocks arrive as bytes.
bool fill(Matrix& matrix, int first, nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu> values) {
  const nb::dlpack::dtype type = values.dtype(), f16{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  if (type == nb::dtype<uint8_t>()) {
    require(values.stride(1) == 1 &&
                (values.shape(0) == 1 || values.stride(0) == int64_t(values.shape(1))),
            "the blocks have gaps");
    const std::span stored(static_cast<const uint8_t*>(values.data()), values.size());
    nb::gil_scoped_release unlocked;
    matrix.fill_blocks(first, dimension(values.shape(0)), stored);
    return true;
  }
  const bool is_f32 = type == nb::dtype<float>();
  require(is_f32 || type == f16 || type == nb::dtype<uint16_t>(), "unknown type of weights");
  const Source source{
      aligned_data(values),       is_f32 ? Format::f32 : (type == f16 ? Format::f16 : Format::bf16),
      dimension(values.shape(0)), dimension(values.shape(1)),
      values.stride(0),           values.stride(1)};
  nb::gil_scoped_release unlocked;
  return matrix.fill(first, source);
}

auto run(Program& program, std::vector<SegmentTuple> tuples, std::vector<In<float, 2>> arrays,
         std::optional<nb::list> clamped, std::vector<StateTuple> states) {
  std::vector<Segment> segments;
  for (auto& [pages, committed, parents, tokens, num_logits] : tuples) {
    segments.push_back(
        {std::move(pages), committed, std::move(parents), std::move(tokens), num_logits});
  }
  require(states.size() <= segments.size(), "a state has no sequence");
  for (size_t i = 0; i < states.size(); ++i) {
    auto& [state, replayed, absorbed, records, snapshots] = states[i];
    segments[i].state = {state, std::move(replayed), absorbed, std::move(records),
                         std::move(snapshots)};
  }
  std::vector<InputTable> inputs;
  for (const auto& a : arrays) inputs.push_back({aligned_data(a), a.shape(0), a.shape(1)});
  std::vector<Table> tables;
  std::set<int> rows;
  {
    nb::gil_scoped_release unlocked;
    tables = program.run(segments, inputs, &rows);
  }
  std::vector<nb::ndarray<nb::numpy, float>> outputs;
  for (Table& table : tables) {
    outputs.push_back(to_numpy(std::move(table.data), {size_t(table.rows), size_t(table.width)}));
  }
  if (clamped) {
    for (int row : rows) clamped->append(row);
  }
  return outputs;
}

void bind_storage(nb::module_& m) {
  auto formats = nb::enum_<Format>(m, "Format")
                     .value("f32", Format::f32)
                     .value("f16", Format::f16)
                     .value("bf16", Format::bf16)
                     .value("compressed_bf16", Format::compressed_bf16)
                     .value("int8", Format::int8)
                     .value("int4", Format::int4);
  for (int i = 0; i < kBlockTypeCount; ++i) {
    formats.value(kBlockTypes[i].name, Format(int(Format::first_block_type) + i));
  }

  nb::class_<Matrix>(m, "Matrix")
      .def(nb::new_([](const std::string& kernels, Format format, int outputs, int inputs) {
        return std::make_shared<Matrix>(kernels_named(kernels), format, outputs, inputs);
      }))
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_prop_ro("outputs", &Matrix::outputs)
      .def("fill", fill);

  nb::enum_<CacheType>(m, "CacheType")
      .value("f32", CacheType::f32)
      .value("f16", CacheType::f16)
      .value("int8", CacheType::int8);

  nb::class_<PageStore>(m, "PageStore")
      .def(nb::new_([](size_t page_bytes) { return std::make_shared<PageStore>(page_bytes); }))
      .def_prop_ro("page_bytes", &PageStore::page_bytes)
      .def("allocate", &PageStore::allocate)
      .def("release", &PageStore::release)
      .def("copy", &PageStore::copy, Unlocked())
      .def("fill", &PageStore::fill)
      .def("read", [](PageStore& store, int page) {
        const auto guard = store.lock();
        return nb::bytes(store.address(page), store.page_bytes());
      });

  nb::class_<Cache, PageStore>(m, "Cache")
      .def(nb::new_([](int layers, int heads, int head_dim, int window, CacheType type) {
        return std::make_shared<Cache>(layers, heads, head_dim, window, type);
      }))
      .def("move_slots", [](Cache& cache, std::vector<int> pages, std::vector<int> from, int to) {
        cache.move_slots(pages, from, to);
      });
}

void bind_program(nb::module_& m) {
  nb::class_<ThreadPool>(m, "ThreadPool")
      .def(nb::new_([](int threads) { return std::make_shared<ThreadPool>(threads); }))
      .def_prop_ro("size", &ThreadPool::size);

  nb::enum_<Work>(m, "Work")
      .value("rows", Work::rows)
      .value("matmul", Work::matmul)
      .value("attention", Work::attention);

  nb::class_<Region>(m, "Region").def_ro("work", &Region::work).def_ro("items", &Region::items);

  nb::class_<View>(m, "View").def(nb::init<int, int, int>());

  nb::class_<Program>(m, "Program")
      .def(nb::new_([](const std::string& kernels, std::shared_ptr<ThreadPool> pool, Caches caches,
                       std::shared_ptr<PageStore> states, std::shared_ptr<PageStore> records) {
             return std::make_shared<Program>(kernels_named(kernels), pool, caches,
                                              StateStores{states, records});
           }),
           nb::arg(), nb::arg(), nb::arg(), nb::arg("states") = nb::none(),
           nb::arg("records") = nb::none())
      .def("seconds", &Program::seconds, Unlocked())
      .def("regions", &Program::regions, Unlocked())
      .def("experts_read", &Program::experts_read, Unlocked())
      .def("add_register", &Program::add_register)
      .def("add", add, nb::arg(), nb::arg(), nb::arg("operands") = nb::tuple(),
           nb::arg("numbers") = nb::tuple(), nb::arg("vectors") = nb::tuple(),
           nb::arg("matrices") = nb::tuple())
      .def("run", run, nb::arg(), nb::arg(), nb::arg("clamped") = nb::none(),
           nb::arg("states") = nb::tuple());
}

void bind_sampling(nb::module_& m) {
  m.def("top_k", [](In<float, 1> logits, int k) {
    const int width = dimension(logits.size());
    require(k >= 1 && k <= kMaxTopK, "k is out of range");
    const size_t n = std::min(k, width);
    auto ids = std::make_unique<int32_t[]>(n);
    auto values = std::make_unique<float[]>(n);
    const FloatMode mode;
    best_kernels().top_k(aligned_data(logits), width, int(n), ids.get(), values.get());
    return std::tuple(to_numpy(std::move(ids), {n}), to_numpy(std::move(values), {n}));
  });

  m.def("log_sum_exp", [](In<float, 1> logits) {
    const FloatMode mode;
    return best_kernels().log_sum_exp(aligned_data(logits), dimension(logits.size()));
  });

  m.def("gumbel", [](uint64_t seed, uint64_t position, In<int32_t, 1> tokens) {
    const Noise noise(seed, position);
    const int32_t* ids = aligned_data(tokens);
    auto values = std::make_unique<double[]>(tokens.size());
    const FloatMode mode;
    for (size_t i = 0; i < tokens.size(); ++i) values[i] = noise.gumbel(ids[i]);
    return to_numpy(std::move(values), {tokens.size()});
  });

  m.def("gumbel_argmax",
        [](uint64_t seed, uint64_t position, In<float, 1> logits, double temperature) {
          const int width = dimension(logits.size());
          int32_t largest;
          float value;
          const FloatMode mode;
          best_kernels().top_k(aligned_data(logits), width, 1, &largest, &value);
          return Noise(seed, position).argmax(logits.data(), width, temperature, largest);
        });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model that is still loaded at exit is no leak
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  m.attr("MAX_CHOSEN") = kMaxChosen;
  m.attr("MAX_TAPS") = kMaxTaps;
  m.attr("STATE_STRIP") = kStateStrip;
  m.attr("PAGE_SLOTS") = kPageSlots;
  m.attr("MAX_TOP_K") = kMaxTopK;
  m.attr("MAX_THREADS") = ThreadPool::kMaxThreads;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  m.def("is_intel", is_intel);
  m.def("read_bandwidth", read_bandwidth, Unlocked());
  m.def(
      "peak_arithmetic",
      [](const std::string& kernels, Format format, ThreadPool& pool) {
        return peak_arithmetic(kernels_named(kernels).formats[int(format)], pool);
      },
      Unlocked());
  bind_storage(m);
  bind_program(m);
  bind_sampling(m);
}
