// Numbers that CPython changes whenever a dict or a class does. Zero means that there is none to rely on.
#pragma once

#include <cstdint>

#include "python/ref.h"

namespace torchtrace {

// Null from 3.13, where assigning an attribute can leave a dict's version as it was.
inline const std::uint64_t* place_of_version([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
  _Py_COMP_DIAG_PUSH _Py_COMP_DIAG_IGNORE_DEPR_DECLS return &reinterpret_cast<PyDictObject*>(dict)
      ->ma_version_tag;
  _Py_COMP_DIAG_POP
#else
  return nullptr;
#endif
}

// No two dicts ever have the same one.
inline std::uint64_t version_of_dict(PyObject* dict) {
  const std::uint64_t* place = place_of_version(dict);
  return place != nullptr ? *place : 0;
}

// It covers the class's bases too.
inline std::uint64_t version_of_type(PyObject* type) {
  return reinterpret_cast<PyTypeObject*>(type)->tp_version_tag;
}

}  // namespace torchtrace
