#include "trace/effects/updates.h"

#include <algorithm>
#include <set>

#include "guards/explain.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/protocols/protocols.h"

namespace torchtrace {
namespace {

Ref ask_for_other_threads(Positional /*args*/) { return make_bool(has_other_threads()); }

// Whether the guards ask more than its type, of it or of anything that is computed from it.
bool has_conditions(const GuardSet& guards, SourceId source) {
  std::set<SourceId> derived = {source};
  const auto is_derived = [&](SourceId id) { return derived.contains(id); };
  for (SourceId id = source; id < guards.size(); ++id) {
    const Guard& guard = guards[id];
    if (id != source && !is_derived(guard.source.base) &&
        std::ranges::none_of(guard.source.operands, is_derived))
      continue;
    if (guard.constant || guard.identity != nullptr || guard.length >= 0) return true;
    derived.insert(id);
  }
  return false;
}

// What programs add to, as in `log += line`.
bool is_sequence(const Value* value) {
  return value->type == &PyUnicode_Type || value->type == &PyBytes_Type || value->type == &PyTuple_Type ||
         value->type == &PyList_Type;
}

// Such as **kwargs, or the iterator of a loop that has a break in it.
bool is_likely_the_frames_own(const Trace& trace, const Value* container) {
  const bool is_argument = trace.guards[container->source].source.kind == Source::Kind::Argument;
  return is_argument && (container->kind == Value::Kind::Dict ||
                         (container->kind == Value::Kind::Iterator && trace.is_resumed));
}

void note_update(Trace& trace, Step read_at, SourceId old) {
  Updates& updates = trace.updates;
  updates.are_any = true;
  updates.follow_output = updates.first_output > 0;
  if (updates.first_operation > 0 && read_at > updates.first_operation)
    updates.late_reads.emplace_back(read_at, old);
  if (updates.first_operation == 0 && updates.first_counter == 0)
    updates.first_counter = trace.current_step();
}

}  // namespace

bool is_beside_other_threads(Trace& trace) {
  PyObject* question = native_function<ask_for_other_threads, 0>("has_other_threads");
  return !trace.settings.is_export && trace.pin(trace.read_call(question, {})) == Py_True;
}

void note_removal(Trace& trace, Value* container) {
  container = resolve(container);
  if (!container->is_outside()) return;
  if (const List* list = as<List>(container); list != nullptr && list->items.size() > list->original.size())
    return;
  trace.updates.are_any = true;
  if (trace.settings.may_break && !is_likely_the_frames_own(trace, container) &&
      is_beside_other_threads(trace))
    graph_break(Reason::SharedState, "taking from a " + type_name(container));
}

void note_replacement(Trace& trace, Value* old) {
  if (old == nullptr) return;
  const Step read_at = old->birth;
  if (old->kind == Value::Kind::Unread) old = static_cast<Unread*>(old)->resolved;
  if (old == nullptr || !old->is_outside()) return;
  const bool is_number = old->type == &PyLong_Type || old->type == &PyFloat_Type;
  if (!is_number && !is_sequence(old)) return;
  note_update(trace, read_at, old->source);
  if (is_number && trace.guards[old->source].source.kind != Source::Kind::Call)
    trace.updates.counters.push_back(old->source);
}

void note_insertion(Trace& trace, Value* dict, Value* key) {
  const bool is_one_step =
      trace.frame != nullptr && trace.frame->owner == Owner::StandIn && key->kind == Value::Kind::Constant;
  if (is_one_step && !is_likely_the_frames_own(trace, dict))
    note_update(trace, trace.current_step(), kNoSource);
}

Step step_after_counters(Trace& trace) {
  const Updates& updates = trace.updates;
  const bool is_needed = trace.settings.may_break && trace.exits.first_committed() &&
                         updates.first_counter > 0 && updates.first_counter < updates.first_operation &&
                         is_beside_other_threads(trace);
  return is_needed ? updates.first_operation : 0;
}

Step step_of_guarded_update(Trace& trace) {
  const TraceSettings& settings = trace.settings;
  if (!settings.may_break || !trace.exits.first_committed() || trace.updates.late_reads.empty()) return 0;
  const auto will_vary = [&](const std::string& name) {
    return settings.numbers_vary != Variation::Never && !settings.varying.contains(name);
  };
  if (!is_beside_other_threads(trace) || std::ranges::any_of(counters_to_vary(trace), will_vary)) return 0;
  for (const auto& [step, source] : trace.updates.late_reads) {
    if (source == kNoSource || has_conditions(trace.guards, source)) return step;
  }
  return 0;
}

Step step_of_output_before_update(Trace& trace) {
  const bool is_needed =
      trace.settings.may_break && trace.updates.follow_output && is_beside_other_threads(trace);
  return is_needed ? trace.updates.first_output : 0;
}

Step step_of_shared_backward(Trace& trace) {
  for (const auto& [step, leaf] : trace.updates.accumulations) {
    if (leaf->writes == 0) return trace.settings.may_break && is_beside_other_threads(trace) ? step : 0;
  }
  return 0;
}

std::vector<std::string> counters_to_vary(Trace& trace) {
  std::vector<std::string> names;
  if (!trace.exits.first_committed() || trace.updates.counters.empty() || !is_beside_other_threads(trace))
    return names;
  for (const SourceId counter : trace.updates.counters) names.push_back(source_name(trace.guards, counter));
  return names;
}

}  // namespace torchtrace
