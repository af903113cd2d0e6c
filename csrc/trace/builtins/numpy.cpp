#include "trace/builtins/numpy.h"

#include <algorithm>

#include "python/native_function.h"
#include "python/package.h"
#include "torch/warnings.h"
#include "trace/builtins/builtin.h"
#include "trace/protocols/protocols.h"

namespace torchtrace {
namespace {

// A warning belongs at the program's own line, so then CPython makes the call.
Ref evaluate_silently(Positional args) {
  const WarningTrap warnings;
  Ref result =
      steal_or_throw(PyObject_Vectorcall(package::evaluate_numpy(), args.data(), args.size(), nullptr));
  if (warnings.caught_any()) throw_python(PyExc_ValueError, "it warns");
  return result;
}

// Whether some array in it was there before the call, and so may share memory with a tensor.
bool has_older_array(Trace& trace, Value* value) {
  descend(trace);
  if (as<Tuple>(value) == nullptr && as<List>(value) == nullptr)
    return is_numpy_array(value) && !is_made_by_numpy(trace, resolve(value));
  return std::ranges::any_of(Values(items_of(trace, value)),
                             [&](Value* item) { return has_older_array(trace, item); });
}

Value* trace_from_numpy(const Invocation& call) {
  const bool keeps_mode = current_modes().inference == call.trace.guards.modes.inference;
  return keeps_mode && is_numpy_array(call[0]) ? call_numpy(call.trace, call.callee, call.args) : nullptr;
}

const BuiltinTable numpy_table = {{"torch", "from_numpy", trace_from_numpy, 1, 1}};

}  // namespace

bool is_numpy_value(Value* value) {
  const PyTypeObject* type = type_of(value);
  return as<Object>(value) != nullptr && type->tp_as_buffer != nullptr &&
         (type->tp_flags & Py_TPFLAGS_HEAPTYPE) == 0 && std::string_view(type->tp_name).starts_with("numpy.");
}

bool is_numpy_array(Value* value) { return std::string_view(type_of(value)->tp_name) == "numpy.ndarray"; }

Value* call_numpy(Trace& trace, PyObject* function, const Args& args) {
  Values given = args.positional;
  std::vector<Ref> names;
  for (const auto& [name, value] : args.keywords) {
    names.push_back(Ref::create(name));
    given.push_back(value);
  }
  const bool reads_older_array =
      std::ranges::any_of(given, [&](Value* value) { return has_older_array(trace, value); });
  const bool may_have_changed = !trace.recording.written_inputs.empty() || trace.recording.runs_foreign_code;
  if (reads_older_array && may_have_changed) return nullptr;

  // Not read_call: two calls that are alike make two arrays.
  Source source = {.kind = Source::Kind::Call,
                   .base = trace.source_of(trace.known(native_function<evaluate_silently, 2>("numpy"))),
                   .operands = {trace.source_of(trace.known(function)),
                                trace.source_of(trace.known(torchtrace::make_tuple(names)))}};
  for (Value* value : given) {
    Value* twin = with_source(trace, value);
    if (twin == nullptr) return nullptr;
    source.operands.push_back(trace.source_of(twin));
  }
  Value* result = trace.read(std::move(source));
  if (result != nullptr && !reads_older_array) trace.made_by_numpy.insert(result->source);
  return result;
}

bool is_made_by_numpy(const Trace& trace, const Value* value) {
  return trace.made_by_numpy.contains(value->source);
}

std::optional<Args> with_arrays_as_indices(Trace& trace, PyObject* callee, const Args& args) {
  if ((callee != global<"torch._C", "TensorBase.__getitem__">() &&
       callee != global<"torch._C", "TensorBase.__setitem__">()) ||
      args.positional.size() < 2) {
    return std::nullopt;
  }
  Value* key = args.positional[1];
  const Values parts = type_of(key) == &PyTuple_Type ? items_of(trace, key) : Values{key};
  if (std::ranges::none_of(parts, is_numpy_array)) return std::nullopt;
  Args converted = args;
  converted.positional[1] = call(trace, trace.known(package::index_from_arrays()), {parts});
  return converted;
}

Value* convert_array(Trace& trace, PyObject* callee, const Args& args) {
  const bool copies = callee == global<"torch", "tensor">();
  if ((!copies && callee != global<"torch", "as_tensor">()) || args.positional.empty() ||
      !is_numpy_array(args.positional[0])) {
    return nullptr;
  }
  PyObject* stand_in = package::from_array();
  return call(trace, trace.known(stand_in), args.with_first(trace.boolean(copies)));
}

}  // namespace torchtrace
