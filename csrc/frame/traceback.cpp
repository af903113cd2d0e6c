#include "frame/traceback.h"

#include <frameobject.h>

#include "python/objects.h"

namespace torchtrace {

void add_to_traceback(PyObject* exception, const std::string& function, PyObject* filename, int line,
                      PyObject* globals, PyObject* variables) {
  const Ref path = steal_or_throw(PyUnicode_EncodeFSDefault(filename));
  const Ref code = steal_or_throw(as_object(PyCode_NewEmpty(PyBytes_AsString(path), function.c_str(), line)));
  const Ref names = globals != nullptr ? Ref::create(globals) : steal_or_throw(PyDict_New());
  const Ref frame = steal_or_throw(as_object(
      PyFrame_New(PyThreadState_Get(), reinterpret_cast<PyCodeObject*>(code.get()), names, variables)));
  const Ref entry = call_python(as_object(&PyTraceBack_Type), attribute(exception, "__traceback__"), frame,
                                make_int(0), make_int(line));
  check(PyException_SetTraceback(exception, entry));
}

}  // namespace torchtrace
