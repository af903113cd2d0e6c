// What FX's code generator can write down faithfully: names and constants.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "python/ref.h"

namespace torchtrace {

// Hands out distinct identifiers in FX's style: add, add_1, sum_1.
class Identifiers {
 public:
  // `reserved` is a Python set of the names that generated code needs for something else.
  explicit Identifiers(Ref reserved) : reserved_(std::move(reserved)) {}
  // Like `wish`, which may be any text.
  std::string take(std::string_view wish);

 private:
  Ref reserved_;
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int> last_suffix_;
};

// Whether the repr of a constant is source for exactly that constant, given the globals of FX's code.
// `torch_types` is a Python set of the classes of PyTorch for which that holds.
bool is_literal(PyObject* constant, PyObject* torch_types);

// Whether the repr of a constant has to be in brackets before ** or a dot. FX writes none.
bool is_number(PyObject* constant);
bool starts_with_minus(PyObject* constant);

}  // namespace torchtrace
