// What kind of Python code a node calls.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "graph/graph.h"

namespace torchtrace {

struct Target {
  enum class Kind : std::uint8_t {
    Binding,      // a C function or method of PyTorch, an operator, or a tensor attribute
    TorchPython,  // one of PyTorch's tensor functions that is written in Python
    Foreign,      // anything else: it may have side effects, and depend on more than its arguments
  };
  Kind kind = Kind::Foreign;
  std::string name;                // of the function, method or attribute
  bool is_python_builtin = false;  // such as operator.add or abs, which also take plain numbers
};

// Null if the node calls a method that tensors don't have.
Ref callable_of(const Node& call);
Target classify(const Node& call, bool first_argument_is_tensor);

// Whether TensorMeta holds all that decides the answer, as for size, is_cuda or result_type.
bool is_question(const Target& target);
// Whether it would do harm, or answer wrongly, on a tensor that only has the right TensorMeta.
bool needs_real_tensor(const Node& call, const Target& target);

bool is_numpy_number(PyObject* object);
// Whether the object is immutable, and either means nothing but its value or is one of a fixed few.
bool is_plain_constant(PyObject* object);

}  // namespace torchtrace
