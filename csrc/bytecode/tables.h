// The encodings of co_linetable and co_exceptiontable. Distances are in code units of two bytes.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bytecode/instruction.h"

namespace torchtrace {

// A value that holds for the code units from `start` up to `end`.
template <typename Value>
struct Run {
  int start = 0;
  int end = 0;
  Value value{};
};

// Positions cover the code without gaps.
std::vector<Run<Position>> read_line_table(std::string_view table, int first_line);
std::string write_line_table(std::span<const Run<Position>> runs, int first_line);

// Here a handler's target is a code unit. Code without a handler is not listed.
std::vector<Run<Handler>> read_exception_table(std::string_view table);
std::string write_exception_table(std::span<const Run<Handler>> runs);

}  // namespace torchtrace
