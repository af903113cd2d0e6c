// Facts about an object as words of its memory, so that thousands can be checked in one tight loop.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>

#include "python/ref.h"

namespace torchtrace {

// It may only be read while its object is alive and has the type that it had.
struct Word {
  const void* address;
  std::uintptr_t expected;

  bool holds() const {
    std::uintptr_t found = 0;
    std::memcpy(&found, address, sizeof found);
    return found == expected;
  }
};

Word word_of_type(PyObject* object, const PyTypeObject* type);
// Of a dict, set, list, tuple or deque.
Word word_of_length(PyObject* container, Py_ssize_t length);

// These give nothing if no word says it, or if it is not so.

// Of a dict or a class; see versions.h.
std::optional<Word> word_of_version(PyObject* object, std::uint64_t version);
std::optional<Word> word_of_instance_dict(PyObject* object, PyObject* dict);
// That the member or getset descriptor reads `value` from the object.
std::optional<Word> word_of_field(PyObject* object, PyObject* descriptor, PyObject* value);

}  // namespace torchtrace
