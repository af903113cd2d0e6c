// What is inferred of a tensor or a call, for tests.
#include "infer/inference.h"

#include <vector>

#include "bindings/bindings.h"
#include "fx/fx.h"
#include "python/objects.h"
#include "python/plain_data.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

Ref to_python(const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::Constant) return outcome.object;
  if (outcome.kind == Outcome::Kind::Tensor) {
    return dict_with({{"meta", make_str(to_string(outcome.meta))},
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
    return dict_with({{"refusal", make_str(kKinds[static_cast<int>(inference.refusal->kind)])},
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
  return dict_with({{"refusal", none()},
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

PyMethodDef functions[] = {
    {"_infer", infer_only_call, METH_VARARGS,
     "_infer(gm, example_inputs): what is inferred for the call that follows the graph's inputs."},
    {"_describe", describe_tensor, METH_O, "_describe(tensor): its metadata as text, or None."},
    {}};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
