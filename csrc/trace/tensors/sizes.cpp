#include "trace/tensors/sizes.h"

#include <algorithm>
#include <stdexcept>

#include "guards/explain.h"
#include "infer/size_arithmetic.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/tensors/recording.h"

namespace torchtrace {
namespace {

using Kind = Source::Kind;

// mark_dynamic leaves this attribute, as PyTorch's own does. It affects what is compiled, never the result.
bool is_marked(const Tensor* tensor, int dim) {
  PyObject* marks = PyDict_GetItem(steal_or_throw(PyObject_GenericGetDict(tensor->real, nullptr)),
                                   "_dynamo_dynamic_indices"_py);
  return marks != nullptr && PyAnySet_Check(marks) && check(PySet_Contains(marks, make_int(dim))) != 0;
}

// The range that mark_dynamic was given is guarded, so that backends may count on it.
void assume_marked_ranges(Trace& trace, const Tensor* tensor) {
  PyObject* ranges =
      PyDict_GetItem(steal_or_throw(PyObject_GenericGetDict(tensor->real, nullptr)), "_dynamic_ranges"_py);
  if (ranges == nullptr || !PyDict_Check(ranges)) return;
  Assumptions assumed;
  for (int dim = 0; dim < tensor->meta->rank(); ++dim) {
    PyObject* range = PyDict_GetItem(ranges, make_int(dim));
    if (range == nullptr || !PyTuple_Check(range) || PyTuple_GET_SIZE(range) != 2) continue;
    const Size size = tensor->meta->size(dim);
    for (int side = 0; side < 2; ++side) {
      PyObject* given = tuple_items(range)[side];
      int overflows = 0;
      const Size bound = PyLong_CheckExact(given) ? PyLong_AsLongLongAndOverflow(given, &overflows) : -1;
      if (bound.hint() >= 0) static_cast<void>(side == 0 ? is_at_most(bound, size) : is_at_most(size, bound));
    }
  }
  assume(trace, std::vector(assumed.conditions));
}

Openings openings_of(const Trace& trace, const Tensor* tensor) {
  const TraceSettings& settings = trace.settings;
  const bool is_weight = PyType_IsSubtype(tensor->type, global_type<"torch.nn", "Parameter">()) != 0;
  const std::string name = settings.varying.empty() ? "" : source_name(trace.guards, tensor->source);
  Openings openings;
  for (int dim = 0; dim < tensor->meta->rank() && settings.numbers_vary != Variation::Never; ++dim) {
    const auto has_varied = [&](const char* part) {
      return !name.empty() && settings.varying.contains(dimension_name(name, part, dim));
    };
    openings.sizes.push_back((settings.numbers_vary == Variation::Always && !is_weight) ||
                             has_varied("size") || is_marked(tensor, dim));
    openings.strides.push_back(has_varied("stride"));
  }
  return openings;
}

bool is_fixed(const Guard& guard) { return guard.source.kind == Kind::Known || guard.constant; }

bool is_size(const Source& source) {
  return source.kind == Kind::TensorSize || source.kind == Kind::TensorStride;
}

// `known` remembers the answers, since one number may feed a long chain of others.
bool depends_on(Trace& trace, SourceId id, std::unordered_map<SourceId, bool>& known, const auto& test) {
  descend(trace);
  const Guard& guard = trace.guards[id];
  if (is_fixed(guard)) return false;
  if (const auto found = known.find(id); found != known.end()) return found->second;
  const auto is_affected = [&](SourceId operand) { return depends_on(trace, operand, known, test); };
  const bool depends = test(id) || (guard.source.kind == Kind::Call &&
                                    std::ranges::any_of(guard.source.operands, is_affected));
  return known[id] = depends;
}

bool comes_from_size(Trace& trace, SourceId source) {
  SymbolicSizes& sizes = trace.recording.sizes;
  return !sizes.inputs.empty() && depends_on(trace, source, sizes.comes_from_size,
                                             [&](SourceId id) { return is_size(trace.guards[id].source); });
}

bool deserves_symbol(Trace& trace, SourceId source) {
  return trace.settings.numbers_vary == Variation::Always || comes_from_size(trace, source) ||
         depends_on(trace, source, trace.recording.sizes.has_changed, [&](SourceId id) {
           return trace.settings.varying.contains(source_name(trace.guards, id));
         });
}

bool is_int_arithmetic(const Trace& trace, const Source& source) {
  return source.kind == Kind::Call && symbolic_form(trace.examples[source.base]) != nullptr &&
         std::ranges::all_of(source.operands,
                             [&](SourceId id) { return PyLong_CheckExact(trace.examples[id].get()); });
}

std::optional<Size> in_symbols(Trace& trace, SourceId id) {
  descend(trace);
  SymbolicSizes& sizes = trace.recording.sizes;
  int overflow = 0;
  const std::int64_t hint = PyLong_AsLongLongAndOverflow(trace.examples[id], &overflow);
  if (overflow != 0) return std::nullopt;
  if (is_fixed(trace.guards[id])) return hint;
  if (const auto found = sizes.of_source.find(id); found != sizes.of_source.end())
    return sizes.symbols.simplified(found->second);

  const Source source = trace.guards[id].source;
  std::optional<Size> size;
  if (is_int_arithmetic(trace, source)) {
    Sizes operands;
    for (const SourceId operand : source.operands) {
      if (const std::optional<Size> part = in_symbols(trace, operand)) operands.push_back(*part);
    }
    const Assumptions guarded_to_exist;  // so no divisor is 0
    if (operands.size() == source.operands.size())
      size = apply_to_sizes(trace.examples[source.base], operands);
  }
  if (!size && hint >= -kLargestNumber && hint <= kLargestNumber) {
    size = sizes.symbols.make(hint, /*is_size=*/false);
    sizes.sources[size->symbol()] = {
        .kind = Kind::Call, .base = trace.source_of(trace.known(as_object(&PyLong_Type))), .operands = {id}};
  }
  if (size) sizes.of_source[id] = *size;
  return size;
}

Value* computed(Trace& trace, PyObject* function, const Values& operands) {
  Value* result = trace.read_call(function, operands);
  if (result == nullptr) throw std::logic_error("a formula for a size can't be evaluated");
  return as_variable(result);
}

Value* value_of_symbol(Trace& trace, int symbol) {
  SymbolicSizes& sizes = trace.recording.sizes;
  const Size size = sizes.symbols.all().at(symbol);
  if (const auto found = sizes.values.find(size.form()); found != sizes.values.end()) return found->second;
  Value* value = as_variable(trace.read(sizes.sources.at(symbol)));
  sizes.of_source[value->source] = size;
  return sizes.values[size.form()] = value;
}

void guard_true(Trace& trace, Value* condition) {
  if (trace.pin(condition) != Py_True) throw std::logic_error("a condition on sizes is false from the start");
}

PyObject* function_for(std::string_view sign) {
  if (sign == "==") return global<"operator", "eq">();
  if (sign == "!=") return global<"operator", "ne">();
  return sign == ">=" ? global<"operator", "ge">() : global<"operator", "le">();
}

// See Formula in torchtrace._fx.sizes.
Value* value_of_formula(Trace& trace, PyObject* formula) {
  if (!PyTuple_Check(formula)) return from_plain(trace, formula);
  const auto parts = tuple_items(formula);
  if (parts.size() == 1) return value_of_symbol(trace, static_cast<int>(PyLong_AsLong(parts[0])));
  Values operands;
  for (PyObject* operand : parts.subspan(1)) operands.push_back(value_of_formula(trace, operand));
  return computed(trace, parts[0], operands);
}

class Formulas {
 public:
  explicit Formulas(const Symbols& symbols) : symbols_(symbols) {}

  Ref of(const Size& given) {
    const Size size = symbols_.simplified(given);
    if (size.is_constant()) return make_int(size.hint());
    Ref& formula = made_[size.form()];
    const auto symbol = [](const Atom& atom) { return make_tuple({make_int(atom.symbol)}); };
    const auto apply = [](SizeOp op, const Ref& left, const Ref& right) {
      return make_tuple({Ref::create(symbolic_form(torchtrace::function_for(op))), left, right});
    };
    if (!formula) formula = fold(*size.form(), make_int, symbol, apply);
    return formula;
  }

  Ref of(const Sizes& sizes) {
    std::vector<Ref> formulas(sizes.size());
    std::ranges::transform(sizes, formulas.begin(), [&](const Size& size) { return of(size); });
    return torchtrace::make_tuple(formulas);
  }

 private:
  const Symbols& symbols_;
  std::unordered_map<const Polynomial*, Ref> made_;
};

}  // namespace

void guard_tensor(Trace& trace, Tensor* tensor) {
  SymbolicSizes& sizes = trace.recording.sizes;
  TensorMeta& meta = *tensor->meta;
  const Openings openings = openings_of(trace, tensor);
  if (std::ranges::count(openings.sizes, true) + std::ranges::count(openings.strides, true) > 0)
    meta = with_symbols(meta, openings, sizes.symbols);
  trace.guards[tensor->source].tensor = std::make_unique<TensorPattern>(meta);
  if (!meta.has_symbols()) return;

  for (const Kind kind : {Kind::TensorSize, Kind::TensorStride}) {
    for (int dim = 0; dim < meta.rank(); ++dim) {
      const int symbol = (kind == Kind::TensorSize ? meta.size(dim) : meta.stride(dim)).symbol();
      if (symbol >= 0)
        sizes.sources.try_emplace(symbol, Source{.kind = kind, .base = tensor->source, .index = dim});
    }
  }
  sizes.inputs[tensor->source] = tensor;
  sizes.are_in_use = trace.recording.is_generalised = true;
  assume_marked_ranges(trace, tensor);
}

std::optional<Size> size_of(Trace& trace, SourceId source) {
  const bool is_int = PyLong_CheckExact(trace.examples[source].get());
  return is_int && deserves_symbol(trace, source) ? in_symbols(trace, source) : std::nullopt;
}

Value* value_of(Trace& trace, const Size& size) {
  if (size.is_constant()) return trace.integer(size.hint());
  auto& values = trace.recording.sizes.values;
  if (const auto found = values.find(size.form()); found != values.end()) return found->second;
  Value* value = fold(
      *size.form(), [&](std::int64_t constant) { return trace.integer(constant); },
      [&](const Atom& atom) { return value_of_symbol(trace, atom.symbol); },
      [&](SizeOp op, Value* left, Value* right) { return computed(trace, function_for(op), {left, right}); });
  return values[size.form()] = value;
}

void assume(Trace& trace, std::span<const Condition> conditions) {
  if (conditions.empty()) return;
  for (const Condition& condition : trace.recording.sizes.symbols.assume(conditions)) {
    const auto [left, sign, right] = sides_of(condition);
    guard_true(trace, computed(trace, function_for(sign), {value_of(trace, left), value_of(trace, right)}));
  }
}

void note_cause(Trace& trace, SourceId source) {
  const Frame* frame = comes_from_size(trace, source) ? trace.frame : nullptr;
  if (frame == nullptr) return;
  while (frame->owner != Owner::User && frame->caller != nullptr) frame = frame->caller;
  trace.guards.causes[source] =
      str_of(frame->code->object->co_filename) + ":" + std::to_string(frame->line());
}

NodeId size_node(Trace& trace, SourceId id) {
  if (!comes_from_size(trace, id)) return -1;
  const Source source = trace.guards[id].source;
  if (is_size(source)) {
    const NodeId tensor = node_of(trace, trace.recording.sizes.inputs.at(source.base));
    return add_node(trace,
                    {.kind = Node::Kind::CallMethod,
                     .target = Ref::create(source.kind == Kind::TensorSize ? "size"_py : "stride"_py),
                     .args = {Argument::of_node(tensor), Argument::of_constant(make_int(source.index))}});
  }
  if (!is_int_arithmetic(trace, source)) return -1;
  Node node = {.target = Ref::create(symbolic_form(trace.examples[source.base]))};
  for (const SourceId operand : source.operands) {
    node.args.push_back(is_fixed(trace.guards[operand]) ? Argument::of_constant(trace.examples[operand])
                                                        : Argument::of_node(number_node(trace, operand)));
  }
  return add_node(trace, std::move(node));
}

void annotate_symbols(Trace& trace, const Graph& graph, PyObject* graph_module) {
  SymbolicSizes& sizes = trace.recording.sizes;
  if (!has_symbols(trace)) return;
  Formulas formulas(sizes.symbols);
  const Ref layouts = steal_or_throw(PyDict_New());
  const Ref numbers = steal_or_throw(PyDict_New());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.size) check(PyDict_SetItem(numbers, make_int(id), formulas.of(*node.size)));
    if (!node.meta || !node.meta->has_symbols()) continue;
    check(PyDict_SetItem(
        layouts, make_int(id),
        make_tuple({formulas.of(node.meta->all_sizes()), formulas.of(node.meta->all_strides())})));
  }
  std::vector<Ref> symbols;
  for (const Size& symbol : sizes.symbols.all())
    symbols.push_back(make_tuple({make_int(symbol.hint()), make_bool(symbol.form()->range.lowest > 0)}));
  sizes.for_backend =
      call_python(package::attach_symbols(), graph_module, make_list(symbols), layouts, numbers);
}

void guard_backends_assumptions(Trace& trace) {
  const Ref& symbols = trace.recording.sizes.for_backend;
  if (!symbols) return;
  const Ref conditions = call_python(attribute(symbols, "conditions"));
  for (PyObject* condition : tuple_items(conditions)) guard_true(trace, value_of_formula(trace, condition));
}

}  // namespace torchtrace
