// Numbers that CPython changes whenever a dict or a class does. Zero means that there is none to rely on.
#pragma once

#include <cstdint>

#include "python/ref.h"

namespace torchtrace {

// No two dicts ever have the same one. From 3.13, assigning an attribute can leave it as it was.
inline std::uint64_t version_of_dict([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
  _Py_COMP_DIAG_PUSH _Py_COMP_DIAG_IGNORE_DEPR_DECLS return reinterpret_cast<PyDictObject*>(dict)
      ->ma_version_tag;
  _Py_COMP_DIAG_POP
#else
  return 0;
#endif
}

// It covers the class's bases too.
inline std::uint64_t version_of_type(PyObject* type) {
  return reinterpret_cast<PyTypeObject*>(type)->tp_version_tag;
}

}  // namespace torchtrace
