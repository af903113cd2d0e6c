#include "trace/builtins/builtin.h"

#include <algorithm>
#include <ranges>
#include <string_view>

#include "python/introspection.h"
#include "python/package.h"

namespace torchtrace {
namespace {

std::vector<Builtin>& all_rows() {
  static std::vector<Builtin> rows;
  return rows;
}

struct Treatment {
  const Builtin* row = nullptr;
  PyObject* stand_in = nullptr;
  bool is_listed = false;  // in torchtrace._tracing.standins, which has not been asked for it yet
};
using Treatments = std::unordered_map<PyObject*, Treatment>;

// Like getattr along the path, except that a class gives only the descriptor that it holds itself.
Ref look_up(Ref object, std::string_view path) {
  for (const auto part : std::views::split(path, '.')) {
    const std::string name(part.begin(), part.end());
    object = PyType_Check(object)
                 ? Ref::create(PyDict_GetItemString(namespace_of(as_type(object)), name.c_str()))
                 : optional_attribute(object, name.c_str());
    if (!object) break;
  }
  return object;
}

// The callables in the table are never freed, so their addresses can't be reused.
Treatments* gather_treatments() {
  auto treatments = std::make_unique<Treatments>();
  for (const Builtin& row : all_rows()) {
    const Ref module = imported(row.module);
    for (const auto path : std::views::split(std::string_view(row.paths), ' ')) {
      if (Ref callable = look_up(module, {path.begin(), path.end()}))
        (*treatments)[callable.release()].row = &row;
    }
  }
  PyObject* listed = package::stand_in_files();
  PyObject* original = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(listed, &at, &original, nullptr) != 0;)
    (*treatments)[original].is_listed = true;
  return treatments.release();
}

PyObject* stand_in_for(PyObject* original, Treatment& treatment) {
  if (treatment.is_listed) {
    Ref found = call_python(package::stand_in_for(), original);
    if (found.get() != Py_None) treatment.stand_in = found.release();
    treatment.is_listed = false;
  }
  return treatment.stand_in;
}

// Many C types have a wrapper of their own around a slot that they share.
PyObject* canonical(PyObject* callable) {
  void* slot = wrapped_slot(callable);
  if (slot == reinterpret_cast<void*>(PyObject_GenericGetAttr) ||
      slot == reinterpret_cast<void*>(PyObject_GenericSetAttr)) {
    return find_in_mro(&PyBaseObject_Type, PyDescr_NAME(callable));
  }
  PyTypeObject* exception = as_type(PyExc_BaseException);
  if (slot == reinterpret_cast<void*>(exception->tp_init) ||
      slot == reinterpret_cast<void*>(exception->tp_str)) {
    return find_in_mro(exception, PyDescr_NAME(callable));
  }
  return slot == reinterpret_cast<void*>(PyObject_SelfIter) ? find_in_mro(&PyGen_Type, "__iter__"_py)
                                                            : callable;
}

// There is no frame while the generators that are left are closed.
bool is_in_stand_in(const Trace& trace) {
  return trace.frame != nullptr && trace.frame->owner == Owner::StandIn;
}

// dict's own methods go around the order that an OrderedDict keeps, which a trace doesn't hold apart from the
// contents. Stand-ins mean both.
bool goes_around_order(const Trace& trace, PyObject* callable, const Args& args) {
  const bool is_of_dict = (Py_IS_TYPE(callable, &PyMethodDescr_Type) || wrapped_slot(callable) != nullptr) &&
                          PyDescr_TYPE(callable) == &PyDict_Type;
  return is_of_dict && !args.positional.empty() && !is_in_stand_in(trace) &&
         find_in_mro(&PyODict_Type, PyDescr_NAME(callable)) != callable &&
         PyType_IsSubtype(type_of(args.positional[0]), &PyODict_Type) != 0;
}

// CPython raises for it. Stand-ins lend one type's methods to another on purpose.
bool has_foreign_self(const Trace& trace, PyObject* callable, const Args& args) {
  return (Py_IS_TYPE(callable, &PyMethodDescr_Type) || Py_IS_TYPE(callable, &PyWrapperDescr_Type)) &&
         PyDescr_TYPE(callable) != &PyBaseObject_Type && !args.positional.empty() && !is_in_stand_in(trace) &&
         PyType_IsSubtype(type_of(args.positional[0]), PyDescr_TYPE(callable)) == 0;
}

bool admits(const Builtin& row, const Args& args) {
  const auto count = std::ssize(args.positional);
  return count >= row.min_arity &&
         (row.max_arity == Builtin::kAnyArguments || (count <= row.max_arity && args.keywords.empty()));
}

}  // namespace

BuiltinTable::BuiltinTable(std::initializer_list<Builtin> rows) { all_rows().insert(all_rows().end(), rows); }

Value* Invocation::keyword(PyObject* name) const {
  const auto found = std::ranges::find(args.keywords, name, &std::pair<PyObject*, Value*>::first);
  return found != args.keywords.end() ? found->second : nullptr;
}

Value* call_builtin(Trace& trace, Value* callee, const Args& args, bool is_direct) {
  static Treatments* treatments = nullptr;
  if (treatments == nullptr) treatments = gather_treatments();
  const auto found = treatments->find(canonical(callee->real));
  if (found == treatments->end()) return nullptr;

  PyObject* callable = trace.pin(callee);
  const Builtin* row = found->second.row;
  if (has_foreign_self(trace, callable, args))
    unsupported("a method of " + type_name(PyDescr_TYPE(callable)) + " on a " +
                type_name(args.positional[0]));
  if (goes_around_order(trace, found->first, args))
    unsupported("dict." + str_of(PyDescr_NAME(callable)) + " of an OrderedDict");
  if (row != nullptr && admits(*row, args)) {
    if (Value* result = row->trace({trace, callable, args, row->datum, is_direct})) return result;
  }
  PyObject* stand_in = stand_in_for(found->first, found->second);
  if (stand_in == nullptr) return nullptr;
  Value* result = call(trace, trace.known(stand_in), args);
  // A generator that stands in for zip or its like must answer to that type.
  if (result->kind == Value::Kind::Generator && result->type == &PyCallIter_Type && PyType_Check(callable) &&
      as_type(callable)->tp_iternext != nullptr) {
    result->type = as_type(callable);
  }
  return result;
}

Value* trace_pure(const Invocation& call) { return try_fold(call.trace, call.callee, call.args); }

Value* trace_reading(const Invocation& call) {
  if (!call.args.keywords.empty() || !std::ranges::all_of(call.args.positional, Trace::has_source))
    return nullptr;
  return call.trace.read_call(call.callee, call.args.positional);
}

}  // namespace torchtrace
