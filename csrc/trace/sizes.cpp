#include "trace/sizes.h"

#include <algorithm>
#include <stdexcept>

#include "fx/notes.h"
#include "guards/explain.h"
#include "python/native_function.h"
#include "trace/recording.h"
#include "trace/tensors.h"

namespace torchtrace {
namespace {

using Kind = Source::Kind;

// The first item of a Leaf in torchtrace._fx.sizes.
enum Leaf : std::uint8_t { kSize, kStride, kNumber };

template <typename... Args>
Ref ask_sizes(Trace& trace, const char* method, const Args&... args) {
  Ref& sizes = trace.recording.sizes;
  if (!sizes) sizes = call_python(global<"torchtrace._fx.sizes", "Sizes">());
  return call_python(attribute(sizes, method), args...);
}

// mark_dynamic leaves this attribute, as PyTorch's own does. It affects what is compiled, never the result.
bool is_marked(const Tensor* tensor, int dim) {
  PyObject* marks = PyDict_GetItem(steal_or_throw(PyObject_GenericGetDict(tensor->real, nullptr)),
                                   "_dynamo_dynamic_indices"_py);
  return marks != nullptr && PyAnySet_Check(marks) && check(PySet_Contains(marks, make_int(dim))) != 0;
}

std::vector<std::int64_t> numbers_in(PyObject* tuple) {
  std::vector<std::int64_t> numbers;
  for (PyObject* item : tuple_items(tuple)) numbers.push_back(PyLong_AsLongLong(item));
  return numbers;
}

// How symbols follow the function that computed a source. Null if they don't.
Ref symbolic_form(Trace& trace, const Source& source) {
  if (source.kind != Kind::Call || !std::ranges::all_of(source.operands, [&](SourceId operand) {
        return PyLong_CheckExact(trace.examples[operand].get());
      })) {
    return {};
  }
  Ref form = call_python(global<"torchtrace._fx.sizes", "symbolic_form">(), trace.examples[source.base]);
  return form.get() != Py_None ? form : Ref();
}

bool is_fixed(const Guard& guard) { return guard.source.kind == Kind::Known || guard.constant; }

Ref symbol_of(Trace& trace, SourceId id) {
  descend(trace);
  if (is_fixed(trace.guards[id])) return trace.examples[id];
  const Source source = trace.guards[id].source;
  Ref& symbol = trace.recording.symbols[id];
  if (symbol) return symbol;
  if (const Ref form = symbolic_form(trace, source)) {
    std::vector<Ref> operands;
    operands.reserve(source.operands.size());
    for (const SourceId operand : source.operands) operands.push_back(symbol_of(trace, operand));
    return symbol = steal_or_throw(PyObject_Call(form, torchtrace::make_tuple(operands), nullptr));
  }
  const bool is_of_tensor = source.kind == Kind::TensorSize || source.kind == Kind::TensorStride;
  const Ref leaf = is_of_tensor ? make_tuple({make_int(source.kind == Kind::TensorSize ? kSize : kStride),
                                              make_int(source.base), make_int(source.index)})
                                : make_tuple({make_int(kNumber), make_int(id), make_int(0)});
  return symbol = ask_sizes(trace, "symbol", leaf, trace.examples[id]);
}

Value* value_of_leaf(Trace& trace, const std::vector<std::int64_t>& leaf) {
  const auto source = static_cast<SourceId>(leaf[1]);
  Value*& value = trace.recording.leaves[leaf];
  if (value != nullptr) return value;
  if (leaf[0] == kNumber) {
    value = trace.read({.kind = Kind::Call,
                        .base = trace.source_of(trace.known(as_object(&PyLong_Type))),
                        .operands = {source}});
  } else {
    value = trace.read({.kind = leaf[0] == kSize ? Kind::TensorSize : Kind::TensorStride,
                        .base = source,
                        .index = static_cast<int>(leaf[2])});
  }
  return as_variable(value);
}

// See Formula in torchtrace._fx.sizes.
Value* value_of(Trace& trace, PyObject* formula) {
  if (!PyTuple_Check(formula)) return from_plain(trace, formula);
  const auto parts = tuple_items(formula);
  if (PyLong_Check(parts[0])) return value_of_leaf(trace, numbers_in(formula));
  Values operands;
  for (PyObject* operand : parts.subspan(1)) operands.push_back(value_of(trace, operand));
  Value* result = trace.read_call(parts[0], operands);
  if (result == nullptr) throw std::logic_error("a formula for a size can't be evaluated");
  return as_variable(result);
}

Ref fake_of(Trace& trace, Tensor* tensor) {
  return ask_sizes(trace, "fake", facts_of(*tensor->meta), tensor->layout ? tensor->layout : none());
}

Ref symbolic_argument(Trace& trace, const SymbolicCall& call, const Argument& argument) {
  if (argument.kind == Argument::Kind::Constant) return argument.constant;
  if (argument.kind == Argument::Kind::Node) {
    Value* operand = call.operands[argument.node];
    if (Tensor* tensor = as<Tensor>(operand)) return fake_of(trace, tensor);
    return call.has_symbolic_ints ? symbol_of(trace, operand->source) : operand->real;
  }
  std::vector<Ref> items;
  items.reserve(argument.items.size());
  for (const Argument& item : argument.items) items.push_back(symbolic_argument(trace, call, item));
  return make_structure(argument, items);
}

Ref run_on_fakes(Trace& trace, const SymbolicCall& call, bool gives_operand = false) {
  const Ref args = symbolic_argument(trace, call, Argument::of_items(Argument::Kind::Tuple, call.node.args));
  const Ref kwargs = steal_or_throw(PyDict_New());
  for (const Keyword& keyword : call.node.kwargs)
    check(PyDict_SetItem(kwargs, keyword.name, symbolic_argument(trace, call, keyword.value)));
  return ask_sizes(trace, "call", call.node.target, args, kwargs, make_bool(gives_operand));
}

void list_expectations(Trace& trace, const SymbolicCall& call, const Outcome& outcome,
                       std::vector<Ref>& expected) {
  for (const Outcome& item : outcome.items) list_expectations(trace, call, item, expected);
  if (outcome.kind != Outcome::Kind::Tensor) return;
  const Ref operand =
      outcome.same_as >= 0 ? fake_of(trace, require<Tensor>(call.operands[outcome.same_as])) : none();
  expected.push_back(make_tuple({facts_of(outcome.meta), operand}));
}

bool depends_on(Trace& trace, SourceId id, const auto& test) {
  descend(trace);
  const Guard& guard = trace.guards[id];
  return !is_fixed(guard) && (test(id) || (guard.source.kind == Kind::Call &&
                                           std::ranges::any_of(guard.source.operands, [&](SourceId operand) {
                                             return depends_on(trace, operand, test);
                                           })));
}

bool is_size(Trace& trace, SourceId id) {
  const Kind kind = trace.guards[id].source.kind;
  return kind == Kind::TensorSize || kind == Kind::TensorStride;
}

}  // namespace

void guard_tensor(Trace& trace, Tensor* tensor) {
  TensorMeta pattern = *tensor->meta;
  const TraceSettings& settings = trace.settings;
  const bool is_weight = PyType_IsSubtype(tensor->type, global_type<"torch.nn", "Parameter">()) != 0;
  const std::string name = settings.varying.empty() ? "" : source_name(trace.guards, tensor->source);
  std::vector<Ref> open_sizes;
  std::vector<Ref> open_strides;
  for (int dim = 0; dim < std::ssize(pattern.sizes) && settings.numbers_vary != Variation::Never; ++dim) {
    const auto has_varied = [&](const char* part) {
      return !name.empty() && settings.varying.contains(dimension_name(name, part, dim));
    };
    const bool varies = (settings.numbers_vary == Variation::Always && !is_weight) || has_varied("size") ||
                        is_marked(tensor, dim);
    // Sizes 0 and 1 stay constants: emptiness, broadcasting and contiguity all hang on them.
    open_sizes.push_back(make_bool(varies && pattern.sizes[dim] > 1));
    open_strides.push_back(make_bool(has_varied("stride") && pattern.strides[dim] > 1));
  }
  if (std::ranges::count(open_sizes, Py_True, &Ref::get) +
          std::ranges::count(open_strides, Py_True, &Ref::get) >
      0) {
    const Ref found = ask_sizes(trace, "input", make_int(tensor->source), facts_of(pattern),
                                make_list(open_sizes), make_list(open_strides));
    tensor->layout = Ref::create(tuple_items(found)[0]);
    pattern.sizes = numbers_in(tuple_items(tuple_items(found)[1])[0]);
    pattern.strides = numbers_in(tuple_items(tuple_items(found)[1])[1]);
    trace.recording.symbolic_inputs[tensor->source] = tensor;
    trace.recording.is_generalised = true;
  }
  trace.guards[tensor->source].tensor = std::make_unique<TensorMeta>(std::move(pattern));
}

void specialize(Trace& trace, Tensor* tensor) {
  meta_of(trace, tensor);
  if (tensor->has_unknown_sizes) graph_break(Reason::DataDependentShape, "and here it has to be known");
  if (tensor->layout) ask_sizes(trace, "specialize", std::exchange(tensor->layout, Ref()));
}

bool deserves_symbol(Trace& trace, SourceId source) {
  return trace.settings.numbers_vary == Variation::Always || depends_on(trace, source, [&](SourceId id) {
           return is_size(trace, id) || trace.settings.varying.contains(source_name(trace.guards, id));
         });
}

Ref infer_layouts(Trace& trace, const SymbolicCall& call, const Outcome& outcome) {
  std::vector<Ref> expected;
  list_expectations(trace, call, outcome, expected);
  Ref layouts =
      ask_sizes(trace, "layouts", run_on_fakes(trace, call, outcome.same_as >= 0), make_list(expected));
  return layouts.get() != Py_None ? layouts : Ref();
}

Value* answer_symbolically(Trace& trace, const SymbolicCall& call) {
  const Ref result = run_on_fakes(trace, call);
  if (result.get() == Py_NotImplemented) return nullptr;
  const Ref answer = ask_sizes(trace, "answer", result);
  if (!PyList_Check(answer.get())) return value_of(trace, answer);
  Values items;
  const Ref formulas = steal_or_throw(PyList_AsTuple(answer));
  for (PyObject* formula : tuple_items(formulas)) items.push_back(value_of(trace, formula));
  return trace.tuple(std::move(items), Py_TYPE(result.get()));
}

NodeId size_node(Trace& trace, SourceId id) {
  if (!trace.recording.sizes || !depends_on(trace, id, [&](SourceId other) { return is_size(trace, other); }))
    return -1;
  const Source source = trace.guards[id].source;
  if (is_size(trace, id)) {
    const NodeId tensor = node_of(trace, trace.recording.symbolic_inputs.at(source.base));
    return add_node(trace,
                    {.kind = Node::Kind::CallMethod,
                     .target = Ref::create(source.kind == Kind::TensorSize ? "size"_py : "stride"_py),
                     .args = {Argument::of_node(tensor), Argument::of_constant(make_int(source.index))}});
  }
  Node node = {.target = symbolic_form(trace, source)};
  if (!node.target) return -1;
  for (const SourceId operand : source.operands) {
    node.args.push_back(is_fixed(trace.guards[operand]) ? Argument::of_constant(trace.examples[operand])
                                                        : Argument::of_node(number_node(trace, operand)));
  }
  return add_node(trace, std::move(node));
}

void annotate_symbols(Trace& trace, PyObject* graph_module) {
  const Recording& recording = trace.recording;
  if (!recording.sizes) return;
  const Ref values = steal_or_throw(PyDict_New());
  for (const auto& [node, layout] : recording.layouts) check(PyDict_SetItem(values, make_int(node), layout));
  for (const auto& [source, node] : recording.number_nodes) {
    if (PyLong_CheckExact(trace.examples[source].get()))
      check(PyDict_SetItem(values, make_int(node), symbol_of(trace, source)));
  }
  ask_sizes(trace, "annotate", graph_module, values);
}

void guard_symbols(Trace& trace) {
  if (!trace.recording.sizes) return;
  const Ref conditions = ask_sizes(trace, "conditions");
  for (PyObject* condition : tuple_items(conditions)) {
    if (trace.pin(value_of(trace, condition)) != Py_True)
      throw std::logic_error("a condition on sizes is false from the start");
  }
}

}  // namespace torchtrace
