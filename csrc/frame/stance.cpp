#include "frame/stance.h"

#include "python/frame_hook.h"
#include "python/package.h"
#include "python/versions.h"

namespace torchtrace {

Stance current_stance() {
  // Guarded by the GIL, and never released. Each call of set_stance makes a new object.
  static PyObject* globals = nullptr;
  static PyObject* last_seen = nullptr;
  static Stance stance;
  static std::uint64_t version_seen = 0;  // of the dict in which a change would show
  const std::uint64_t version = version_of_dict(globals != nullptr ? globals : PyImport_GetModuleDict());
  if (version != 0 && version == version_seen) return stance;
  if (globals == nullptr) {
    PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), "torch._dynamo.eval_frame"_py);
    version_seen = version;
    if (module == nullptr || !PyModule_Check(module)) return {};  // so nobody has set one
    globals = Py_NewRef(PyModule_GetDict(module));
  }
  const Ref setting = Ref::create(PyDict_GetItem(globals, "_stance"_py));
  if (setting && setting.get() != last_seen) {
    const HookScope unhooked(nullptr);
    const Ref read = call_python(package::read_stance(), setting);
    stance = {static_cast<Stance::Kind>(PyLong_AsLong(tuple_items(read)[0])),
              tuple_items(read)[1] == Py_True};
    Py_XSETREF(last_seen, Py_NewRef(setting.get()));
  }
  version_seen = version;
  return stance;
}

}  // namespace torchtrace
