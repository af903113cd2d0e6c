#include "trace/effects/updates.h"

#include "guards/explain.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/protocols/protocols.h"

namespace torchtrace {
namespace {

Ref ask_for_other_threads(Positional /*args*/) { return make_bool(has_other_threads()); }

bool is_beside_other_threads(Trace& trace) {
  PyObject* question = native_function<ask_for_other_threads, 0>("has_other_threads");
  return !trace.settings.is_export && trace.pin(trace.read_call(question, {})) == Py_True;
}

// Such as **kwargs, or the iterator of a loop that has a break in it.
bool is_likely_the_frames_own(const Trace& trace, const Value* container) {
  const bool is_argument = trace.guards[container->source].source.kind == Source::Kind::Argument;
  return is_argument && (container->kind == Value::Kind::Dict ||
                         (container->kind == Value::Kind::Iterator && trace.is_resumed));
}

}  // namespace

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
  if (old != nullptr && old->kind == Value::Kind::Unread) old = static_cast<Unread*>(old)->resolved;
  if (old == nullptr || !old->is_outside() || (old->type != &PyLong_Type && old->type != &PyFloat_Type))
    return;
  Updates& updates = trace.updates;
  updates.are_any = true;
  if (trace.guards[old->source].source.kind != Source::Kind::Call) updates.counters.push_back(old->source);
  if (updates.first_operation == 0 && updates.first_counter == 0)
    updates.first_counter = trace.current_step();
}

Step step_after_counters(Trace& trace) {
  const Updates& updates = trace.updates;
  const bool is_needed = trace.settings.may_break && trace.exits.first_committed() &&
                         updates.first_counter > 0 && updates.first_counter < updates.first_operation &&
                         is_beside_other_threads(trace);
  return is_needed ? updates.first_operation : 0;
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
