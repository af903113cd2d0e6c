// str, repr and format.
#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/effects/deferred.h"

namespace torchtrace {
namespace {

Value* checked_text(Value* text) {
  if (type_of(text) != &PyUnicode_Type) unsupported("a " + type_name(text) + " where a string is expected");
  return text;
}

void refuse_tensor(Value* value) {
  if (as<Tensor>(value) != nullptr) graph_break(Reason::TensorData, "a tensor is turned into text");
}

Value* trace_convert(const Invocation& call) { return to_text(call.trace, call[0], call.datum); }

Value* trace_format(const Invocation& call) {
  return format(call.trace, call[0], call.size() > 1 ? call[1] : call.trace.string(""));
}

Value* trace_object_format(const Invocation& call) {
  return is_true(call.trace, call[1]) ? nullptr : to_text(call.trace, call[0], 's');
}

const BuiltinTable text_table = {
    {"builtins", "str", trace_convert, 1, 1, 's'},
    {"builtins", "repr object.__str__", trace_convert, 1, 1, 'r'},
    {"builtins", "ascii", trace_convert, 1, 1, 'a'},
    {"builtins", "format", trace_format, 1, 2},
    {"builtins", "object.__format__", trace_object_format, 2, 2},
};

}  // namespace

Value* to_text(Trace& trace, Value* value, int conversion) {
  if (conversion == 's' && type_of(value) == &PyUnicode_Type) return value;
  if (conversion == 'a') return fold(trace, global<"builtins", "ascii">(), {{value}});
  PyObject* function = conversion == 's' ? as_object(&PyUnicode_Type) : global<"builtins", "repr">();
  if (Value* text = try_fold(trace, function, {{value}})) return text;
  if (Value* text = pending_text(trace, function, {{value}})) return text;
  refuse_tensor(value);
  return checked_text(call_special(trace, value, conversion == 's' ? "__str__"_py : "__repr__"_py));
}

Value* format(Trace& trace, Value* value, Value* spec) {
  PyObject* function = global<"builtins", "format">();
  if (Value* text = try_fold(trace, function, {{value, spec}})) return text;
  trace.pin(require<Constant>(spec));
  if (Value* text = pending_text(trace, function, {{value, spec}})) return text;
  refuse_tensor(value);
  return checked_text(call_special(trace, value, "__format__"_py, {spec}));
}

}  // namespace torchtrace
