#include "frame/graph_call.h"

#include <algorithm>

#include "frame/traceback.h"
#include "fx/fx.h"
#include "graph/interpreter.h"
#include "python/interrupts.h"
#include "python/native_function.h"
#include "runtime/callable.h"

namespace torchtrace {
namespace {

// Taken as soon as the exception has left the rewritten code.
thread_local GraphFailure* last_failure = nullptr;

bool is_out_of_memory(const PythonError& error) {
  return error.matches(PyExc_MemoryError) || error.matches(global<"torch", "OutOfMemoryError">());
}

}  // namespace

GraphCall::GraphCall(const Trace& trace)
    : input_count_(trace.recording.inputs.size()),
      first_committed_(trace.exits.first_committed()),
      has_unseen_writes_(trace.recording.has_unseen_writes),
      has_other_effects_(trace.recording.has_other_effects),
      is_random_(trace.recording.is_random),
      has_subclass_inputs_(std::ranges::any_of(
          trace.recording.tensors,
          [](const Tensor* tensor) { return tensor->is_outside() && !is_plain_tensor(tensor->real); })),
      modes_(trace.guards.modes) {
  const std::vector<SourceId>& inputs = trace.recording.inputs;
  const auto position_of = [&](const Value* tensor) {
    return static_cast<int>(std::ranges::find(inputs, tensor->source) - inputs.begin());
  };
  std::ranges::transform(trace.recording.written_inputs, std::back_inserter(written_), position_of);
  std::ranges::transform(trace.tallies.inputs(), std::back_inserter(tallies_), position_of);
}

GraphCall::Setting::Setting(const GraphCall& call) {
  if (call.modes_.intercepted) no_modes_.emplace(call.modes_);
  if (call.has_subclass_inputs_) plain_tensors_.emplace();
}

Ref GraphCall::run(PyObject* compiled, const Graph& graph, std::span<PyObject* const> inputs) const {
  const Setting setting(*this);
  std::optional<RandomState> random;
  if (is_random_) random.emplace();
  const bool says_where_it_stops = written_.empty() || executor_of(compiled) != nullptr;
  const std::vector<Ref> versions = says_where_it_stops ? std::vector<Ref>() : versions_of_written(inputs);
  std::vector<double> tallies(tallies_.size());
  for (std::size_t i = 0; i < tallies.size(); ++i) tallies[i] = only_element_of(inputs[tallies_[i]]);
  StoppageListener listener;
  if (Ref outputs = Ref::steal(PyObject_Vectorcall(compiled, inputs.data(), inputs.size(), nullptr))) {
    InterruptHolder::hold_any();
    return outputs;
  }

  PythonError error;
  restore_modes(modes_);
  auto failure = std::make_unique<GraphFailure>(
      GraphFailure{.exception = Ref::create(error.exception()),
                   .own_traceback = attribute(error.exception(), "__traceback__"),
                   .stoppage = listener.take(),
                   .random = std::move(random)});
  for (std::size_t i = 0; i < tallies.size(); ++i) failure->tallies[inputs[tallies_[i]]] = tallies[i];
  if (auto in_code = stoppage_in_generated_code(error.exception())) failure->stoppage = std::move(in_code);
  if (failure->stoppage && failure->stoppage->turn < 0) failure->stoppage = nullptr;
  failure->is_reversible =
      !first_committed_ ||
      (failure->stoppage ? failure->stoppage->turn < *first_committed_
                         : !has_other_effects_ && has_left_inputs_alone(compiled, inputs, versions));
  choose_remedy(*failure, graph, inputs);
  delete std::exchange(last_failure, failure.release());
  throw std::move(error);
}

void GraphCall::discard_if_possible() const {
  if (first_committed_) return;
  restore_modes(modes_);
  leave_frame_to_python();
}

void leave_frame_to_python() {
  const Ref signal = call_python(PyExc_RuntimeError);
  delete std::exchange(last_failure, new GraphFailure{GraphFailure::Remedy::RunInPython, signal, none()});
  throw PythonError(signal);
}

// Null for an inference tensor, which has no version.
std::vector<Ref> GraphCall::versions_of_written(std::span<PyObject* const> inputs) const {
  std::vector<Ref> versions;
  versions.reserve(written_.size());
  for (const int position : written_) {
    if (!versions.emplace_back(Ref::steal(PyObject_GetAttr(inputs[position], "_version"_py)))) PyErr_Clear();
  }
  return versions;
}

bool GraphCall::has_left_inputs_alone(PyObject* compiled, std::span<PyObject* const> inputs,
                                      std::span<const Ref> versions) const {
  if (optional_attribute(compiled, "writes_last")) return true;
  const auto is_unmoved = [](const Ref& before, const Ref& now) {
    return before && now && is_same_constant(before, now);
  };
  return !has_unseen_writes_ && std::ranges::equal(versions, versions_of_written(inputs), is_unmoved);
}

void GraphCall::choose_remedy(GraphFailure& failure, const Graph& graph,
                              std::span<PyObject* const> inputs) const {
  using Remedy = GraphFailure::Remedy;
  const PythonError error(failure.exception);
  const bool is_error = error.matches(PyExc_Exception);
  const auto note_check = [&](const Node& failed) {
    if (!error.matches(PyExc_RuntimeError)) return;  // a signal's handler has raised it
    failure.check_step = failed.exit.check_step;
    failure.has_guessed_wrong = failed.exit.is_guess;
  };
  for (const Node& node : graph.nodes()) {
    if (failure.stoppage && node.exit.turn == failure.stoppage->turn) note_check(node);
  }
  if (failure.stoppage && !(failure.is_reversible && is_error)) {
    failure.remedy = Remedy::SideExit;
    return;
  }
  if (!is_error || (!failure.is_reversible && has_other_effects_)) return;

  const int last_turn = failure.stoppage ? std::exchange(failure.stoppage, nullptr)->turn : -1;
  if (failure.is_reversible && failure.random) failure.random->restore();
  // Eager takes memory in other amounts, so it has its own try.
  if (is_out_of_memory(error)) {
    if (failure.is_reversible) failure.remedy = Remedy::RunInPython;
    return;
  }
  // If the traced graph doesn't fail, the error is a backend's or a pass's, which running eagerly would hide.
  const std::optional<Node> failing = find_failing_node(graph, inputs, last_turn);
  if (failing) note_check(*failing);
  if (failing && failure.is_reversible) {
    failure.remedy = Remedy::RunInPython;
    return;
  }
  for (const Origin* at = failing ? failing->origin.get() : nullptr; at != nullptr; at = at->caller.get())
    add_to_traceback(error.exception(), str_of(at->function), at->filename, at->line);
}

// Runs the traced graph up to a turn, or with -1 all of it on copies, and changes nothing.
std::optional<Node> GraphCall::find_failing_node(const Graph& graph, std::span<PyObject* const> inputs,
                                                 int last_turn) const {
  Graph start;
  for (const Node& node : graph.nodes()) {
    if (last_turn >= 0 && node.exit.turn > last_turn) break;
    start.add(node);
  }
  const GraphInterpreter interpreter(std::move(start));
  std::vector<Ref> own(inputs.size());
  std::ranges::transform(inputs, own.begin(), Ref::create<PyObject>);
  if (last_turn < 0) {
    for (const int position : written_) own[position] = copy_of(inputs[position]);
  }
  const Isolation isolation;
  StoppageListener listener;
  try {
    interpreter.run_from(0, interpreter.input_values(std::vector<PyObject*>(own.begin(), own.end())),
                         nullptr);
  } catch (const PythonError& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::unique_ptr<Stoppage> stoppage = listener.take();
    if (!stoppage) throw;
    return *std::ranges::find(graph.nodes(), stoppage->turn, [](const Node& node) { return node.exit.turn; });
  }
  return std::nullopt;
}

std::unique_ptr<GraphFailure> take_graph_failure() {
  return std::unique_ptr<GraphFailure>(std::exchange(last_failure, nullptr));
}

}  // namespace torchtrace
