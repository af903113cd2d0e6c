#include "trace/rules.h"

#include "python/package.h"

namespace torchtrace {
namespace {

struct Roles : std::unordered_map<PyObject*, Role> {};

}  // namespace

Role role_of(Trace& trace, PyObject* callable) {
  const auto [entry, is_new] = trace.notes<Roles>().try_emplace(callable);
  if (is_new) {
    entry->second = static_cast<Role>(PyLong_AsLong(call_python(package::role_of(), callable)));
  }
  return entry->second;
}

Owner owner_of(const Code& code) {
  return static_cast<Owner>(PyLong_AsLong(call_python(package::owner_of(), code.object->co_filename)));
}

bool is_dynamo_wrapper(const Code& code) {
  return call_python(package::is_dynamo_wrapper(), as_object(code.object)).get() == Py_True;
}

}  // namespace torchtrace
