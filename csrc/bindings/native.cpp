// The native backend, and windows onto tensor inference and the CUDA compiler for the tests.
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "fx/fx.h"
#include "infer/inference.h"
#include "log/log.h"
#include "passes/inline_subgraphs.h"
#include "python/objects.h"
#include "runtime/callable.h"
#include "runtime/cuda_sources.h"
#include "targets/cuda/compiler.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

PyObject* thaw_weight(PyObject* /*module*/, PyObject* weight) {
  return at_boundary([&] {
    thaw(weight);
    return none();
  });
}

PyObject* native_backend(PyObject* /*module*/, PyObject* args) {
  PyObject* graph_module = nullptr;
  PyObject* example_inputs = nullptr;
  int uses_cuda_graphs = 1;
  int freezes_weights = 0;
  if (PyArg_ParseTuple(args, "OO|pp:native_backend", &graph_module, &example_inputs, &uses_cuda_graphs,
                       &freezes_weights) == 0)
    return nullptr;
  return at_boundary([&] {
    const Ref examples = steal_or_throw(PySequence_Tuple(example_inputs));
    const Ref meta = optional_attribute(graph_module, "meta");
    PyObject* stub = meta && PyDict_Check(meta.get()) ? PyDict_GetItem(meta, "stub"_py) : nullptr;
    Executor executor(Script(inline_subgraphs(from_fx(graph_module), graph_module), graph_module),
                      tuple_items(examples), stub != nullptr ? str_of(stub) : "a graph",
                      {uses_cuda_graphs != 0, freezes_weights != 0});
    const std::int64_t operations = executor.script().graph.operation_count();
    const std::int64_t in_python = executor.account().python_operations;
    log::write(log::Topic::Timing,
               "native: " + std::to_string(in_python) + " of " + std::to_string(operations) +
                   " operations call back into Python",
               {{"operations", operations}, {"python_operations", in_python}});
    return make_callable(std::move(executor));
  });
}

Ref make_dict(std::initializer_list<std::pair<const char*, Ref>> entries) {
  Ref dict = steal_or_throw(PyDict_New());
  for (const auto& [name, value] : entries) check(PyDict_SetItemString(dict, name, value));
  return dict;
}

Ref to_python(const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::Constant) return outcome.object;
  if (outcome.kind == Outcome::Kind::Tensor) {
    return make_dict({{"meta", make_str(to_string(outcome.meta))},
                      {"same_as", make_int(outcome.same_as)},
                      {"view_of", make_int(outcome.view_of)}});
  }
  std::vector<Ref> items;
  items.reserve(outcome.items.size());
  for (const Outcome& item : outcome.items) items.push_back(to_python(item));
  return make_list(items);
}

Ref to_python(const Inference& inference) {
  if (inference.refusal) {
    constexpr const char* kKinds[] = {"reads_data", "data_dependent_shape", "raises", "unsupported"};
    return make_dict({{"refusal", make_str(kKinds[static_cast<int>(inference.refusal->kind)])},
                      {"message", make_str(inference.refusal->message)}});
  }
  std::vector<Ref> written;
  std::vector<Ref> changed;
  written.reserve(inference.written.size());
  changed.reserve(inference.changed.size());
  for (const int operand : inference.written) written.push_back(make_int(operand));
  for (const auto& [operand, meta] : inference.changed) {
    changed.push_back(make_tuple({make_int(operand), make_str(to_string(meta))}));
  }
  return make_dict({{"refusal", none()},
                    {"outcome", to_python(inference.outcome)},
                    {"written", make_list(written)},
                    {"changed", make_list(changed)},
                    {"mutates", make_bool(inference.effects.mutates)},
                    {"is_random", make_bool(inference.effects.is_random)},
                    {"can_fail_on_data", make_bool(inference.effects.can_fail_on_data)},
                    {"runs_kernels", make_bool(inference.runs_kernels)},
                    {"holds_for_any_number", make_bool(inference.holds_for_any_number)},
                    {"is_lowered", make_bool(inference.lowering != nullptr)}});
}

TensorMeta describe_or_throw(PyObject* tensor) {
  std::optional<TensorMeta> meta = describe(tensor);
  if (!meta)
    throw_python(PyExc_TypeError, "expected an ordinary strided tensor, got " + type_name(Py_TYPE(tensor)));
  return *std::move(meta);
}

PyObject* infer_only_call(PyObject* /*module*/, PyObject* args) {
  PyObject* graph_module = nullptr;
  PyObject* example_inputs = nullptr;
  if (PyArg_ParseTuple(args, "OO:_infer", &graph_module, &example_inputs) == 0) return nullptr;
  return at_boundary([&] {
    const Graph graph = from_fx(graph_module);
    const Ref inputs = steal_or_throw(PySequence_Tuple(example_inputs));
    const auto examples = tuple_items(inputs);
    const auto call = static_cast<NodeId>(examples.size());
    if (call >= graph.size() ||
        (graph[call].kind != Node::Kind::CallFunction && graph[call].kind != Node::Kind::CallMethod)) {
      throw_python(PyExc_ValueError, "expected a graph of one input for each example, and then a call");
    }
    std::vector<std::optional<TensorMeta>> metas;
    for (PyObject* example : examples) {
      const bool is_number = PyLong_Check(example) || PyFloat_Check(example);
      metas.push_back(is_number ? std::nullopt : std::optional(describe_or_throw(example)));
    }
    std::vector<Operand> operands;
    for_each_use(graph[call], [&](NodeId used) {
      const std::optional<TensorMeta>& meta = metas.at(used);
      operands.push_back(meta ? Operand{.tensor = &*meta} : Operand{.number = examples[used]});
    });
    return to_python(*infer(graph[call], operands));
  });
}

PyObject* describe_tensor(PyObject* /*module*/, PyObject* tensor) {
  return at_boundary([&] {
    const std::optional<TensorMeta> meta = describe(tensor);
    return meta ? make_str(to_string(*meta)) : none();
  });
}

PyObject* list_cuda_sources(PyObject* /*module*/, PyObject* text) {
  return at_boundary([&] {
    std::vector<Ref> sources;
    for (const std::string& source : cuda_sources(str_of(text))) sources.push_back(make_str(source));
    return make_list(sources);
  });
}

PyObject* compile_cuda(PyObject* /*module*/, PyObject* args) {
  const char* source = nullptr;
  int architecture = 0;
  if (PyArg_ParseTuple(args, "si:_compile_cuda", &source, &architecture) == 0) return nullptr;
  return at_boundary([&] {
    const std::string code = cuda::compile(source, architecture, cuda::kernel_folder());
    return steal_or_throw(PyBytes_FromStringAndSize(code.data(), std::ssize(code)));
  });
}

PyMethodDef functions[] = {
    {"_cuda_sources", list_cuda_sources, METH_O,
     "_cuda_sources(ir)\n--\n\nThe kernels of a function for a GPU."},
    {"_compile_cuda", compile_cuda, METH_VARARGS,
     "_compile_cuda(source, architecture)\n--\n\nIts machine code."},
    {"native_backend", native_backend, METH_VARARGS,
     "native_backend(gm, example_inputs, cuda_graphs=True, freezing=False, /)\n--\n\nA callable that runs "
     "the graph from "
     "C++."},
    {"thaw", thaw_weight, METH_O, "thaw(weight, /)\n--\n\nDrops what freezing has kept of it."},
    {"_infer", infer_only_call, METH_VARARGS,
     "_infer(gm, example_inputs)\n--\n\nWhat is inferred for the call that follows the graph's inputs."},
    {"_describe", describe_tensor, METH_O, "_describe(tensor)\n--\n\nIts metadata as text, or None."},
    {}};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
