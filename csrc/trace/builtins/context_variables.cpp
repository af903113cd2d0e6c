#include "trace/builtins/context_variables.h"

#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

// For each variable, the newest token that leads back to the outside's value.
struct OutermostTokens : std::map<Value*, Value*> {};

Value* trace_get(const Invocation& call) {
  Value* variable = resolve(call[0]);
  variable->identity_matters = true;
  const auto found = call.trace.journal.context_values.find(variable);
  return found != call.trace.journal.context_values.end() ? found->second : trace_reading(call);
}

// The arguments of a token's recipe. The last is what the trace had set the variable to before, if anything.
enum TokenPart : std::uint8_t { kVariable, kValue, kIsUsed, kPrevious };

// Only an unused token without a previous value leaves the variable changed. An effect then sets it for good.
Ref remake_token(Positional parts) {
  const auto set = [&](PyObject* value) { return steal_or_throw(PyContextVar_Set(parts[kVariable], value)); };
  const Ref outer = parts.size() > kPrevious ? set(parts[kPrevious]) : Ref();
  Ref token = set(parts[kValue]);
  if (parts[kIsUsed] == Py_True) check(PyContextVar_Reset(parts[kVariable], token));
  if (outer) check(PyContextVar_Reset(parts[kVariable], outer));
  return token;
}

Value* trace_set(const Invocation& call) {
  Trace& trace = call.trace;
  Value* variable = resolve(call[0]);
  variable->identity_matters = true;
  Value* token = trace.make<Object>(&PyContextToken_Type);
  Recipe& recipe = token->attributes().recipe;
  recipe = {Ref::create(native_function<remake_token, kPrevious>("remake_token")),
            {{variable, call[1], trace.known(Py_False)}}};
  if (Value* previous = std::exchange(trace.journal.context_values[variable], call[1])) {
    recipe.args.positional.push_back(previous);
  } else if (Value* earlier = std::exchange(trace.notes<OutermostTokens>()[variable], token)) {
    earlier->attributes().recipe.function = Ref();  // remade after this one, it would see the wrong old value
  }
  return token;
}

Value* trace_reset(const Invocation& call) {
  Value* token = resolve(call[1]);
  if (token->is_outside() || token->type != &PyContextToken_Type) return nullptr;
  Values& parts = token->attributes().recipe.args.positional;
  if (parts[kIsUsed]->real.get() == Py_True || parts[kVariable] != resolve(call[0])) return nullptr;
  if (parts.size() > kPrevious) {
    call.trace.journal.context_values[parts[kVariable]] = parts[kPrevious];
  } else {
    call.trace.journal.context_values.erase(parts[kVariable]);
  }
  parts[kValue] = call.trace.none();
  parts[kIsUsed] = call.trace.known(Py_True);
  return call.trace.none();
}

const BuiltinTable context_variables_table = {
    {"contextvars", "ContextVar.get", trace_get, 1, 2},
    {"contextvars", "ContextVar.set", trace_set, 2, 2},
    {"contextvars", "ContextVar.reset", trace_reset, 2, 2},
};

}  // namespace

void write_context_variables(Trace& trace) {
  for (const auto& [variable, value] : trace.journal.context_values)
    trace.add_effect(find_in_mro(&PyContextVar_Type, "set"_py), {variable, value});
}

}  // namespace torchtrace
