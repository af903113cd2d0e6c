// The extension module, torchtrace._C.
#include <vector>

#include "bindings/bindings.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

std::vector<void (*)(PyObject*)>& binders() {
  static std::vector<void (*)(PyObject*)> all;
  return all;
}

PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "torchtrace._C", .m_size = -1};

}  // namespace

Binding::Binding(void (*bind)(PyObject*)) { binders().push_back(bind); }

}  // namespace torchtrace

PyMODINIT_FUNC PyInit__C() {  // NOLINT(bugprone-reserved-identifier): CPython chooses the name
  using namespace torchtrace;
  return at_boundary([] {
    Ref module = steal_or_throw(PyModule_Create(&definition));
    for (auto* bind : binders()) bind(module);
    return module;
  });
}
