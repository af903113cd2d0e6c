#include "trace/rules.h"

#include "python/native_function.h"

namespace torchtrace {

Role role_of(Trace& trace, PyObject* callable) {
  const auto [entry, is_new] = trace.roles.try_emplace(callable);
  if (is_new) {
    entry->second = static_cast<int>(
        PyLong_AsLong(call_python(global<"torchtrace._tracing.rules", "role_of">(), callable)));
  }
  return static_cast<Role>(entry->second);
}

Owner owner_of(const Code& code) {
  return static_cast<Owner>(PyLong_AsLong(
      call_python(global<"torchtrace._tracing.rules", "owner_of">(), code.object->co_filename)));
}

bool is_dynamo_wrapper(const Code& code) {
  return call_python(global<"torchtrace._tracing.rules", "is_dynamo_wrapper">(), as_object(code.object))
             .get() == Py_True;
}

}  // namespace torchtrace
