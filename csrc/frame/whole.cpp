#include "frame/whole.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "frame/diagnostics.h"
#include "frame/policy.h"
#include "python/c_stack.h"
#include "python/collector.h"
#include "python/frame_hook.h"
#include "python/native_function.h"
#include "python/package.h"
#include "python/plain_data.h"
#include "rewrite/rebuild.h"
#include "rewrite/rewrite.h"
#include "rewrite/runtime.h"

namespace torchtrace {
namespace {

// (name, object) for each source.
Ref named(const Trace& trace, const std::vector<SourceId>& sources) {
  std::vector<Ref> pairs;
  pairs.reserve(sources.size());
  for (const SourceId source : sources)
    pairs.push_back(make_tuple({make_str(source_name(trace.guards, source)), trace.examples[source]}));
  return make_list(pairs);
}

// The same for each outside value that passes the test.
Ref named_if(const Trace& trace, const auto& test) {
  std::vector<SourceId> sources;
  for (const auto& value : trace.values()) {
    if (value->is_outside() && value->kind != Value::Kind::Unread && test(*value))
      sources.push_back(value->source);
  }
  return named(trace, sources);
}

bool is_module(const Value& value) {
  return PyType_IsSubtype(value.type, global_type<"torch.nn", "Module">()) != 0;
}

// The tensors of which the trace asked whether they are some other object.
Ref compared_tensors(const Trace& trace) {
  std::set<SourceId> operands;
  for (SourceId id = 0; id < trace.guards.size(); ++id) {
    const Source& source = trace.guards[id].source;
    if (source.kind == Source::Kind::Call && trace.examples[source.base].get() == global<"operator", "is_">())
      operands.insert(source.operands.begin(), source.operands.end());
  }
  return named_if(trace, [&](const Value& value) {
    return value.kind == Value::Kind::Tensor && (value.identity_matters || operands.contains(value.source));
  });
}

// Null stands for absence on both sides.
bool is_still(const Value* value, PyObject* original) {
  if (value == nullptr || original == nullptr) return value == nullptr && original == nullptr;
  return value->real.get() == original ||
         (value->kind == Value::Kind::Constant && is_same_constant(value->real, original));
}

// False for a dict or list that ends as it began, as when a flag is set and later cleared.
bool is_changed(const Value& value) {
  if (!value.is_written || value.kind == Value::Kind::Tensor) return false;
  if (value.kind == Value::Kind::Dict) {
    return !std::ranges::all_of(static_cast<const Dict&>(value).entries, [&](const Dict::Entry& entry) {
      return entry.key->real && is_still(entry.value, PyDict_GetItem(value.real, entry.key->real));
    });
  }
  if (!PyList_Check(value.real.get()) || value.kind != Value::Kind::List) return true;
  const auto& list = static_cast<const List&>(value);
  if (!list.is_loaded) return !list.items.empty();
  const std::span original(PySequence_Fast_ITEMS(value.real.get()), PyList_GET_SIZE(value.real.get()));
  return !std::ranges::equal(list.items, original, is_still);
}

// Keeps only the effects on `scratch`. Returns the functions of those that change no object, such as print.
Ref drop_effects(Trace& trace, std::span<PyObject* const> scratch) {
  const auto is_scratch = [&](const Value* value) {
    return std::ranges::find(scratch, value->real.get()) != scratch.end();
  };
  std::vector<Ref> calls;
  std::erase_if(trace.journal.effects, [&](const Effect& effect) {
    const Values& args = effect.call.args.positional;
    const auto target = std::ranges::find_if(args, &Value::is_written);
    if (target == args.end()) calls.push_back(effect.call.function);
    return target == args.end() || !is_scratch(*target);
  });
  for (const auto& value : trace.values()) value->is_written = value->is_written && is_scratch(value.get());
  trace.recording.mode_changes.clear();
  return make_list(calls);
}

// A constant in a tuple, (tensor, "size" or "stride", dim), or a list of a function and its operands.
Ref formula_of(Trace& trace, SourceId id, std::unordered_map<SourceId, Ref>& known) {
  if (const auto found = known.find(id); found != known.end()) return found->second;
  require_stack_room();
  const Source source = trace.guards[id].source;
  if (source.kind == Source::Kind::TensorSize || source.kind == Source::Kind::TensorStride) {
    return make_tuple({trace.examples[source.base],
                       make_str(source.kind == Source::Kind::TensorSize ? "size" : "stride"),
                       make_int(source.index)});
  }
  const auto is_constant = [](const Ref& part) {
    return PyTuple_Check(part.get()) && PyTuple_GET_SIZE(part.get()) == 1;
  };
  std::vector<Ref> operands;
  if (source.kind == Source::Kind::Call) {
    for (const SourceId operand : source.operands) operands.push_back(formula_of(trace, operand, known));
  }
  if (std::ranges::all_of(operands, is_constant))
    return known[id] = make_tuple({trace.examples[id] ? trace.examples[id] : none()});
  operands.insert(operands.begin(), trace.examples[source.base]);
  return known[id] = make_list(operands);
}

// (formula, the value that it must have, the line that needs that)
Ref size_guards(Trace& trace) {
  std::vector<Ref> guards;
  std::unordered_map<SourceId, Ref> known;
  for (SourceId id = 0; id < trace.guards.size(); ++id) {
    const Guard& guard = trace.guards[id];
    if (!guard.constant || guard.source.kind == Source::Kind::Known) continue;
    const Ref formula = formula_of(trace, id, known);
    const auto cause = trace.guards.causes.find(id);
    if (!PyTuple_Check(formula.get()) || PyTuple_GET_SIZE(formula.get()) > 1)
      guards.push_back(make_tuple(
          {formula, guard.constant, make_str(cause != trace.guards.causes.end() ? cause->second : "")}));
  }
  return make_list(guards);
}

Ref stub_for(Trace& trace, const Subject& subject, Session* session) {
  const auto* code = reinterpret_cast<PyCodeObject*>(subject.code.get());
  Ref object = make_stub({.name = "export",
                          .subject = {subject.code, {}},
                          .function = Ref::create(code->co_name),
                          .filename = Ref::create(code->co_filename),
                          .line = code->co_firstlineno});
  Stub& stub = stub_of(object);
  stub.call.emplace(trace);
  stub.graph = std::move(trace.recording.graph);
  stub.guards = std::make_shared<GuardSet>(std::move(trace.guards));
  if (session != nullptr) enroll(*session, object);
  return object;
}

}  // namespace

Ref trace_whole(std::span<PyObject* const> arguments, std::span<PyObject* const> scratch, Session* session,
                bool reads_data, bool has_free_sizes) {
  const HookScope unhooked(nullptr);
  const CollectorPause pause;
  const Site site = {.subject = Subject::of(arguments[0])};
  if (current_modes().intercepted)
    throw_graph_break_error(Break::in(site, {Reason::Watched, "a mode or transform is active"}));

  const Ref options = session != nullptr ? session->options : none();
  TraceSettings settings = {.options = options,
                            .is_export = true,
                            .limits = read_limits(),
                            .may_break = false,
                            .numbers_vary = has_free_sizes ? Variation::OnceSeen : Variation::Never,
                            .reads_data = reads_data};
  Traced traced = trace_frames({}, arguments, settings, /*stop_at=*/-1);
  if (traced.cause) throw_graph_break_error(Break::in(site, *traced.cause, traced.frames));
  Trace& trace = *traced.trace;

  Ref result = call_python(package::whole_trace());
  const auto set = [&](const char* name, const Ref& value) {
    check(PyObject_SetAttrString(result, name, value));
  };
  std::vector<SourceId> written;
  written.reserve(trace.recording.written_inputs.size());
  for (const Value* tensor : trace.recording.written_inputs) written.push_back(tensor->source);
  set("written", named(trace, written));
  if (traced.ending == Traced::Ending::Raised) return result;

  set("inputs", named(trace, trace.recording.inputs));
  set("size_guards", has_free_sizes ? size_guards(trace) : make_list({}));
  set("modules", named_if(trace, is_module));
  set("compared", compared_tensors(trace));
  set("changed", named_if(trace, is_changed));
  set("calls", drop_effects(trace, scratch));
  const Ref outputs = make_list({});
  const Ref graph_call = runtime::returning(outputs);
  set("outputs", outputs);
  try {
    const Rewritten rewritten =
        rewrite(traced, decode(site.subject.code), site.subject.globals, {.compiled_stub = graph_call});
    std::vector<Ref> operands;
    operands.reserve(rewritten.sources.size());
    for (const SourceId source : rewritten.sources) operands.push_back(trace.examples[source]);
    set("rebuild", rewritten.function);
    set("operands", make_list(operands));
    std::unordered_map<SourceId, Ref> known;
    set("formulas", list_of(has_free_sizes ? rewritten.sources : std::vector<SourceId>(),
                            [&](SourceId id) { return formula_of(trace, id, known); }));
  } catch (const CannotRebuild& obstacle) {
    throw_graph_break_error(Break::in(site, {Reason::CannotRebuild, obstacle.what}));
  } catch (const GraphBreak& cause) {
    throw_graph_break_error(Break::in(site, cause));
  }
  set("stub", stub_for(trace, site.subject, session));
  return result;
}

}  // namespace torchtrace
