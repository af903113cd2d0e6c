#include "trace/builtins/context_variables.h"

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

Value* trace_get(const Invocation& call) {
  Value* variable = resolve(call[0]);
  variable->identity_matters = true;
  const auto found = call.trace.context_values.find(variable);
  return found != call.trace.context_values.end() ? found->second : trace_reading(call);
}

// The token can't be rebuilt. Its arguments are the variable, and what the trace had set it to before.
Value* trace_set(const Invocation& call) {
  Value* variable = resolve(call[0]);
  variable->identity_matters = true;
  Value* token = call.trace.make<Object>(&PyContextToken_Type);
  token->attributes().recipe.args = {{variable, std::exchange(call.trace.context_values[variable], call[1])}};
  return token;
}

Value* trace_reset(const Invocation& call) {
  Value* token = resolve(call[1]);
  if (token->is_outside() || token->type != &PyContextToken_Type) return nullptr;
  Values& made_with = token->attributes().recipe.args.positional;
  if (made_with.empty() || made_with[0] != resolve(call[0])) return nullptr;
  if (made_with[1] != nullptr) {
    call.trace.context_values[made_with[0]] = made_with[1];
  } else {
    call.trace.context_values.erase(made_with[0]);
  }
  made_with.clear();
  return call.trace.none();
}

const BuiltinTable table = {
    {"contextvars", "ContextVar.get", trace_get, 1, 2},
    {"contextvars", "ContextVar.set", trace_set, 2, 2},
    {"contextvars", "ContextVar.reset", trace_reset, 2, 2},
};

}  // namespace

void write_context_variables(Trace& trace) {
  for (const auto& [variable, value] : trace.context_values)
    trace.add_effect(find_in_mro(&PyContextVar_Type, "set"_py), {variable, value});
}

}  // namespace torchtrace
