// What is known of each ATen operator beyond its schema and its tags.
//
// An operator without a row is left to LibTorch, may fail or warn on any data, and fixes the sizes that it is
// given, unless its kernel only calls other operators.
#pragma once

#include <string_view>

#include "ops/operators.h"

namespace torchtrace {

struct OperatorRow {
  // As in "add max.dim". In-place and out= forms share a name, and "x*" stands for all that start with x.
  std::string_view names;
  SizeRule sizes = nullptr;
  unsigned traits = 0;
  ViewRule views = nullptr;
};

// The row of the overload, or else of the name, or else of a pattern. Null if there is none.
const OperatorRow* find_row(std::string_view name, std::string_view overload);

}  // namespace torchtrace
