// The path of a torch operation: arguments, inference, effects, results.
#include <algorithm>
#include <functional>

#include "graph/first_uses.h"
#include "infer/inference.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/deferred.h"
#include "trace/recording.h"
#include "trace/sizes.h"
#include "trace/subgraphs.h"
#include "trace/tensors.h"
#include "trace/torch_function.h"

namespace torchtrace {
namespace {

// One call on its way into the graph. Until it is recorded, its arguments refer to operands, not to nodes,
// so that asking about a tensor doesn't make it an input.
class Operation {
 public:
  Operation(Trace& trace, Node::Kind kind, PyObject* target, const Args& args) : trace_(trace) {
    node_ = {.kind = kind, .target = Ref::create(target)};
    for (Value* value : args.positional) node_.args.push_back(to_argument(value));
    for (const auto& [name, value] : args.keywords)
      node_.kwargs.push_back({Ref::create(name), to_argument(value)});
  }

  bool has_tensors() const { return std::ranges::any_of(operands_, &Operand::tensor); }

  bool has_unknown_sizes() const { return any_tensor(&Tensor::has_unknown_sizes); }
  bool has_symbolic_ints() const {
    return std::ranges::any_of(operands_, [](const Operand& operand) { return operand.size.has_value(); });
  }

  // Pins the numbers that vary, but for the ints whose symbols may stay. True if there were any.
  bool pin_numbers(bool may_keep_symbols) {
    bool found = false;
    for (std::size_t i = 0; i < values_.size(); ++i) {
      const Operand& operand = operands_[i];
      if (operand.tensor != nullptr || (may_keep_symbols && operand.size)) continue;
      // The operations of a subgraph have already pinned the floats that they depend on.
      if (PyFloat_Check(operand.number) && runs_subgraph(node_.target)) continue;
      trace_.pin(values_[i]);
      found = true;
    }
    return found;
  }

  // Whether the conditions so far leave some int that varies only one value.
  bool has_fixed_int() const {
    return std::ranges::any_of(operands_, [&](const Operand& operand) {
      return operand.size && trace_.recording.sizes.symbols.simplified(*operand.size).is_constant();
    });
  }

  bool reshapes_an_operand(const Inference& inference) const {
    return std::ranges::any_of(inference.changed,
                               [&](const auto& change) { return is_reshaped(change.first, change.second); });
  }

  std::shared_ptr<const Inference> infer_from_example() const {
    return torchtrace::infer_from_example(node_, operands_);
  }
  PyObject* subject() const {
    return node_.target.get() == global<"builtins", "getattr">() ? node_.args[1].constant : node_.target;
  }

  std::shared_ptr<const Inference> infer() const { return torchtrace::infer(node_, operands_); }

  Value* record(const Inference& inference, bool are_sizes_known) {
    are_sizes_known_ = are_sizes_known;
    is_in_place_ = inference.effects.mutates;
    prepare_for_effects(inference);
    for (Argument& argument : node_.args) link(argument);
    for (Keyword& keyword : node_.kwargs) link(keyword.value);
    node_.effects = inference.effects;
    node_.effects.can_fail_on_data |= !are_sizes_known;
    // As dropout would be, if the example were not empty.
    node_.effects.is_random |= !are_sizes_known && !inference.runs_kernels;
    trace_.recording.is_random |= node_.effects.is_random;
    trace_.recording.is_generalised |= !are_sizes_known;
    const bool may_fail = node_.effects.can_fail_on_data || may_overlap(inference);
    const NodeId id = add_operation(trace_, std::move(node_), may_fail);
    ++trace_.recording.tensor_operations;
    for (const auto& [operand, meta] : inference.changed) change(tensor(operand), meta);
    return result(inference.outcome, id);
  }

 private:
  bool is_reshaped(int operand, const TensorMeta& after) const {
    return after.sizes != tensor(operand)->meta->sizes || after.strides != tensor(operand)->meta->strides;
  }

  bool any_tensor(const auto& test) const {
    return std::ranges::any_of(values_, [&](Value* value) {
      return as<Tensor>(value) != nullptr && std::invoke(test, as<Tensor>(value));
    });
  }

  Tensor* tensor(int operand) const { return static_cast<Tensor*>(values_[operand]); }

  Argument operand(Value* value, Operand description) {
    values_.push_back(value);
    operands_.push_back(description);
    return Argument::of_node(first_uses_.add(value));
  }

  Argument to_argument(Value* value) {
    descend(trace_);
    value = resolve(value);
    if (Tensor* tensor = as<Tensor>(value)) return operand(value, {.tensor = &meta_of(trace_, tensor)});
    if (is_variable(value) && is_tensor_or_number(value)) {
      const std::optional<Size> size = size_of(trace_, value->source);
      if (!size || !size->is_constant()) return operand(value, {.number = value->real, .size = size});
      trace_.pin(value);
    }
    if (value->kind == Value::Kind::Tuple || value->type == &PyList_Type || value->type == &PySlice_Type ||
        value->type == &PyDict_Type) {
      return to_structure(trace_, value, [&](Value* part) { return to_argument(part); });
    }
    Ref plain = to_plain(trace_, value);
    if (!plain) graph_break(Reason::TensorOperation, "an argument of type " + type_name(value));
    return Argument::of_constant(std::move(plain));
  }

  void link(Argument& argument) {
    if (argument.kind == Argument::Kind::Node) argument.node = node_of(trace_, values_[argument.node]);
    for (Argument& item : argument.items) link(item);
  }

  void prepare_for_effects(const Inference& inference) {
    const bool can_fail = inference.effects.can_fail_on_data || !are_sizes_known_;
    if (inference.warns && trace_.settings.may_break) keep_place_of_warning();
    for (const int operand : inference.written) {
      Tensor* base = tensor(operand)->base;
      separate_snapshots_from(base);
      auto& written = trace_.recording.written_inputs;
      if (base->is_outside() && std::ranges::find(written, base) == written.end()) written.push_back(base);
      if (base->is_outside()) trace_.exits.commit();
      // Neither a write that fails part-way nor one through `.data` moves a version.
      trace_.recording.has_unseen_writes |= base->is_outside() && (can_fail || tensor(operand)->is_detached);
    }
    // The operations of a subgraph have answered for themselves.
    if (inference.warns || (inference.runs_foreign_code && !runs_subgraph(node_.target)))
      commit_other_effect();
    if (inference.runs_foreign_code && trace_.settings.may_break)
      share_with_listeners(
          trace_, call_python(global<"torchtrace._tracing.deferred", "state_of_operator">(), node_.target));
    const auto is_shared = [&](int operand) { return tensor(operand)->base->is_outside(); };
    if (trace_.has_put_off_print &&
        (inference.effects.is_random || std::ranges::any_of(inference.written, is_shared)))
      graph_break(Reason::TensorOperation, "it writes or draws random numbers after a print, which may fail");
    for (const auto& [operand, meta] : inference.changed) {
      // Guards don't tell whether another input is the same tensor, whose shape would change too.
      if (is_reshaped(operand, meta) && tensor(operand)->is_outside())
        graph_break(Reason::TensorOperation, "reshaping an input in place");
      if (tensor(operand)->base->is_outside()) trace_.mark_written(tensor(operand)->base);
      if (tensor(operand)->base->is_outside() && inference.written.empty()) commit_other_effect();
      separate_snapshots_from(tensor(operand)->base);
    }
  }

  void commit_other_effect() {
    trace_.exits.commit();
    trace_.recording.has_other_effects = true;
  }

  // A graph gives its warnings when it has run, and before the output that was put off.
  void keep_place_of_warning() {
    if (std::ranges::any_of(trace_.effects, &Effect::is_output) || can_warning_raise(trace_))
      graph_break(Reason::TensorOperation, "it warns, which may be an error or follow other output");
  }

  // PyTorch refuses some overlaps between what it writes and what it reads, and any two inputs may have one.
  bool may_overlap(const Inference& inference) const {
    const auto is_shared = [](const Tensor* tensor) { return tensor->base->is_outside(); };
    return std::ranges::any_of(inference.written, [&](int written) {
      const Tensor* target = tensor(written);
      return any_tensor([&](const Tensor* other) {
        return other != target && (other->base == target->base || (is_shared(target) && is_shared(other)));
      });
    });
  }

  // Any two inputs may share memory.
  void separate_snapshots_from(const Tensor* base) {
    std::erase_if(trace_.recording.snapshots, [&](Tensor* snapshot) {
      if (snapshot->base != base && !(snapshot->base->is_outside() && base->is_outside())) return false;
      if (meta_of(trace_, snapshot).requires_grad)
        graph_break(Reason::TensorOperation, "it changes a printed tensor that requires grad");
      const NodeId original = snapshot->node >= 0 ? snapshot->node : node_of(trace_, snapshot->base);
      snapshot->node = add_operation(trace_, {.kind = Node::Kind::CallMethod,
                                              .target = Ref::create("clone"_py),
                                              .args = {Argument::of_node(original)},
                                              .meta = snapshot->meta});
      snapshot->source = kNoSource;
      return true;
    });
  }

  void change(Tensor* changed, const TensorMeta& meta) {
    if (meta.requires_grad != changed->meta->requires_grad) {
      const auto is_other_view = [&](const Tensor* other) {
        return other != changed && other->base == changed->base && other->is_detached == changed->is_detached;
      };
      const bool is_shared =
          changed->base->is_outside() && !changed->is_detached;  // other inputs may be its views
      trace_.recording.has_stale_views |=
          is_shared || (meta.is_leaf && std::ranges::any_of(trace_.recording.tensors, is_other_view));
    }
    // Writing something that requires grad into a view gives its base, and the other views, a history too.
    if (meta.requires_grad && !meta.is_leaf && !changed->meta->requires_grad) {
      for (Tensor* other : trace_.recording.tensors) {
        if (other->base != changed->base || other->is_detached != changed->is_detached) continue;
        other->meta->requires_grad = true;
        other->meta->is_leaf = false;
      }
    }
    changed->meta = meta;
  }

  Value* result(const Outcome& outcome, NodeId id) {
    if (outcome.kind == Outcome::Kind::Constant) return from_plain(trace_, outcome.object);
    if (outcome.kind == Outcome::Kind::Sequence) return sequence_result(outcome, id);
    const bool are_sizes_known = are_sizes_known_ || outcome.meta.sizes.empty();
    if (are_sizes_known) trace_.recording.graph[id].meta = outcome.meta;
    trace_.recording.sizes.are_in_use |= are_sizes_known && outcome.meta.has_symbols();
    // That a call returned its operand for the example's sizes says nothing of the true ones.
    if (outcome.same_as >= 0 && (are_sizes_known_ || is_in_place_)) {
      if (are_sizes_known) tensor(outcome.same_as)->node = id;
      return tensor(outcome.same_as);
    }
    auto* made = trace_.make<Tensor>(global_type<"torch", "Tensor">());
    made->node = id;
    made->meta = outcome.meta;
    made->has_unknown_sizes = !are_sizes_known;
    if (outcome.view_of >= 0) {
      made->base = tensor(outcome.view_of)->base;
      const Node& node = trace_.recording.graph[id];
      made->is_detached = tensor(outcome.view_of)->is_detached || node.target.get() == "detach"_py ||
                          (node.args.size() == 2 && node.args[1].constant.get() == "data"_py);
    }
    trace_.recording.tensors.push_back(made);
    return made;
  }

  Value* sequence_result(const Outcome& outcome, NodeId id) {
    Values items;
    for (const Outcome& item : outcome.items) {
      const NodeId part =
          item.kind == Outcome::Kind::Constant
              ? id
              : add_operation(trace_, {.target = Ref::create(global<"operator", "getitem">()),
                                       .args = {Argument::of_node(id),
                                                Argument::of_constant(make_int(std::ssize(items)))}});
      items.push_back(result(item, part));
    }
    if (as_type(outcome.object) == &PyList_Type) return trace_.list(std::move(items));
    return trace_.tuple(std::move(items), as_type(outcome.object));
  }

  Trace& trace_;
  Node node_;
  Values values_;
  std::vector<Operand> operands_;
  FirstUses<Value*> first_uses_;
  bool are_sizes_known_ = true;
  bool is_in_place_ = false;
};

Value* answer(Trace& trace, const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::Constant) return from_plain(trace, outcome.object);
  if (outcome.kind == Outcome::Kind::Size) return value_of(trace, outcome.size);
  Values items;
  for (const Outcome& item : outcome.items) items.push_back(answer(trace, item));
  return trace.tuple(std::move(items), as_type(outcome.object));
}

bool any_part(const Outcome& outcome, const auto& test) {
  return test(outcome) ||
         std::ranges::any_of(outcome.items, [&](const Outcome& item) { return any_part(item, test); });
}

bool is_tensor(const Outcome& part) { return part.kind == Outcome::Kind::Tensor; }
bool is_fact(const Outcome& part) {
  return part.kind == Outcome::Kind::Size ||
         (part.kind == Outcome::Kind::Constant && part.object.get() != Py_None);
}

std::string name_of(PyObject* callee) {
  const Ref own = optional_attribute(callee, "__name__");
  return own ? str_of(own) : repr_of(callee);
}

// Whether a set of names in torchtrace._tracing.rules has the subject, if that is a name, or else the
// callee's name.
template <Literal Names>
bool is_listed(PyObject* subject, PyObject* callee) {
  const std::string own = name_of(callee);  // as in "unbind.int" for an overload
  const Ref name = PyUnicode_Check(subject) ? Ref::create(subject) : make_str(own.substr(0, own.find('.')));
  return check(PySet_Contains(global<"torchtrace._tracing.rules", Names>(), name)) != 0;
}

[[noreturn]] void refuse(const Refusal& refusal, const std::string& operation) {
  const std::string detail = refusal.message.empty() ? operation : operation + " (" + refusal.message + ")";
  switch (refusal.kind) {
    case Refusal::Kind::ReadsData: graph_break(Reason::TensorData, detail);
    case Refusal::Kind::DataDependentShape: graph_break(Reason::DataDependentShape, detail);
    case Refusal::Kind::Raises: graph_break(Reason::OperationRaises, detail);
    default: graph_break(Reason::TensorOperation, detail);
  }
}

std::pair<Node::Kind, PyObject*> target_for(Trace& trace, PyObject* callee, const Args& args) {
  const bool can_be_method = PyType_HasFeature(Py_TYPE(callee), Py_TPFLAGS_METHOD_DESCRIPTOR) != 0 &&
                             !args.positional.empty() && as<Tensor>(args.positional[0]) != nullptr;
  if (!can_be_method) return {Node::Kind::CallFunction, callee};
  PyObject* name = PyFunction_Check(callee) ? reinterpret_cast<PyFunctionObject*>(callee)->func_name
                                            : PyDescr_NAME(callee);
  PyTypeObject* type = type_of(args.positional[0]);
  if (find_in_mro(type, name) != callee) return {Node::Kind::CallFunction, callee};
  trace.pin(resolve(type_attribute(trace, type, name)));
  if (name == "__getitem__"_py) return {Node::Kind::CallFunction, global<"operator", "getitem">()};
  if (name == "__setitem__"_py) return {Node::Kind::CallFunction, global<"operator", "setitem">()};
  return {Node::Kind::CallMethod, name};
}

}  // namespace

Value* call_torch(Trace& trace, PyObject* callee, const Args& args, bool is_question) {
  if (is_overridden(trace, args))
    return PyFunction_Check(callee) ? nullptr : call_handlers(trace, callee, args);
  const auto [kind, target] = target_for(trace, callee, args);
  check_question(trace, target);
  Operation operation(trace, kind, target, args);
  if (PyFunction_Check(callee) && !operation.has_tensors()) return nullptr;
  auto inference = operation.infer();
  const bool may_keep_symbols =
      !is_question && !inference->refusal && (!operation.has_unknown_sizes() || inference->is_arithmetic);
  if ((!may_keep_symbols || !inference->holds_for_any_number) && operation.pin_numbers(may_keep_symbols))
    return call_torch(trace, callee, args, is_question);

  bool are_sizes_known = !operation.has_unknown_sizes();
  if (inference->refusal && inference->refusal->kind == Refusal::Kind::DataDependentShape &&
      trace.settings.numbers_vary != Variation::Never) {
    inference = operation.infer_from_example();
    are_sizes_known = false;
  }
  if (inference->refusal) refuse(*inference->refusal, name_of(callee));

  const Outcome& outcome = inference->outcome;
  const bool is_answered = is_question && !any_part(outcome, is_tensor);
  if (is_answered && !is_listed<"SIZE_QUESTIONS">(operation.subject(), callee)) return answer(trace, outcome);
  // The answer may depend on more than the metadata that is guarded, as that of x.storage_offset() does.
  if (!is_answered &&
      (any_part(outcome, is_fact) || (!inference->runs_kernels && !any_part(outcome, is_tensor)))) {
    graph_break(Reason::TensorOperation, name_of(callee));
  }
  if (!are_sizes_known) {
    if (is_answered || operation.reshapes_an_operand(*inference) ||
        (operation.has_unknown_sizes() && is_listed<"SIZE_SENSITIVE">(target, callee))) {
      graph_break(Reason::DataDependentShape, "and " + name_of(callee) + " needs to know it");
    }
    return operation.record(*inference, /*are_sizes_known=*/false);
  }
  assume(trace, inference->conditions);
  if (operation.has_fixed_int()) return call_torch(trace, callee, args, is_question);
  trace.recording.sizes.are_in_use |= operation.has_symbolic_ints() && !inference->is_arithmetic;
  return is_answered ? answer(trace, outcome) : operation.record(*inference, /*are_sizes_known=*/true);
}

Value* change_mode(Trace& trace, PyObject* setter, const Args& args) {
  Node node = {.target = Ref::create(setter), .effects = {.sets_mode = true}};
  for (Value* value : args.positional)
    node.args.push_back(Argument::of_constant(Ref::create(trace.pin(require<Constant>(value)))));
  const Modes before = current_modes();
  Value* result = fold(trace, setter, args);
  if (current_modes() != before || args.positional.empty()) {
    add_node(trace, std::move(node));
    trace.recording.mode_changes.push_back({Ref::create(setter), args});
  }
  return result;
}

}  // namespace torchtrace
