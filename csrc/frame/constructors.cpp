#include "frame/constructors.h"

#include "bytecode/code.h"
#include "python/frame_hook.h"
#include "python/native_function.h"

namespace torchtrace {

bool is_module_constructor(PyObject* function, std::span<PyObject* const> parameters) {
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function));
  return code->co_name == "__init__"_py && code->co_argcount > 0 && parameters[0] != nullptr &&
         PyObject_TypeCheck(parameters[0], (global_type<"torch.nn", "Module">()));
}

Ref call_uncaptured(PyObject* function, std::span<PyObject* const> parameters) {
  const HookScope unhooked(nullptr);
  const Code& code = decode(PyFunction_GET_CODE(function));
  const int named_count = code.object->co_argcount + code.object->co_kwonlyargcount;
  std::vector<Ref> positional;
  for (PyObject* value : parameters.first(code.object->co_argcount)) positional.push_back(Ref::create(value));
  if (code.has_flag(CO_VARARGS)) {
    for (PyObject* value : tuple_items(parameters[named_count])) positional.push_back(Ref::create(value));
  }
  const Ref keywords =
      steal_or_throw(code.has_flag(CO_VARKEYWORDS) ? PyDict_Copy(parameters.back()) : PyDict_New());
  for (int index = code.object->co_argcount; index < named_count; ++index)
    check(PyDict_SetItem(keywords, code.local_names[index], parameters[index]));
  return steal_or_throw(PyObject_Call(function, torchtrace::make_tuple(positional), keywords));
}

}  // namespace torchtrace
