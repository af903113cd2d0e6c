#include "frame/graph_call.h"

#include <algorithm>
#include <optional>

#include "frame/traceback.h"
#include "fx/fx.h"
#include "python/interrupts.h"
#include "python/native_function.h"
#include "torch/function_modes.h"

namespace torchtrace {
namespace {

thread_local GraphFailure last_failure = GraphFailure::None;

// Null for an inference tensor, which has no version.
Ref version_of(PyObject* tensor) {
  Ref version = Ref::steal(PyObject_GetAttr(tensor, "_version"_py));
  if (!version) PyErr_Clear();
  return version;
}

// The state of everything that a graph can change, from before its call.
class Checkpoint {
 public:
  Checkpoint(std::span<PyObject* const> inputs, std::span<const int> written, std::size_t saved_count,
             bool is_random) {
    if (is_random) random_.emplace();
    for (const int position : written) {
      PyObject* tensor = inputs[position];
      if (copies_.size() < saved_count || shares_memory_with_a_copied_one(tensor)) {
        copies_.emplace_back(tensor, copy_of(tensor));
      } else {
        versions_.emplace_back(tensor, version_of(tensor));
      }
    }
  }

  bool can_restore(bool are_versions_trusted) const {
    return std::ranges::all_of(versions_, [&](const auto& entry) {
      return are_versions_trusted && entry.second && is_same_constant(entry.second, version_of(entry.first));
    });
  }

  void restore() const {
    if (random_) random_->restore();
    for (const auto& [tensor, copy] : copies_) restore_data(tensor, copy);
  }

 private:
  // Its version then moves with the other's, and can't tell whether it was written itself.
  bool shares_memory_with_a_copied_one(PyObject* tensor) const {
    return std::ranges::any_of(copies_, [&](const auto& entry) {
      return call_python(global<"torch._C", "_is_alias_of">(), entry.first, tensor).get() == Py_True;
    });
  }

  std::optional<RandomState> random_;
  std::vector<std::pair<PyObject*, Ref>> copies_;
  std::vector<std::pair<PyObject*, Ref>> versions_;
};

// Tells the program's own errors from those of a backend or pass, which running eagerly would hide.
bool fails_as_traced(const Graph& graph, std::span<PyObject* const> inputs) {
  const Ref result = Ref::steal(
      PyObject_Vectorcall(attribute(to_fx(graph), "forward"), inputs.data(), inputs.size(), nullptr));
  if (!result && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw PythonError();
  PyErr_Clear();
  return !result;
}

}  // namespace

GraphCall::GraphCall(const Recording& recording, const Modes& modes)
    : input_count_(recording.inputs.size()),
      saved_count_(recording.inputs_to_save),
      has_unseen_writes_(recording.has_unseen_writes),
      is_random_(recording.is_random),
      has_subclass_inputs_(std::ranges::any_of(
          recording.tensors,
          [](const Tensor* tensor) { return tensor->is_outside() && !is_plain_tensor(tensor->real); })),
      modes_(modes) {
  for (const Value* tensor : recording.written_inputs) {
    written_.push_back(
        static_cast<int>(std::ranges::find(recording.inputs, tensor->source) - recording.inputs.begin()));
  }
}

Ref GraphCall::run(PyObject* compiled, const Graph& graph, std::span<PyObject* const> inputs) const {
  // The trace has inlined their handlers.
  std::optional<FunctionModesSuspended> no_modes;
  std::optional<SubclassesDisabled> plain_tensors;
  if (modes_.intercepted) no_modes.emplace(modes_);
  if (has_subclass_inputs_) plain_tensors.emplace();

  const Checkpoint checkpoint(inputs, written_, saved_count_, is_random_);
  if (Ref outputs = Ref::steal(PyObject_Vectorcall(compiled, inputs.data(), inputs.size(), nullptr))) {
    InterruptHolder::hold_any();
    return outputs;
  }

  PythonError error;
  GraphFailure failure = GraphFailure::Final;
  restore_modes(modes_);
  if (error.matches(PyExc_Exception) && checkpoint.can_restore(!has_unseen_writes_)) {
    checkpoint.restore();
    const bool is_programs_own = fails_as_traced(graph, inputs);
    restore_modes(modes_);
    if (is_programs_own) checkpoint.restore();
    if (is_programs_own) failure = GraphFailure::Undone;
  } else if (error.matches(PyExc_Exception)) {
    add_failed_operation(error, graph, inputs, written_);
  }
  last_failure = failure;
  throw std::move(error);
}

GraphFailure take_graph_failure() { return std::exchange(last_failure, GraphFailure::None); }

}  // namespace torchtrace
