#include "frame/side_exit.h"

#include <algorithm>

#include "frame/stubs.h"
#include "frame/traceback.h"
#include "graph/interpreter.h"
#include "python/collector.h"
#include "python/frame_hook.h"
#include "python/native_function.h"
#include "rewrite/rebuild.h"
#include "rewrite/rewrite.h"
#include "rewrite/runtime.h"
#include "torch/function_modes.h"

namespace torchtrace {
namespace {

using Pursuit = Failure::Pursuit;

std::vector<const Node*> operations_of(const Graph& graph) {
  std::vector<const Node*> operations;
  for (const Node& node : graph.nodes()) {
    if (node.exit.turn >= 0) operations.push_back(&node);
  }
  return operations;
}

class SideExit {
 public:
  SideExit(const Site& site, const Entry& entry, PyObject* options, std::span<PyObject* const> arguments,
           GraphFailure& failure)
      : site_(site),
        entry_(entry),
        arguments_(arguments),
        failure_(failure),
        stoppage_(*failure.stoppage),
        options_(Ref::create(options)) {
    settings_.options = options_;
    settings_.tallies_before = failure.tallies;
  }

  // The first way is nearly always open: where it might not be, a trace that may break has done so.
  bool prepare() {
    const FunctionModesSuspended suspended(current_modes());
    const CollectorPause pause;
    if (failure_.check_step > 0) return try_going_back();
    // An object that the exception drops, such as a generator, has to die before any block is left.
    if (site_.stub && !entry_.lacks_mortals && try_exit(Pursuit::ToAnyHandler)) return true;
    return try_exit(Pursuit::ToHandler) || try_exit(Pursuit::ToEnd) || try_exit(Pursuit::None);
  }

  RestOfCall take() {
    // The frames that the graph called lead back to the rewritten code's, which holds all that it was given.
    call_python(attribute(attribute(attribute(failure_.exception, "__traceback__"), "tb_frame"), "clear"));
    compute_outputs();
    if (failure_.check_step > 0)
      return {make_continuation(frames_), steal_or_throw(PySequence_List(rebuild()))};
    const Failure& failure = *traced_.trace->exits.failure;
    if (failure.context != traced_.trace->initially_handled && failure.context->real)
      PyException_SetContext(failure.exception,
                             is_none(failure.context) ? nullptr : Py_NewRef(failure.context->real));

    const Ref result = rebuild();
    check(PyException_SetTraceback(failure.exception, failure_.own_traceback));
    for (const Failure::Reached& reached : failure.frames) add_entry(reached);
    if (traced_.ending == Traced::Ending::Returned) return {{}, result};
    if (frames_.empty()) throw PythonError(failure_.exception);
    return {make_continuation(frames_), steal_or_throw(PySequence_List(result))};
  }

 private:
  Ref rebuild() const {
    std::vector<Ref> operands;
    operands.reserve(rewritten_.sources.size());
    for (const SourceId source : rewritten_.sources) operands.push_back(traced_.trace->examples[source]);
    return call_python(rewritten_.function, torchtrace::make_tuple(operands));
  }

  // CPython runs the instruction that has the check.
  bool try_going_back() {
    traced_ = trace_frames(site_.start, arguments_, settings_, failure_.check_step);
    const int turns = static_cast<int>(operations_of(traced_.trace->recording.graph).size());
    return traced_.ending == Traced::Ending::Stopped && turns <= stoppage_.turn &&
           has_same_operations(turns) && try_rewrite();
  }

  bool try_exit(Pursuit pursuit) {
    const auto trace_until = [&](Step stop_at) {
      traced_ = trace_frames(site_.start, arguments_, settings_, stop_at,
                             Failure{failure_.exception, stoppage_.turn, pursuit});
    };
    trace_until(-1);
    const Failure* failure = &*traced_.trace->exits.failure;
    if (failure->raised == nullptr || !has_same_operations(stoppage_.turn)) return false;
    if (traced_.ending == Traced::Ending::Broke) {
      if (traced_.break_step <= failure->step) return false;
      trace_until(traced_.break_step);
    }
    Trace& trace = *traced_.trace;
    if (traced_.ending == Traced::Ending::Broke || trace.exits.failure->raised == nullptr) return false;
    if (traced_.ending == Traced::Ending::Raised && !trace.exits.is_failure(traced_.result)) return false;
    if (traced_.ending != Traced::Ending::Returned) traced_.result = trace.none();
    if (pursuit == Pursuit::None) trace.unfinished_generator = nullptr;
    return try_rewrite();
  }

  bool try_rewrite() {
    Trace& trace = *traced_.trace;
    trace.recording.mode_changes.clear();

    frames_.clear();
    for (const Frame* frame : traced_.frames) frames_.push_back(FrameShape::of(*frame, trace));
    const Ref graph_call = runtime::returning(outputs_);
    PyObject* globals = site_.start.frames.empty() ? PyFunction_GET_GLOBALS(arguments_[0])
                                                   : site_.start.frames[0].globals.get();
    try {
      rewritten_ = rewrite(traced_, decode(site_.code), globals,
                           {.compiled_stub = graph_call,
                            .frames = frames_,
                            .resume_stubs = {Ref::create(as_object(&PyTuple_Type))},
                            .runs_instruction = false});
    } catch (const CannotRebuild&) {
      return false;
    } catch (const GraphBreak&) {
      return false;
    }
    return true;
  }

  // Another thread, or an operator, may have changed what the function reads.
  bool has_same_operations(int turns) const {
    const auto before = operations_of(stub_of(entry_.compiled).graph);
    const auto now = operations_of(traced_.trace->recording.graph);
    const auto is_same = [](const Node* left, const Node* right) {
      return left->target.get() == right->target.get();
    };
    return std::ssize(now) >= turns && std::equal(now.begin(), now.begin() + turns, before.begin(), is_same);
  }

  bool is_done(const Node& node) const { return node.exit.turn >= 0 && node.exit.turn < stoppage_.turn; }

  // The nodes to run: changes of mode, what handlers have added, and the sizes that those use.
  std::vector<bool> find_wanted(const Graph& graph) const {
    std::vector<bool> is_wanted(graph.size());
    for (NodeId id = graph.size() - 1; id >= 0; --id) {
      const Node& node = graph[id];
      if (is_done(node)) continue;
      if (node.exit.turn >= 0 || node.effects.sets_mode || node.kind == Node::Kind::Output)
        is_wanted[id] = true;
      if (is_wanted[id]) for_each_use(node, [&](NodeId used) { is_wanted[used] = true; });
    }
    return is_wanted;
  }

  void compute_outputs() {
    const Trace& trace = *traced_.trace;
    const GraphInterpreter interpreter(trace.recording.graph);
    const Graph& graph = interpreter.graph;
    std::vector<PyObject*> inputs;
    inputs.reserve(trace.recording.inputs.size());
    for (const SourceId source : trace.recording.inputs) inputs.push_back(trace.examples[source]);
    std::vector<Ref> values = interpreter.input_values(inputs);
    const std::vector<bool> is_wanted = find_wanted(graph);
    bool is_any_lost = false;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (is_done(graph[id])) values[id] = stoppage_.values[graph[id].exit.turn];
      is_any_lost |= is_done(graph[id]) && is_wanted[id] && !values[id];
    }

    const GraphCall::Setting setting(*stub_of(entry_.compiled).call);
    Ref outputs;
    if (is_any_lost && failure_.is_reversible) {
      if (failure_.random) failure_.random->restore();
      outputs = interpreter.run_from(0, interpreter.input_values(inputs), nullptr);
    } else {
      const ValueOf value_of = [&](NodeId id) { return values[id] ? values[id] : none(); };
      for (NodeId id = 0; id < interpreter.output; ++id) {
        if (is_wanted[id] && !is_done(graph[id]) && !values[id])
          values[id] = interpreter.call(id, value_of, nullptr);
      }
      outputs = evaluate_argument(graph[interpreter.output].args[0], value_of);
    }
    check(PyList_SetSlice(outputs_, 0, 0, outputs));
    if (trace.exits.failure && trace.exits.failure->pursuit == Pursuit::None)
      restore_modes(trace.guards.modes);
  }

  // Null for an object that was never made, and a tensor that is gone.
  PyObject* real_of(const Value* value) const {
    if (value == nullptr || value->type == &PyCell_Type) return nullptr;
    if (value->is_outside() || value->kind == Value::Kind::Constant) return value->real;
    NodeId id = value->kind == Value::Kind::Tensor ? static_cast<const Tensor*>(value)->node : -1;
    if (value->kind == Value::Kind::Late) id = static_cast<const Late*>(value)->node;
    if (id < 0) return nullptr;
    const auto found = stoppage_.values.find(traced_.trace->recording.graph[id].exit.turn);
    return found != stoppage_.values.end() ? found->second.get() : nullptr;
  }

  void add_entry(const Failure::Reached& reached) const {
    const Code& code = *reached.frame->code;
    const Ref variables = steal_or_throw(PyDict_New());
    for (std::size_t local = 0; local < reached.locals.size(); ++local) {
      if (PyObject* real = real_of(reached.locals[local]))
        check(PyDict_SetItem(variables, code.local_names[local], real));
    }
    add_to_traceback(failure_.exception, str_of(code.object->co_name), code.object->co_filename, reached.line,
                     reached.frame->globals, variables);
  }

  const Site& site_;
  const Entry& entry_;
  std::span<PyObject* const> arguments_;
  GraphFailure& failure_;
  Stoppage& stoppage_;
  Ref options_;  // the entry's own are gone after a reset()
  TraceSettings settings_ = entry_.settings;

  Traced traced_;
  std::vector<FrameShape> frames_;
  Ref outputs_ = make_list({});  // of the graph, as the rewritten code gets them
  Rewritten rewritten_;
};

}  // namespace

std::optional<RestOfCall> take_side_exit(const Site& site, const Entry& entry, PyObject* options,
                                         std::span<PyObject* const> arguments, GraphFailure& failure) {
  SideExit exit(site, entry, options, arguments, failure);
  return exit.prepare() ? std::optional(exit.take()) : std::nullopt;
}

}  // namespace torchtrace
