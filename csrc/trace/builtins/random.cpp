// Python's random numbers. The guards draw them from a copy of the generator, so they are inputs of the graph,
// and the rewritten code then draws them again from the generator itself.
#include <algorithm>

#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/protocols.h"
#include "trace/updates.h"

namespace torchtrace {
namespace {

// (generator). One with methods of its own has no copy.
Ref copy_generator(Positional args) {
  PyObject* type = global<"random", "Random">();
  if (PyDict_Size(attribute(args[0], "__dict__")) != 1) throw_python(PyExc_TypeError, "it has been patched");
  Ref copy = call_python(attribute(type, "__new__"), type);
  PyObject* native = global<"_random", "Random">();
  call_python(attribute(native, "setstate"), copy, call_python(attribute(native, "getstate"), args[0]));
  check(PyObject_SetAttr(copy, "gauss_next"_py, attribute(args[0], "gauss_next")));
  return copy;
}

Value* trace_draw(const Invocation& call) {
  Trace& trace = call.trace;
  Value* generator = resolve(call[0]);
  const auto is_constant = [](Value* value) { return as<Constant>(value) != nullptr; };
  if (!generator->is_outside() || generator->type != global_type<"random", "Random">() ||
      trace.settings.numbers_vary == Variation::Never || trace.recording.runs_foreign_code ||
      !std::ranges::all_of(call.args.without_first().positional, is_constant)) {
    return nullptr;
  }
  note_removal(trace, generator);
  generator->is_written = true;
  Value* copy = trace.read_call(native_function<copy_generator, 1>("copy"), {generator});
  if (copy == nullptr) return nullptr;
  Source draw = {.kind = Source::Kind::Call,
                 .base = trace.source_of(trace.known(call.callee)),
                 .operands = {copy->source}};
  for (Value* value : call.args.without_first().positional) draw.operands.push_back(trace.source_of(value));
  Value* number = trace.read(std::move(draw));
  if (number == nullptr) graph_break(Reason::UnknownCall, "a draw from `random` that raises");
  trace.drawn.insert(number->source);
  trace.add_effect(call.callee, call.args.positional);
  return as_variable(number);
}

const BuiltinTable table = {
    {"_random", "Random.random", trace_draw, 1, 1},
    {"random",
     "Random.betavariate Random.expovariate Random.gammavariate Random.gauss Random.lognormvariate "
     "Random.normalvariate Random.randint Random.randrange Random.triangular Random.uniform",
     trace_draw, 1, 4},
};

}  // namespace
}  // namespace torchtrace
