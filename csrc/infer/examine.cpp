#include "infer/examine.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "graph/evaluation.h"
#include "infer/dataless.h"
#include "infer/probe.h"
#include "python/native_function.h"
#include "python/objects.h"
#include "torch/warnings.h"
// It needs the headers above.
#include <ATen/ops/full.h>

namespace torchtrace {
namespace {

[[noreturn]] void refuse(const std::string& reason) { throw Refused(Refusal::Kind::Unsupported, reason); }

// A tuple, a list, a torch.Size or one of torch.return_types.
bool is_sequence(PyObject* object) {
  if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) return true;
  if (Py_IS_TYPE(object, (global_type<"torch", "Size">()))) return true;
  return PyTuple_Check(object) && optional_attribute(as_object(Py_TYPE(object)), "n_sequence_fields");
}

Refusal refusal_for(const PythonError& error) {
  const std::string message = error.what();
  if (message.find(kDataNeeded) != std::string::npos)
    return {Refusal::Kind::ReadsData, std::string(kDataNeeded)};
  return {Refusal::Kind::Raises, message};
}

bool has_symbolic_int(const Operand& operand) { return operand.size && !operand.size->is_constant(); }
bool is_symbolic(const Operand& operand) {
  return operand.tensor != nullptr ? operand.tensor->has_symbols() : has_symbolic_int(operand);
}

// One call on dataless stand-ins for the operands.
class Experiment {
 public:
  Experiment(const Node& call, const Target& target, std::span<const Operand> operands,
             std::span<const int> first_use)
      : call_(call), target_(target), operands_(operands) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (std::cmp_not_equal(first_use[i], i)) {
        tensors_.push_back(at::Tensor(tensors_[first_use[i]]));
      } else {
        tensors_.push_back(operands[i].tensor != nullptr ? make_dataless(*operands[i].tensor) : at::Tensor());
      }
    }
  }

  // Throws Refused, or the call's own PythonError.
  Examination run() {
    Examination found;
    Inference& inference = found.inference;
    const WarningTrap warnings;
    Probe probe(tensors_, std::ranges::any_of(operands_, is_symbolic));
    const Ref result = make_call(probe);
    inference.outcome = outcome_of(result);
    inference.effects = probe.findings().effects;
    inference.effects.can_fail_on_data |= probe.checks_data();
    note_changes(probe, inference);

    const bool is_foreign = target_.kind == Target::Kind::Foreign;
    const bool has_tensors = std::ranges::any_of(tensors_, &at::Tensor::defined);
    const bool is_understood = is_question(target_) || (target_.is_python_builtin && !has_tensors);
    if (!is_foreign && results_.empty() && !probe.reached_kernels() && !is_understood) {
      refuse(target_.name + " reads or changes more than a tensor's metadata");
    }
    inference.runs_kernels =
        is_foreign || probe.reached_kernels() || !inference.changed.empty() || made_tensor_;
    inference.runs_foreign_code = is_foreign || probe.findings().has_foreign_operator;
    inference.warns = warnings.caught_any() || probe.has_warned();
    found.is_repeatable = !is_foreign && probe.is_repeatable();
    // Called through Python, it warns as in eager.
    if (!is_foreign && !warnings.caught_any()) lowering_ = probe.lower(tensors_, results_);
    return found;
  }

  // The same call on real tensors. Throws Refused if it changes an operand's sizes.
  Inference run_on_example(const ExampleData& data) {
    std::vector<TensorMeta> before(tensors_.size());
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (!tensors_[i].defined()) continue;
      tensors_[i] =
          example_like(*operands_[i].tensor, data.given.empty() ? nullptr : data.given[i].get(), data.fill);
      before[i] = describe(tensors_[i]).value();
    }
    const WarningTrap warnings;
    Inference inference{.outcome = outcome_of(call_with_operands()), .runs_kernels = true};
    inference.warns = warnings.caught_any();
    for (int i = 0; i < std::ssize(tensors_); ++i) {
      if (!tensors_[i].defined()) continue;
      if (tensors_[i]._version() != 0) inference.written.push_back(i);
      const std::optional<TensorMeta> now = describe(tensors_[i]);
      if (now == before[i]) continue;
      if (!now || now->sizes != before[i].sizes || now->strides != before[i].strides)
        refuse(target_.name + " reshapes its argument");
      TensorMeta& changed = inference.changed.emplace_back(i, *operands_[i].tensor).second;
      changed.requires_grad = now->requires_grad;
      changed.is_leaf = now->is_leaf;
    }
    inference.effects.mutates = !inference.written.empty() || !inference.changed.empty();
    mark_inference_views(inference.outcome);
    return inference;
  }

  std::optional<Lowering>& lowering() { return lowering_; }

 private:
  // It is no inference tensor, so that its version shows a write.
  static at::Tensor example_like(TensorMeta meta, PyObject* given, int fill) {
    constexpr std::int64_t kMostElements = 1 << 24;
    meta.is_inference = false;
    if (given != nullptr) {
      const at::Tensor copy = unwrap(copy_of(given));
      meta.sizes = copy.sizes().vec();
      meta.strides = copy.strides().vec();
      return make_tensor(meta, copy.storage());
    }
    if (extent_of(meta) > kMostElements) refuse("its operand is too large to try it on an example");
    // There an index that is out of range would take the device down.
    if (!device_of(meta).is_cpu() && c10::isIntegralType(dtype_of(meta), /*includeBool=*/false)) fill = 0;
    const auto options = at::TensorOptions(dtype_of(meta)).device(device_of(meta));
    return make_tensor(meta, at::full({extent_of(meta)}, fill, options).storage());
  }

  void mark_inference_views(Outcome& outcome) const {
    if (outcome.view_of >= 0) outcome.meta.is_inference = operands_[outcome.view_of].tensor->is_inference;
    for (Outcome& item : outcome.items) mark_inference_views(item);
  }

  Ref call_with_operands() {
    std::size_t next = 0;
    const ValueOf next_operand = [&](NodeId /*node*/) {
      const std::size_t i = next++;
      if (has_symbolic_int(operands_[i])) return wrap(*operands_[i].size);
      return tensors_[i].defined() ? wrap(tensors_[i]) : Ref::create(operands_[i].number);
    };
    return call_with_arguments(call_.kind == Node::Kind::CallFunction ? call_.target.get() : nullptr, call_,
                               next_operand);
  }

  Ref make_call(const Probe& probe) {
    Ref result;
    try {
      result = call_with_operands();
    } catch (const PythonError& error) {
      if (!probe.refusal() || !error.matches(PyExc_Exception)) throw;
    }
    if (const std::optional<Refusal>& refusal = probe.refusal())
      throw Refused(refusal->kind, refusal->message);
    if (probe.changed_modes()) refuse(target_.name + " changes PyTorch's modes");
    return result;
  }

  Outcome outcome_of(PyObject* result) {
    if (is_plain_constant(result)) return {.object = Ref::create(result)};
    if (is_plain_tensor(result)) return outcome_of(unwrap(result));
    if (const std::optional<Size> size = size_in(result)) {
      return size->is_constant() ? Outcome{.object = make_int(size->hint())}
                                 : Outcome{.kind = Outcome::Kind::Size, .size = *size};
    }
    if (!is_sequence(result)) refuse(target_.name + " returns a " + type_name(Py_TYPE(result)));
    if (Py_EnterRecursiveCall(" in a call's result") != 0) throw PythonError();
    const auto leave = c10::make_scope_exit(Py_LeaveRecursiveCall);
    Outcome sequence{.kind = Outcome::Kind::Sequence, .object = Ref::create(Py_TYPE(result))};
    const Ref items = steal_or_throw(PySequence_Tuple(result));
    for (PyObject* item : tuple_items(items)) sequence.items.push_back(outcome_of(item));
    return sequence;
  }

  Outcome outcome_of(const at::Tensor& result) {
    std::optional<TensorMeta> meta = describe(result);
    if (!meta) refuse(target_.name + " returns a tensor that is not an ordinary strided one");
    Outcome outcome{.kind = Outcome::Kind::Tensor, .meta = *std::move(meta)};
    for (int i = static_cast<int>(tensors_.size()) - 1; i >= 0; --i) {
      if (result.is_same(tensors_[i])) outcome.same_as = i;
      if (uses_storage(tensors_[i], result.storage())) outcome.view_of = i;
    }
    made_tensor_ |= outcome.same_as < 0;
    results_.push_back(result);
    return outcome;
  }

  void note_changes(const Probe& probe, Inference& inference) const {
    for (int i = 0; i < std::ssize(tensors_); ++i) {
      const at::Tensor& tensor = tensors_[i];
      if (!tensor.defined()) continue;
      const auto is_own = [&](const c10::Storage& storage) { return uses_storage(tensor, storage); };
      if (std::ranges::any_of(probe.findings().written, is_own)) inference.written.push_back(i);
      std::optional<TensorMeta> now = describe(tensor);
      if (!now) refuse(target_.name + " turns its argument into an unusual tensor");
      // Not every storage can grow, and an argument that is also read must keep its shape.
      inference.effects.can_fail_on_data |=
          now->sizes != operands_[i].tensor->sizes && !inference.written.empty();
      if (*now != *operands_[i].tensor) inference.changed.emplace_back(i, *std::move(now));
    }
    inference.effects.mutates = !inference.written.empty() || !inference.changed.empty();
  }

  const Node& call_;
  const Target& target_;
  std::span<const Operand> operands_;
  std::vector<at::Tensor> tensors_;  // undefined for a number
  std::vector<at::Tensor> results_;
  std::optional<Lowering> lowering_;
  bool made_tensor_ = false;
};

// Of the same type, and as likely as any to be a valid argument.
Ref another_number(PyObject* number) {
  if (PyBool_Check(number)) return make_bool(number != Py_True);
  if (PyLong_Check(number)) return make_int(PyLong_AsLongLong(number) == 3 ? 5 : 3);
  return steal_or_throw(PyFloat_FromDouble(PyFloat_AsDouble(number) == 0.375 ? 0.625 : 0.375));
}

// A Scalar must fit the tensor's dtype, and an integer may be a divisor or an exponent.
bool can_fail_on_numbers(const ir::Function& function) {
  for (const ir::Instruction& instruction : function.instructions) {
    const ir::Call& call = *instruction.call;
    const std::string& name = call.facts->name;
    const bool is_total = name == "add" || name == "sub" || name == "rsub" || name == "mul" ||
                          name == "true_divide" || (name == "div" && call.parameters.size() == 2);
    if (name == "eq" || name == "ne" || name == "lt" || name == "le" || name == "gt" || name == "ge")
      continue;
    const auto numbers = std::ranges::count_if(instruction.operands,
                                               [&](ir::ValueId id) { return function.values[id].is_number; });
    const auto wrapped =
        std::ranges::count(call.parameters, ir::Parameter::Kind::WrappedNumber, &ir::Parameter::kind);
    if (numbers > (is_total ? wrapped : 0)) return true;
  }
  return false;
}

// Repeats the experiment with each number changed, to find where in the program the numbers go.
bool generalize_numbers(Lowering& lowering, const Node& call, const Target& target,
                        std::span<const Operand> operands, std::span<const int> first_use) {
  // Python code could branch on a value that no experiment happens to try.
  if (target.kind != Target::Kind::Binding) return false;
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (!operands[i].is_free_number() || first_use[i] != i) continue;
    const std::optional<c10::Scalar> value = to_scalar(operands[i].number);
    if (!value) return false;
    const Ref other = another_number(operands[i].number);
    std::vector<Operand> changed(operands.begin(), operands.end());
    for (std::size_t use = 0; use < changed.size(); ++use) {
      if (first_use[use] == i) changed[use].number = other;
    }
    Experiment experiment(call, target, changed, first_use);
    try {
      experiment.run();
    } catch (const Refused&) {
      return false;
    } catch (const PythonError& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return false;
    }
    const std::optional<Lowering>& second = experiment.lowering();
    if (!second || !generalize(lowering.as_called, second->as_called, i, *value, *to_scalar(other)))
      return false;
    if (lowering.decomposed && !(second->decomposed && generalize(*lowering.decomposed, *second->decomposed,
                                                                  i, *value, *to_scalar(other)))) {
      lowering.decomposed.reset();
    }
  }
  return true;
}

Examination examine_or_throw(const Node& call, const Target& target, std::span<const Operand> operands,
                             std::span<const int> first_use) {
  if (current_modes().intercepted) refuse("a mode or a transform intercepts operations");
  if (!Probe::is_available()) refuse("another library has taken the dispatch keys for tensors without data");
  if (needs_real_tensor(call, target)) refuse(target.name + " needs more of a tensor than its metadata");

  Assumptions assumed;
  Experiment experiment(call, target, operands, first_use);
  Examination found = experiment.run();
  Inference& inference = found.inference;
  std::optional<Lowering>& lowering = experiment.lowering();
  inference.holds_for_any_number = std::ranges::none_of(operands, &Operand::is_free_number);
  if (lowering && !inference.holds_for_any_number) {
    inference.holds_for_any_number = generalize_numbers(*lowering, call, target, operands, first_use);
    inference.effects.can_fail_on_data |= can_fail_on_numbers(lowering->as_called);
  }
  inference.is_arithmetic =
      lowering && std::ranges::all_of(lowering->as_called.instructions,
                                      [](const auto& each) { return each.call->facts->takes_any_number(); });
  if (lowering && inference.holds_for_any_number)
    inference.lowering = std::make_shared<Lowering>(*std::move(lowering));
  inference.conditions = std::move(assumed.conditions);
  return found;
}

bool is_about_data(const Refusal& refusal) {
  return refusal.kind == Refusal::Kind::ReadsData || refusal.kind == Refusal::Kind::DataDependentShape;
}

Examination attempt(const Node& call, const Target& target, std::span<const Operand> operands,
                    std::span<const int> first_use) {
  std::optional<RandomState> random_state;
  if (target.kind == Target::Kind::Foreign) random_state.emplace();
  const auto restore = c10::make_scope_exit([&] {
    if (random_state) random_state->restore();
  });
  Refusal refusal;
  try {
    return examine_or_throw(call, target, operands, first_use);
  } catch (const Refused& refused) {
    refusal = {refused.kind, refused.what()};
  } catch (const PythonError& error) {
    // An interrupt is not the call's doing.
    if (!error.matches(PyExc_Exception)) throw;
    refusal = refusal_for(error);
  } catch (const c10::Error& error) {
    refusal = {Refusal::Kind::Unsupported, error.msg()};
  }
  const bool is_repeatable = is_about_data(refusal) && target.kind != Target::Kind::Foreign;
  return {.inference = {.refusal = std::move(refusal)}, .is_repeatable = is_repeatable};
}

// The operands with fewer symbols, and the conditions under which they stand for the true ones.
class Simplified {
 public:
  enum class Ints : std::uint8_t { Free, Fixed };
  enum class Tensors : std::uint8_t { Symbolic, Fixed };

  Simplified(std::span<const Operand> operands, Ints ints, Tensors tensors)
      : operands(operands.begin(), operands.end()) {
    Assumptions assumed;
    for (Operand& operand : this->operands) {
      if (has_symbolic_int(operand))
        operand.size = ints == Ints::Fixed ? std::optional<Size>(fixed(*operand.size)) : std::nullopt;
      if (operand.tensor == nullptr || tensors == Tensors::Symbolic) continue;
      for (int dim = 0; dim < operand.tensor->rank(); ++dim) fixed(operand.tensor->size(dim));
      for (int dim = 0; dim < operand.tensor->rank(); ++dim) fixed(operand.tensor->stride(dim));
      metas_.emplace_back(*operand.tensor).forms.clear();
      operand.tensor = &metas_.back();
    }
    conditions = std::move(assumed.conditions);
  }

  std::vector<Operand> operands;
  std::vector<Condition> conditions;

 private:
  std::deque<TensorMeta> metas_;
};

// Whether the inference holds for just one value of an int that has symbols.
bool fixes_an_int(const Inference& inference, std::span<const Operand> operands) {
  Assumptions fixing;
  for (const Operand& operand : operands) {
    if (operand.size) fixed(*operand.size);
  }
  return std::ranges::find_first_of(inference.conditions, fixing.conditions) != inference.conditions.end();
}

}  // namespace

Inference examine_example(const Node& call, const Target& target, std::span<const Operand> operands,
                          std::span<const int> first_use, const ExampleData& data) {
  Inference refused = {.refusal = Refusal{Refusal::Kind::DataDependentShape, ""}};
  if (target.kind == Target::Kind::Foreign) return refused;
  const RandomState random_state;
  const auto restore = c10::make_scope_exit([&] { random_state.restore(); });
  try {
    const Simplified hints(operands, Simplified::Ints::Free, Simplified::Tensors::Fixed);
    Inference inference = Experiment(call, target, hints.operands, first_use).run_on_example(data);
    // Python code might be for other data.
    inference.effects.is_random = target.kind != Target::Kind::Binding || random_state.has_moved();
    return inference;
  } catch (const Refused&) {
    return refused;
  } catch (const c10::Error&) {
    return refused;
  } catch (const PythonError& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return refused;
  }
}

Examination examine(const Node& call, const Target& target, std::span<const Operand> operands,
                    std::span<const int> first_use) {
  Examination found = attempt(call, target, operands, first_use);
  if (std::ranges::none_of(operands, is_symbolic)) return found;
  if (found.inference.refusal ? is_about_data(*found.inference.refusal)
                              : !fixes_an_int(found.inference, operands))
    return found;

  // Not all of PyTorch's code takes symbols. Each way here gives up more of them than the one before.
  const auto attempt_with = [&](Simplified::Ints ints, Simplified::Tensors tensors) {
    const Simplified simplified(operands, ints, tensors);
    Examination other = attempt(call, target, simplified.operands, first_use);
    std::ranges::copy(simplified.conditions, std::back_inserter(other.inference.conditions));
    return other;
  };
  const bool has_ints = std::ranges::any_of(operands, has_symbolic_int);
  for (const auto tensors : {Simplified::Tensors::Symbolic, Simplified::Tensors::Fixed}) {
    if (has_ints) {
      Examination free = attempt_with(Simplified::Ints::Free, tensors);
      if (!free.inference.refusal && free.inference.holds_for_any_number) return free;
    }
    if (found.inference.refusal && (has_ints || tensors == Simplified::Tensors::Fixed))
      found = attempt_with(Simplified::Ints::Fixed, tensors);
    if (!found.inference.refusal) break;
  }
  return found;
}

}  // namespace torchtrace
