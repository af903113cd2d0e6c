#include "trace/tensors/operation.h"

#include <algorithm>
#include <functional>

#include "infer/targets.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/numpy.h"
#include "trace/effects/deferred.h"
#include "trace/protocols/protocols.h"
#include "trace/rules.h"
#include "trace/tensors/late.h"
#include "trace/tensors/recording.h"
#include "trace/tensors/sizes.h"
#include "trace/tensors/subgraphs.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {
namespace {

// Computing one while tracing must cost next to nothing.
constexpr std::int64_t kLargestLiteral = 4096;

Ref substitute_for(PyObject* target) {
  if (PyUnicode_Check(target) || PyCFunction_Check(target) ||
      check(PyObject_IsTrue(call_python(package::has_substitute(), target))) == 0)
    return {};
  return call_python(package::substitute_for(), target);
}

// x.new(size) makes a tensor of that size, and x.new(tuple) one with those elements.
bool tells_size_from_tuple(PyObject* target) {
  return target == "new"_py ||
         (PyFunction_Check(target) && owner_of(decode(PyFunction_GET_CODE(target))) == Owner::User);
}

bool is_left_out(const Outcome& result) {
  return result.kind == Outcome::Kind::Tensor && result.meta.rank() == 1 && result.meta.sizes[0] == 0;
}

bool is_generator_input(const Trace& trace, Value* value) {
  return type_of(value) == global_type<"torch", "Generator">() && may_be_late(trace) &&
         !trace.settings.is_export;
}

}  // namespace

Operation::Operation(Trace& trace, Node::Kind kind, PyObject* target, const Args& args)
    : trace_(trace), node_{.kind = kind, .target = Ref::create(target)}, substitute_(substitute_for(target)) {
  for (Value* value : args.positional) node_.args.push_back(to_argument(value));
  for (const auto& [name, value] : args.keywords) {
    if (name == "generator"_py && is_generator_input(trace, value)) generator_ = resolve(value);
    node_.kwargs.push_back(
        {Ref::create(name), to_argument(resolve(value) == generator_ ? trace.none() : value)});
  }
}

bool Operation::has_tensors() const { return std::ranges::any_of(operands_, &Operand::tensor); }

bool Operation::has_symbolic_ints() const {
  return std::ranges::any_of(operands_, [](const Operand& operand) { return operand.size.has_value(); });
}

bool Operation::has_late(const PyTypeObject* type) const {
  return std::ranges::any_of(
      values_, [&](Value* value) { return is_late(value) && (type == nullptr || value->type == type); });
}

bool Operation::has_fixed_int() const {
  return std::ranges::any_of(operands_, [&](const Operand& operand) {
    return operand.size && trace_.recording.sizes.symbols.simplified(*operand.size).is_constant();
  });
}

bool Operation::reshapes_an_operand(const Inference& inference) const {
  return std::ranges::any_of(inference.changed,
                             [&](const auto& change) { return is_reshaped(change.first, change.second); });
}

PyObject* Operation::subject() const {
  return node_.target.get() == global<"builtins", "getattr">() ? node_.args[1].constant : node_.target;
}

bool Operation::pin_numbers(bool may_keep_symbols) {
  bool found = false;
  for (std::size_t i = 0; i < values_.size(); ++i) {
    const Operand& operand = operands_[i];
    if (operand.tensor != nullptr || is_late(values_[i]) || (may_keep_symbols && operand.size)) continue;
    // The operations of a subgraph have already pinned the floats that they depend on.
    if (PyFloat_Check(operand.number) && runs_subgraph(node_.target)) continue;
    trace_.pin(values_[i]);
    found = true;
  }
  return found;
}

std::shared_ptr<const Inference> Operation::infer() const {
  if (!substitute_) return torchtrace::infer(node_, operands_);
  Node call = node_;
  call.target = substitute_;
  return torchtrace::infer(call, operands_);
}

std::vector<Ref> Operation::literals() const {
  std::vector<Ref> literals(values_.size());
  for (int i = 0; i < std::ssize(values_); ++i) {
    if (operands_[i].tensor != nullptr) literals[i] = value_of_literal(trace_, tensor(i));
  }
  return literals;
}

std::shared_ptr<const Inference> Operation::infer_from_example() {
  if (RealExamples* real = trace_.settings.real_examples.get(); real != nullptr && generator_ == nullptr) {
    const Node call = linked();
    const auto [entry, is_new] = real->inferences.try_emplace(trace_.recording.graph.size());
    const auto data = is_new ? trace_.preview.operands_of(trace_, call) : std::nullopt;
    if (data) entry->second = torchtrace::infer_from_example(node_, operands_, {.given = *data});
    if (entry->second && trace_.subgraph == nullptr) return entry->second;
  }
  const std::vector<Ref> known = literals();
  std::shared_ptr<const Inference> inference = torchtrace::infer_from_example(node_, operands_, {1, known});
  return inference->refusal ? torchtrace::infer_from_example(node_, operands_, {0, known}) : inference;
}

Steadiness Operation::find_steadiness(const Inference& inference, Evidence evidence) {
  std::vector<Unsteady> unsteady(operands_.size());
  for (int i = 0; i < std::ssize(operands_); ++i) {
    const TensorMeta* meta = operands_[i].tensor;
    if (meta == nullptr) {
      unsteady[i] =
          (is_late(values_[i]) ? !as<Late>(values_[i])->is_steady : operands_[i].size.has_value()) ? 1 : 0;
      continue;
    }
    unsteady[i] = tensor(i)->unsteady_dims;
    for (int dim = 0; dim < meta->rank(); ++dim)
      unsteady[i] |= meta->size(dim).is_constant() ? 0 : Unsteady{1} << dim;
  }
  Node call = node_;
  if (substitute_) call.target = substitute_;
  return torchtrace::find_steadiness(call, operands_, unsteady, inference.outcome, evidence,
                                     evidence == Evidence::Metadata ? std::vector<Ref>() : literals());
}

Value* Operation::record(const Inference& inference, std::optional<Uncertainty> uncertainty) {
  Recording& recording = trace_.recording;
  uncertainty_ = std::move(uncertainty);
  is_in_place_ = inference.effects.mutates;
  is_literal_ = makes_literals(inference);
  prepare_for_effects(inference);
  Node node = linked();
  node.effects = inference.effects;
  if (uncertainty_) {
    node.effects.can_fail_on_data = recording.is_generalised = true;
    // As dropout would be, if the example were not empty.
    node.effects.is_random |= uncertainty_->steadiness.is_random || !inference.runs_kernels;
  }
  node.exit.is_unforeseen = (uncertainty_ && uncertainty_->is_unforeseen) || substitute_;
  recording.is_random |= node.effects.is_random;
  recording.random_operations += node.effects.is_random ? 1 : 0;
  const bool has_effect =
      node.effects.mutates || node.effects.is_random || inference.warns || inference.runs_foreign_code;
  const bool may_fail = node.effects.can_fail_on_data || may_overlap(inference);
  const NodeId id = add_operation(trace_, std::move(node), may_fail);
  ++recording.tensor_operations;
  if (has_effect) trace_.exits.note_effect();
  for (const auto& [operand, meta] : inference.changed) change(tensor(operand), meta);
  if (uncertainty_ && uncertainty_->checks_structure && !expect_structure(trace_, id, inference.outcome))
    graph_break(Reason::DataDependentShape, "and it decides how many results or dimensions there are");
  return result(inference.outcome, id);
}

bool Operation::any_tensor(const std::function<bool(const Tensor*)>& test) const {
  return std::ranges::any_of(
      values_, [&](Value* value) { return as<Tensor>(value) != nullptr && test(as<Tensor>(value)); });
}

bool Operation::is_reshaped(int operand, const TensorMeta& after) const {
  return after.sizes != tensor(operand)->meta->sizes || after.strides != tensor(operand)->meta->strides;
}

Argument Operation::operand(Value* value, Operand description) {
  values_.push_back(value);
  operands_.push_back(description);
  return Argument::of_node(first_uses_.add(value));
}

Argument Operation::to_argument(Value* value) {
  descend(trace_);
  value = resolve(value);
  if (Tensor* tensor = as<Tensor>(value)) return operand(value, {.tensor = &meta_of(trace_, tensor)});
  if (trace_.drawn.contains(value->source) && is_tensor_or_number(value) && may_be_late(trace_))
    value = as_late(trace_, value);
  if (const Late* late = as<Late>(value))
    return late->settled != nullptr ? to_argument(late->settled) : operand(value, {.number = late->example});
  if (is_numpy_value(value) && is_numpy_number(value->real)) {
    trace_.pin(trace_.read_call(find_in_mro(value->type, "item"_py), {value}));
    return Argument::of_constant(value->real);
  }
  if (is_variable(value) && is_tensor_or_number(value)) {
    const std::optional<Size> size = size_of(trace_, value->source);
    if (!size || !size->is_constant()) return operand(value, {.number = value->real, .size = size});
    trace_.pin(value);
  }
  const bool stays_a_size =
      value->type == global_type<"torch", "Size">() && tells_size_from_tuple(node_.target);
  if ((value->kind == Value::Kind::Tuple && !stays_a_size) || value->type == &PyList_Type ||
      value->type == &PySlice_Type || value->type == &PyDict_Type) {
    return to_structure(trace_, value, [&](Value* part) { return to_argument(part); });
  }
  Ref plain = to_plain(trace_, value);
  if (!plain) unfit_argument_ = value;
  return Argument::of_constant(std::move(plain));
}

Node Operation::linked() const {
  Node node = node_;
  const auto link = [&](const auto& self, Argument& argument) -> void {
    if (argument.kind == Argument::Kind::Node) argument.node = node_of(trace_, values_[argument.node]);
    for (Argument& item : argument.items) self(self, item);
  };
  for (Argument& argument : node.args) link(link, argument);
  for (Keyword& keyword : node.kwargs) {
    link(link, keyword.value);
    if (generator_ != nullptr && keyword.name.get() == "generator"_py)
      keyword.value = Argument::of_node(node_of(trace_, generator_));
  }
  return node;
}

bool Operation::makes_literals(const Inference& inference) const {
  const auto is_known = [&](Value* value) {
    return as<Tensor>(value) != nullptr && is_literal(trace_, as<Tensor>(value));
  };
  if (!std::ranges::all_of(values_, is_known) || uncertainty_ || inference.effects.is_random ||
      inference.effects.mutates || inference.runs_foreign_code || is_autocasting(current_modes())) {
    return false;
  }
  // These leave their memory as they find it.
  const std::string name = PyUnicode_Check(node_.target.get()) ? str_of(node_.target) : repr_of(node_.target);
  return name.find("empty") == std::string::npos && name != "new";
}

void Operation::note_written_input(Value* input) {
  Values& written = trace_.recording.written_inputs;
  if (std::ranges::find(written, input) == written.end()) written.push_back(input);
  ++trace_.recording.writes_to_inputs;
  trace_.exits.commit();
}

void Operation::note_write(Tensor* written, bool can_fail) {
  Tensor* base = written->base;
  separate_snapshots_from(base);
  ++base->writes;
  if (!base->is_outside()) return;
  // A side exit would make the array again, without the write.
  if (is_made_by_numpy(trace_, base)) graph_break(Reason::TensorOperation, "writing to a new array's memory");
  note_written_input(base);
  // Neither a write that fails part-way nor one through `.data` moves a version.
  trace_.recording.has_unseen_writes |= can_fail || written->is_detached;
}

void Operation::prepare_for_effects(const Inference& inference) {
  if (inference.warns && trace_.settings.may_break) keep_place_of_warning();
  for (const int operand : inference.written)
    note_write(tensor(operand), inference.effects.can_fail_on_data || uncertainty_);
  if (generator_ != nullptr) {
    note_written_input(generator_);
    trace_.recording.reads_data = true;
  }
  // The operations of a subgraph have answered for themselves.
  const bool is_foreign = inference.runs_foreign_code && !runs_subgraph(node_.target);
  if (inference.warns || is_foreign || generator_ != nullptr) commit_other_effect();
  if (is_foreign && (!trace_.drawn.empty() || !trace_.journal.context_values.empty()))
    graph_break(Reason::UnknownCall, "a custom operator that could see a random draw or a context variable");
  trace_.recording.calls_foreign_code |= is_foreign;
  trace_.recording.runs_foreign_code |= is_foreign || generator_ != nullptr;
  if (inference.runs_foreign_code && trace_.settings.may_break)
    share_with_listeners(trace_, call_python(package::state_of_operator(), node_.target));
  const auto is_shared = [&](int operand) { return tensor(operand)->base->is_outside(); };
  if (trace_.journal.has_put_off_print &&
      (inference.effects.is_random || std::ranges::any_of(inference.written, is_shared)))
    graph_break(Reason::TensorOperation, "it writes or draws random numbers after a print, which may fail");
  for (const auto& [operand, meta] : inference.changed) {
    // Guards don't tell whether another input is the same tensor, whose shape would change too.
    if (is_reshaped(operand, meta) && tensor(operand)->is_outside())
      graph_break(Reason::TensorOperation, "reshaping an input in place");
    if (tensor(operand)->base->is_outside()) trace_.mark_written(tensor(operand)->base);
    if (tensor(operand)->base->is_outside() && inference.written.empty()) commit_other_effect();
    separate_snapshots_from(tensor(operand)->base);
    ++tensor(operand)->base->writes;
  }
}

void Operation::commit_other_effect() {
  trace_.exits.commit();
  trace_.recording.has_other_effects = true;
}

// A graph gives its warnings when it has run, and before the output that was put off.
void Operation::keep_place_of_warning() {
  if (std::ranges::any_of(trace_.journal.effects, &Effect::is_output) || can_warning_raise(trace_))
    graph_break(Reason::TensorOperation, "it warns, which may be an error or follow other output");
}

// PyTorch refuses some overlaps between what it writes and what it reads, and any two inputs may have one.
bool Operation::may_overlap(const Inference& inference) const {
  const auto is_shared = [](const Tensor* tensor) { return tensor->base->is_outside(); };
  return std::ranges::any_of(inference.written, [&](int written) {
    const Tensor* target = tensor(written);
    return any_tensor([&](const Tensor* other) {
      return other != target && (other->base == target->base || (is_shared(target) && is_shared(other)));
    });
  });
}

// Any two inputs may share memory.
void Operation::separate_snapshots_from(const Tensor* base) {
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

void Operation::change(Tensor* changed, const TensorMeta& meta) {
  if (meta.requires_grad != changed->meta->requires_grad) {
    const auto is_other_view = [&](const Tensor* other) {
      return other != changed && other->base == changed->base && other->is_detached == changed->is_detached;
    };
    const bool is_shared =
        changed->base->is_outside() && !changed->is_detached;  // other inputs may be its views
    trace_.recording.has_stale_views |=
        is_shared || changed->has_unknown_sizes ||
        (meta.is_leaf && std::ranges::any_of(trace_.recording.tensors, is_other_view));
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

Value* Operation::result(const Outcome& outcome, NodeId id) {
  if (outcome.kind == Outcome::Kind::Constant) return from_plain(trace_, outcome.object);
  if (outcome.kind == Outcome::Kind::Sequence) return sequence_result(outcome, id);
  const Unsteady unsteady = uncertainty_ ? uncertainty_->steadiness.results.at(result_count_++) : 0;
  const bool are_sizes_known = !uncertainty_ || outcome.meta.sizes.empty();
  if (are_sizes_known) trace_.recording.graph[id].meta = outcome.meta;
  trace_.recording.sizes.are_in_use |= are_sizes_known && outcome.meta.has_symbols();
  // That a call returned its operand for the example's sizes says nothing of the true ones.
  if (outcome.same_as >= 0 && (!uncertainty_ || is_in_place_)) {
    if (are_sizes_known) tensor(outcome.same_as)->node = id;
    tensor(outcome.same_as)->is_literal = is_literal_;
    return tensor(outcome.same_as);
  }
  auto* made = trace_.make<Tensor>(global_type<"torch", "Tensor">());
  made->node = id;
  made->meta = outcome.meta;
  made->is_literal = is_literal_ && product_of(outcome.meta.all_sizes()).hint() <= kLargestLiteral;
  made->is_uniform_draw = node_.target.get() == global<"torch", "rand">();
  if (!are_sizes_known) {
    made->meta->forms.clear();
    made->has_unknown_sizes = true;
    made->unsteady_dims = unsteady & ((Unsteady{1} << made->meta->rank()) - 1);
  }
  if (const int viewed = uncertainty_ && uncertainty_->may_return_operand ? 0 : outcome.view_of;
      viewed >= 0) {
    const bool is_data = subject() == "data"_py;
    made->base = tensor(viewed)->base;
    made->is_detached = tensor(viewed)->is_detached || node_.target.get() == "detach"_py || is_data;
    made->data_of = is_data ? tensor(viewed) : nullptr;
  }
  trace_.recording.tensors.push_back(made);
  return made;
}

Value* Operation::sequence_result(const Outcome& outcome, NodeId id) {
  const bool is_unforeseen =
      trace_.recording.graph[id].exit.is_unforeseen || (uncertainty_ && uncertainty_->checks_structure);
  Values items;
  for (const Outcome& item : outcome.items) {
    const NodeId part =
        item.kind == Outcome::Kind::Constant
            ? id
            : add_operation(trace_, {.target = Ref::create(global<"operator", "getitem">()),
                                     .args = {Argument::of_node(id),
                                              Argument::of_constant(make_int(std::ssize(items)))},
                                     .exit = {.is_unforeseen = is_unforeseen}});
    // An operator gives `empty(0)` for a result that it leaves out, as it may only do for the example's data.
    if (uncertainty_ && uncertainty_->is_unforeseen && is_left_out(item) &&
        !expect_structure(trace_, part, item))
      graph_break(Reason::DataDependentShape, "and it decides how many dimensions there are");
    items.push_back(result(item, part));
  }
  if (as_type(outcome.object) == &PyList_Type) return trace_.list(std::move(items));
  return trace_.tuple(std::move(items), as_type(outcome.object));
}

}  // namespace torchtrace
