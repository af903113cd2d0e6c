#include "bytecode/code.h"

#include <memory>
#include <stdexcept>

#include "bytecode/translate.h"
#include "python/objects.h"

#if PY_VERSION_HEX < 0x030C0000
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra
#endif

namespace torchtrace {
namespace {

Py_ssize_t extra_index() {
  static const Py_ssize_t index =
      PyUnstable_Eval_RequestCodeExtraIndex([](void* code) { delete static_cast<Code*>(code); });
  if (index < 0) throw std::runtime_error("other extensions have taken every slot of co_extra");
  return index;
}

const Code* cached(PyObject* code) {
  void* extra = nullptr;
  check(PyUnstable_Code_GetExtra(code, extra_index(), &extra));
  return static_cast<const Code*>(extra);
}

}  // namespace

int Code::parameter_count() const {
  return object->co_argcount + object->co_kwonlyargcount + (has_flag(CO_VARARGS) ? 1 : 0) +
         (has_flag(CO_VARKEYWORDS) ? 1 : 0);
}

const Code& decode(PyObject* code) {
  if (!PyCode_Check(code)) throw_python(PyExc_TypeError, "expected code, got " + type_name(Py_TYPE(code)));
  if (const Code* known = cached(code)) return *known;

  auto decoded = std::make_unique<Code>();
  decoded->object = reinterpret_cast<PyCodeObject*>(code);
  decoded->instructions = translate(decoded->object, disassemble(decoded->object));
  decoded->free_count = decoded->object->co_nfreevars;
  for (PyObject* name : tuple_items(decoded->object->co_localsplusnames)) {
    decoded->local_names.push_back(Ref::create(name));
  }

  // The first decoding imports a module, so another thread may have come by.
  if (const Code* known = cached(code)) return *known;
  check(PyUnstable_Code_SetExtra(code, extra_index(), decoded.get()));
  return *decoded.release();
}

}  // namespace torchtrace
