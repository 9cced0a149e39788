// The `_native` module. It trusts the addresses that it is given: `ops/cpu/` checks shapes and
// keeps the operands alive. `_native.pyi` is generated from it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <stdexcept>

#include "kernel_sets.h"
#include "kernels/logits_processor.h"
#include "runtime/shared_group.h"
#include "runtime/thread_pool.h"

namespace nb = nanobind;

namespace truedraft {

// An address from Python, where 0 stands for an absent operand.
struct Address {
  uintptr_t value;

  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace truedraft

template <>
struct nb::detail::type_caster<truedraft::Address> {
  NB_TYPE_CASTER(truedraft::Address, const_name("int"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    return try_cast(source, value.value);
  }
};

namespace truedraft {
namespace {

const KernelSet& kernel_set_named(const std::string& name) {
  if (const KernelSet* set = find_kernel_set(name)) return *set;
  throw std::invalid_argument("this CPU has no kernel set named " + name);
}

// Ops in the order that they were recorded, replayed by one call.
struct Program {
  ThreadPool& pool;
  const KernelSet& kernels;
  std::vector<Task> tasks = {};
  std::deque<Matmul> products = {};
};

// The array that a recorded `ProcessLogits` reads. Python fills it in between runs.
struct LogitsTable {
  std::vector<LogitsParams> rows;
};

template <class Operand, class... Fields>
void bind_operand(nb::module_& module, const char* name) {
  nb::class_<Operand>(module, name).def("__init__", [](Operand* self, Fields... fields) {
    new (self) Operand{fields...};
  });
}

template <class... Fields, class Op>
void bind_op(nb::class_<Program>& program, const char* name, Kernel<Op> KernelSet::* kernel) {
  program.def(name, [kernel](Program& self, Fields... fields) {
    self.tasks.push_back([run = self.kernels.*kernel, op = Op{fields...}](const Worker& worker) {
      run(op, worker);
    });
  });
}

void record_product(Program& self, const Matmul& op, bool in_integers, int64_t weight_bytes) {
  // Which experts will be read is not known in time.
  if (!self.products.empty() && !op.starts) {
    self.products.back().following = {op.weight.data, weight_bytes};
  }
  self.tasks.push_back(
      [run = in_integers ? self.kernels.quantized_matmul : self.kernels.matmul,
       &own = self.products.emplace_back(op)](const Worker& worker) { run(own, worker); });
}

void bind_formats(nb::module_& module) {
  nb::enum_<Format> formats(module, "Format");
  formats.value("bf16", Format::bf16)
      .value("f16", Format::f16)
      .value("f32", Format::f32)
      .value("fp8", Format::fp8);
  for (int i = 0; i < kCodingCount; ++i) formats.value(kCodings[i].name, coded_format(i));
  auto named = [](auto member, std::vector<std::string> names) {
    return [=](const Coding& self) { return names[self.*member]; };
  };
  nb::class_<Coding>(module, "Coding")
      .def_ro("bits", &Coding::bits)
      .def_ro("zero", &Coding::zero)
      .def_ro("group", &Coding::group)
      .def_ro("parts", &Coding::parts)
      .def_ro("unit", &Coding::unit)
      .def_prop_ro("scale", named(&Coding::scale, {"f16", "bf16", "f32", "e8m0"}))
      .def_prop_ro("subscale", named(&Coding::subscale, {"none", "byte", "nibble", "odd", "e4m3"}))
      .def_prop_ro("offset", named(&Coding::offset, {"symmetric", "minimum", "zero_point"}))
      .def_prop_ro("levels", named(&Coding::levels, {"linear", "table", "grid", "floating"}))
      .def_prop_ro(
          "values",
          [](const Coding& self) { return std::vector<int>(self.values, self.values + 16); })
      .def_prop_ro("header_bytes", header_bytes)
      .def_prop_ro("sums_by_group", sums_by_group)
      .def("panel_bytes", panel_bytes);
  module.def("coding", [](Format format) -> std::optional<Coding> {
    if (!is_coded(format)) return std::nullopt;
    return kCodings[coding_index(format)].coding;
  });
}

void bind_operands(nb::module_& module) {
  using A = Address;
  nb::enum_<Scoring>(module, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrt_softplus", Scoring::sqrt_softplus);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("swiglu", Epilogue::swiglu)
      .value("up", Epilogue::up);
  nb::enum_<Glu>(module, "Glu")
      .value("swiglu", Glu::swiglu)
      .value("geglu", Glu::geglu)
      .value("swiglu_oai", Glu::swiglu_oai);
  nb::enum_<Activation>(module, "Activation")
      .value("identity", Activation::identity)
      .value("sigmoid", Activation::sigmoid)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("signed_sqrt", Activation::signed_sqrt);
  bind_operand<Rows, A, int64_t, int, A>(module, "Rows");
  bind_operand<Packed, A, Format, int, int, A, A>(module, "Packed");
  bind_operand<Layout, A, A, A, A, A, A>(module, "Layout");
  bind_operand<Window, int, int, bool>(module, "Window");
  bind_operand<KvPages, A, Format, int, int, int>(module, "KvPages");
  bind_operand<Matmul, Rows, Packed, A, Epilogue, bool, A, Rows, float, Glu, int, A, A>(module,
                                                                                        "Matmul");
  bind_operand<Routes, int, A, A, A, A, A, A>(module, "Routes");
  bind_operand<RowPages, A, Format, int, int, A, int>(module, "RowPages");
  bind_operand<Entries, RowPages, RowPages>(module, "Entries");
  bind_operand<Selection, A, int>(module, "Selection");
  bind_operand<States, A, int64_t, A, A, A>(module, "States");
}

void set_lists(LogitsParams& params, nb::bytes seen, int prompt_count, nb::bytes biases,
               std::optional<nb::bytes> allowed) {
  params.seen = static_cast<const int32_t*>(seen.data());
  params.seen_count = seen.size() / sizeof(int32_t);
  params.prompt_count = prompt_count;
  params.biases = static_cast<const Bias*>(biases.data());
  params.bias_count = biases.size() / sizeof(Bias);
  params.allowed = allowed ? static_cast<const uint32_t*>(allowed->data()) : nullptr;
}

void bind_logits_params(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<LogitsParams> params(module, "LogitsParams");
  params.def("set_lists", set_lists, "seen"_a, "prompt_count"_a, "biases"_a, "allowed"_a.none());
#define BIND_OPTION(type, name) params.def_rw(#name, &LogitsParams::name);
  FOR_EACH_SAMPLING_OPTION(BIND_OPTION)
#undef BIND_OPTION
  nb::class_<LogitsTable>(module, "LogitsTable")
      .def("__init__", [](LogitsTable* self,
                          size_t rows) { new (self) LogitsTable{std::vector<LogitsParams>(rows)}; })
      .def(
          "row", [](LogitsTable& self, size_t row) { return &self.rows.at(row); },
          nb::rv_policy::reference_internal)
      .def("data_ptr",
           [](LogitsTable& self) { return reinterpret_cast<uintptr_t>(self.rows.data()); });
}

void bind_runtime(nb::module_& module) {
  nb::class_<ThreadPool>(module, "ThreadPool").def(nb::init<std::vector<int>, bool>());
  nb::class_<SharedGroup>(module, "SharedGroup")
      .def(nb::init<const std::string&, int, int, int>(), nb::call_guard<nb::gil_scoped_release>())
      .def("failed", &SharedGroup::failed)
      .def("leave", &SharedGroup::leave);
}

void bind_program(nb::module_& module) {
  using A = Address;
  nb::class_<Program> program(module, "Program");
  program
      .def(
          "__init__",
          [](Program* self, ThreadPool& pool, const std::string& kernel_set) {
            new (self) Program{pool, kernel_set_named(kernel_set)};
          },
          nb::keep_alive<1, 2>())
      .def(
          "run", [](Program& self) { self.pool.run(self.tasks); },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "all_gather",
          [](Program& self, SharedGroup& group, Rows x, std::vector<int> edges) {
            if (x.columns > SharedGroup::max_columns())
              throw std::length_error("a row is too wide to gather");
            self.tasks.push_back(
                [&group, x, edges](const Worker& worker) { group.all_gather(x, edges, worker); });
          },
          nb::keep_alive<1, 2>());
  program.def("matmul", record_product);
  bind_op<Rows, Scoring, A, int, int, A, int, A, bool, float, Routes, A>(program, "route",
                                                                         &KernelSet::route);
  bind_op<Rows, Routes, Epilogue, Rows>(program, "mix_experts", &KernelSet::mix_experts);
  bind_op<Packed, Format, A>(program, "quantize", &KernelSet::quantize);
  bind_op<Rows, int, A, A, float, Epilogue, Rows>(program, "rms_norm", &KernelSet::rms_norm);
  bind_op<Rows, Rows, Activation, Epilogue, Rows>(program, "gate", &KernelSet::gate);
  bind_op<Rows, Activation, Epilogue, Rows>(program, "activate", &KernelSet::activate);
  bind_op<A, Packed, int, int, float, Rows>(program, "embed", &KernelSet::embed);
  bind_op<A, A, Layout, RowPages, int, int, int, A, A, A, int, int, A, int64_t>(
      program, "hash_ngrams", &KernelSet::hash_ngrams);
  bind_op<Rows, Rows>(program, "merge_owned", &KernelSet::merge_owned);
  bind_op<Rows, A, Rows>(program, "select_rows", &KernelSet::select_rows);
  bind_op<Rows, A, Rows>(program, "select_columns", &KernelSet::select_columns);
  bind_op<Rows, A, int, Rows, Layout, Epilogue, Rows>(program, "convolve", &KernelSet::convolve);
  bind_op<A, int, A, Rows>(program, "rope_angles", &KernelSet::rope_angles);
  bind_op<Rows, Rows, Rows, A, A, float, Rows, Layout, KvPages>(program, "rope_and_cache",
                                                                &KernelSet::rope_and_cache);
  bind_op<Rows, Layout, Window, KvPages, int, int, float, A, int64_t, Rows, float, A, Selection,
          int>(program, "attention", &KernelSet::attention);
  bind_op<Rows, int, int, Rows, bool>(program, "rotate_pairs", &KernelSet::rotate_pairs);
  bind_op<Rows, Layout, RowPages>(program, "store_rows", &KernelSet::store_rows);
  bind_op<RowPages, Layout, int, bool, A, Rows>(program, "compress", &KernelSet::compress);
  bind_op<Rows, Rows, Layout, Entries, A, int64_t, Selection>(program, "select_entries",
                                                              &KernelSet::select_entries);
  bind_op<Rows, int, Layout, Entries, Selection, RowPages, Window, A, float, Rows>(
      program, "latent_attention", &KernelSet::latent_attention);
  bind_op<Rows, A, int, Layout, States, Rows, bool>(program, "convolve_history",
                                                    &KernelSet::convolve_history);
  bind_op<Rows, Rows, Rows, Rows, Rows, A, A, int, int, int, Layout, States, Rows>(
      program, "delta_rule", &KernelSet::delta_rule);
  bind_op<Rows, A, A, int, int, float>(program, "stream_weights", &KernelSet::stream_weights);
  bind_op<Rows, int, Rows, Rows, Rows, Rows>(program, "blend_streams", &KernelSet::blend_streams);
  bind_op<Rows, float, float>(program, "soft_cap", &KernelSet::soft_cap);
  bind_op<Rows, Rows, Rows, Packed, Rows>(program, "rescore", &KernelSet::rescore);
  bind_op<Rows, int, A, A, Rows>(program, "pick", &KernelSet::pick);
  bind_op<Rows, Rows>(program, "top_logits", &KernelSet::top_logits);
  bind_op<Rows, A, A, Rows>(program, "process_logits", &KernelSet::process_logits);
  bind_op<A, int64_t, int, int>(program, "read_memory", &KernelSet::read_memory);
  bind_op<int64_t>(program, "arithmetic", &KernelSet::arithmetic);
  bind_op<int64_t>(program, "integer_arithmetic", &KernelSet::integer_arithmetic);
}

}  // namespace
}  // namespace truedraft

NB_MODULE(_native, module) {
  using namespace truedraft;
  // Threads that are still running at exit may hold instances, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("MAX_LATENT_DIM") = kMaxLatentDim;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_STREAMS") = kMaxStreams;
  module.attr("MAX_TAPS") = kMaxTaps;
  module.attr("UNLIMITED") = Window::kUnlimited;
  module.attr("PICK_CHOICES") = kPickChoices;
  module.attr("TOP_LOGPROBS") = kTopLogprobs;
  module.attr("CANDIDATE_BYTES") = sizeof(Candidate);
  module.attr("PROBE_FLOPS") = Arithmetic::kProbeFlops;
  module.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : supported_kernel_sets()) names.push_back(set->name);
    return names;
  });
  module.def("amx_obstacle", amx_obstacle);
  bind_formats(module);
  bind_operands(module);
  bind_logits_params(module);
  bind_runtime(module);
  bind_program(module);
}
