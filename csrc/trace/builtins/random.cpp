#include "trace/builtins/random.h"

#include <algorithm>

#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/builtins/numpy.h"
#include "trace/effects/updates.h"
#include "trace/protocols/protocols.h"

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

Value* trace_draw(const Invocation& call) { return draw_number(call.trace, call.callee, call.args); }

const BuiltinTable random_table = {
    {"_random", "Random.random", trace_draw, 1, 1},
    {"random",
     "Random.betavariate Random.expovariate Random.gammavariate Random.gauss Random.lognormvariate "
     "Random.normalvariate Random.randint Random.randrange Random.triangular Random.uniform",
     trace_draw, 1, 4},
};

// Null for a generator of another type.
PyObject* copier_of(Value* generator) {
  if (generator->type == global_type<"random", "Random">()) return native_function<copy_generator, 1>("copy");
  const bool is_numpys = std::string_view(generator->type->tp_name) == "numpy.random.mtrand.RandomState";
  return is_numpys ? package::copy_generator() : nullptr;
}

}  // namespace

Value* draw_number(Trace& trace, PyObject* method, const Args& args) {
  if (args.positional.empty() || !args.keywords.empty()) return nullptr;
  Value* generator = resolve(args.positional[0]);
  const Values parameters = args.without_first().positional;
  PyObject* copier = generator->is_outside() ? copier_of(generator) : nullptr;
  if (copier == nullptr || trace.settings.numbers_vary == Variation::Never ||
      trace.recording.runs_foreign_code ||
      !std::ranges::all_of(parameters, [](Value* value) { return as<Constant>(value) != nullptr; })) {
    return nullptr;
  }
  note_removal(trace, generator);
  generator->is_written = true;
  Value* copy = trace.read_call(copier, {generator});
  if (copy == nullptr) return nullptr;
  Source draw = {
      .kind = Source::Kind::Call, .base = trace.source_of(trace.known(method)), .operands = {copy->source}};
  for (Value* value : parameters) draw.operands.push_back(trace.source_of(value));
  Value* number = trace.read(std::move(draw));
  if (number == nullptr) graph_break(Reason::UnknownCall, "a random draw that raises");
  trace.drawn.insert(number->source);
  if (is_numpy_array(number)) trace.made_by_numpy.insert(number->source);
  trace.add_effect(method, args.positional);
  return as_variable(number);
}

}  // namespace torchtrace
