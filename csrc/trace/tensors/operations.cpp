// What a torch call comes to: an answer, a node of the graph, or a break.
#include <algorithm>
#include <ranges>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/numpy.h"
#include "trace/protocols/protocols.h"
#include "trace/rules.h"
#include "trace/tensors/late.h"
#include "trace/tensors/operation.h"
#include "trace/tensors/recording.h"
#include "trace/tensors/sizes.h"
#include "trace/tensors/subgraphs.h"
#include "trace/tensors/tensors.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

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
bool is_listed(PyObject* names, PyObject* subject, PyObject* callee) {
  const std::string own = name_of(callee);  // as in "unbind.int" for an overload
  const Ref name = PyUnicode_Check(subject) ? Ref::create(subject) : make_str(own.substr(0, own.find('.')));
  return check(PySet_Contains(names, name)) != 0;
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

bool needs_data(const Inference& inference) {
  return inference.refusal && (inference.refusal->kind == Refusal::Kind::ReadsData ||
                               inference.refusal->kind == Refusal::Kind::DataDependentShape);
}

// Where PyTorch reads a tensor as a size, one that constants have made is as good as its int. A tensor with
// dimensions means something else as an index, or as an argument by itself.
Value* with_literals_as_ints(Trace& trace, Value* value, bool may_have_dimensions, bool is_index) {
  descend(trace);
  if (Tensor* tensor = as<Tensor>(value)) {
    const bool is_int = tensor->is_literal && dtype_name(*tensor->meta) == "int64" &&
                        product_of(tensor->meta->all_sizes()) == 1 &&
                        (may_have_dimensions || tensor->meta->rank() == 0);
    const Ref real = is_int ? value_of_literal(trace, tensor) : Ref();
    return real ? trace.constant(call_python(attribute(real, "item"))) : value;
  }
  const bool is_slice = type_of(value) == &PySlice_Type && !value->is_outside();
  if (!is_slice && type_of(value) != &PyList_Type && type_of(value) != &PyTuple_Type) return value;
  Values parts = is_slice ? value->attributes().recipe.args.positional : items_of(trace, value);
  for (Value*& part : parts) part = with_literals_as_ints(trace, part, is_slice || !is_index, is_index);
  if (is_slice) return make_slice(trace, parts[0], parts[1], parts[2]);
  return type_of(value) == &PyList_Type ? static_cast<Value*>(trace.list(parts)) : trace.tuple(parts);
}

class TorchCall {
 public:
  TorchCall(Trace& trace, PyObject* callee, const Args& args, bool is_question)
      : trace_(trace),
        callee_(callee),
        args_(args),
        is_question_(is_question),
        target_(target_for(trace, callee, args)),
        operation_(trace, target_.first, target_.second, args) {}

  // Null if the callee is to be traced as Python.
  Value* run() {
    if (!is_operation()) return nullptr;
    inference_ = operation_.infer();
    if (const std::optional<Args> simpler = needs_data(*inference_) ? with_known_sizes() : std::nullopt)
      return call_torch(trace_, callee_, *simpler, is_question_);
    const bool is_uncertain = has_uncertain_result();
    if (pin_numbers(is_uncertain)) return with_pinned_numbers();
    if (needs_data(*inference_)) try_on_data();
    if (inference_->refusal) refuse(is_uncertain);
    return answer_or_record(is_uncertain);
  }

 private:
  bool is_operation() {
    check_question(trace_, target_.second);
    if (Value* unfit = operation_.unfit_argument()) {
      if (is_pytorchs_python()) return false;
      graph_break(Reason::TensorOperation, name_of(callee_) + " is given a " + type_name(unfit));
    }
    return !PyFunction_Check(callee_) || operation_.has_tensors();
  }

  // Whether the inferred sizes are only an example, and another call's may differ.
  bool has_uncertain_result() const {
    return operation_.has_unknown_sizes() || needs_data(*inference_) || is_scaled_by_a_float() ||
           (operation_.has_late() && !inference_->holds_for_any_number);
  }

  // Guards the values of the varying numbers that the inference can't leave free. False if there are none.
  bool pin_numbers(bool is_uncertain) {
    const bool may_keep_symbols =
        !is_question_ &&
        (is_uncertain ? trace_.settings.reads_data || inference_->is_arithmetic : !inference_->refusal);
    return (!may_keep_symbols || !inference_->holds_for_any_number) &&
           operation_.pin_numbers(may_keep_symbols);
  }

  // A number that has become a constant makes it another operation.
  Value* with_pinned_numbers() const { return call_torch(trace_, callee_, args_, is_question_); }

  Value* answer_or_record(bool is_uncertain) {
    const Outcome& outcome = inference_->outcome;
    const bool is_answered = is_question_ && !any_part(outcome, is_tensor);
    if (is_answered && !is_listed(package::size_questions(), operation_.subject(), callee_))
      return answer(trace_, outcome);
    if (!is_answered && !is_uncertain && is_split_into_nothing()) return answer(trace_, outcome);
    // The answer may depend on more than the metadata that is guarded, as that of x.storage_offset() does.
    if (!is_answered &&
        (any_part(outcome, is_fact) || (!inference_->runs_kernels && !any_part(outcome, is_tensor))))
      graph_break(Reason::TensorOperation, name_of(callee_));
    if (is_uncertain) return is_answered ? ask_late() : record_uncertain();
    assume(trace_, inference_->conditions);
    if (operation_.has_fixed_int()) return with_pinned_numbers();
    trace_.recording.sizes.are_in_use |= operation_.has_symbolic_ints() && !inference_->is_arithmetic;
    if (inference_->written.size() == 1) trace_.tallies.note_write(name_of(callee_), args_);
    return is_answered ? answer(trace_, outcome) : operation_.record(*inference_);
  }

  bool is_pytorchs_python() const {
    return PyFunction_Check(callee_) && !runs_subgraph(callee_) && !operation_.has_substitute() &&
           owner_of(decode(PyFunction_GET_CODE(callee_))) == Owner::Library;
  }

  // As by unbind() along an empty dimension, whose size is always a constant.
  bool is_split_into_nothing() const {
    PyObject* result = inference_->outcome.object;
    return result != nullptr && PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result) == 0 &&
           is_listed(package::size_sensitive(), target_.second, callee_);
  }

  // There are no symbolic floats, so such a size would otherwise need a graph for each value.
  bool is_scaled_by_a_float() const {
    const auto fixes_size = [](const Condition& each) { return each.relation == Condition::Relation::Zero; };
    return may_be_late(trace_) && std::ranges::any_of(inference_->conditions, fixes_size) &&
           is_listed(package::scaled_by_floats(), target_.second, callee_);
  }

  std::optional<Args> with_known_sizes() const {
    const bool is_index = target_.second == global<"operator", "getitem">() ||
                          target_.second == global<"operator", "setitem">();
    const bool has_self = is_index || target_.first == Node::Kind::CallMethod;
    Args args = args_;
    for (Value*& value : std::span(args.positional).subspan(has_self ? 1 : 0))
      value = with_literals_as_ints(trace_, value, /*may_have_dimensions=*/false, is_index);
    for (auto& keyword : args.keywords)
      keyword.second = with_literals_as_ints(trace_, keyword.second, /*may_have_dimensions=*/false, is_index);
    const bool helps = !Operation(trace_, target_.first, target_.second, args).infer()->refusal;
    return helps ? std::optional(std::move(args)) : std::nullopt;
  }

  void try_on_data() {
    const bool decides_sizes = inference_->refusal->kind == Refusal::Kind::DataDependentShape;
    const bool is_allowed =
        trace_.settings.reads_data || (decides_sizes && trace_.settings.numbers_vary != Variation::Never);
    if (!is_allowed || operation_.has_substitute()) return;
    const std::shared_ptr<const Inference> example = operation_.infer_from_example();
    if (example->refusal) return;
    inference_ = example;
    evidence_ = decides_sizes ? Evidence::DataThatDecidesSizes : Evidence::DataThatIsRead;
    trace_.recording.reads_data |= !decides_sizes;
  }

  [[noreturn]] void refuse(bool may_be_for_examples) const {
    trace_.wants_real_examples = may_be_for_examples;
    Refusal refusal = *inference_->refusal;
    if (refusal.kind == Refusal::Kind::Raises && operation_.has_substitute())
      refusal.kind = Refusal::Kind::Unsupported;
    torchtrace::refuse(refusal, name_of(callee_));
  }

  [[noreturn]] void refuse_unknown_size() const {
    PyObject* subject = operation_.subject();
    graph_break(Reason::DataDependentShape,
                (PyUnicode_Check(subject) ? str_of(subject) : name_of(callee_)) + " needs to know it");
  }

  Value* ask_late() const {
    Tensor* tensor = args_.positional.empty() ? nullptr : as<Tensor>(args_.positional[0]);
    PyObject* subject = operation_.subject();
    PyObject* question =
        PyUnicode_Check(subject) ? subject : name_from(trace_, trace_.string(name_of(callee_)));
    Value* size = tensor != nullptr && tensor->has_unknown_sizes
                      ? ask_for_size(trace_, tensor, question, args_)
                      : nullptr;
    if (size == nullptr) refuse_unknown_size();
    return size;
  }

  Value* record_uncertain() {
    const auto is_list = [](Value* value) {
      return as<List>(value) != nullptr || as<Tuple>(value) != nullptr;
    };
    const bool is_told_sections =
        inference_->outcome.kind == Outcome::Kind::Sequence && std::ranges::any_of(args_.positional, is_list);
    Operation::Uncertainty uncertainty = {
        .steadiness = operation_.find_steadiness(*inference_, evidence_),
        .is_unforeseen = evidence_ != Evidence::Metadata || is_scaled_by_a_float() ||
                         (!inference_->holds_for_any_number && operation_.has_late(&PyFloat_Type)),
        .may_return_operand = is_listed(package::may_return_operand(), target_.second, callee_),
        .checks_structure =
            !is_told_sections && is_listed(package::size_sensitive(), target_.second, callee_)};
    const bool may_resize = name_of(callee_).starts_with("resize") ||
                            std::ranges::count(args_.keywords | std::views::keys, "out"_py) > 0;
    if (may_resize || operation_.reshapes_an_operand(*inference_) ||
        !uncertainty.steadiness.keeps_structure ||
        (operation_.has_late(&PyBool_Type) && !inference_->holds_for_any_number)) {
      refuse_unknown_size();
    }
    trace_.recording.reads_data |= is_scaled_by_a_float() || operation_.has_late();
    return operation_.record(*inference_, std::move(uncertainty));
  }

  Trace& trace_;
  PyObject* callee_;
  const Args& args_;
  bool is_question_;
  std::pair<Node::Kind, PyObject*> target_;
  Operation operation_;
  std::shared_ptr<const Inference> inference_;
  Evidence evidence_ = Evidence::Metadata;
};

}  // namespace

Value* call_torch(Trace& trace, PyObject* callee, const Args& args, bool is_question) {
  if (is_overridden(trace, args))
    return PyFunction_Check(callee) ? nullptr : call_handlers(trace, callee, args);
  if (Value* tensor = convert_array(trace, callee, args)) return tensor;
  if (const std::optional<Args> converted = with_arrays_as_indices(trace, callee, args))
    return call_torch(trace, callee, *converted, is_question);
  return TorchCall(trace, callee, args, is_question).run();
}

Value* change_mode(Trace& trace, PyObject* setter, const Args& args) {
  Node node = {.target = Ref::create(setter), .effects = {.sets_mode = true}};
  for (Value* value : args.positional)
    node.args.push_back(Argument::of_constant(Ref::create(trace.pin(require<Constant>(value)))));
  if (name_of(setter).starts_with("_set_sdp")) restore_switches_too();
  const Modes before = current_modes();
  Value* result = fold(trace, setter, args);
  if (current_modes() != before || args.positional.empty()) {
    add_node(trace, std::move(node));
    trace.recording.mode_changes.push_back({Ref::create(setter), args});
  }
  return result;
}

}  // namespace torchtrace
