// The text form of the IR, for tests and debugging. parser.h reads it back.
//
//   %0 = input x : float32[2] strides (1,) cpu
//   %1 = sin %0                               a function of torch; any other has its dotted path
//   %2 = operator.iadd %1, 2.0 !mutates       effects: !mutates !random !sets_mode !can_fail
//   %3 = .sum %2, dim=(0,)                    a method
//   %4 = get_attr layer.bias
//   %5 = call_module layer [%3, {'key': %4}]
//   return %3, %5                             a flat tuple; `return_value` takes any one argument
//
// Inputs at the start that have no metadata and are named arg0, arg1, ... are left out, so a small graph is
// "%1 = cos %0; return %1". Origins are not shown.
#pragma once

#include <string>
#include <string_view>

#include "graph/graph.h"

namespace torchtrace {

struct PrintOptions {
  std::string_view separator = "; ";
  PyObject* names = nullptr;  // a dict of names for objects that have no path, such as lambdas
};

// The same in every run. A constant that has no spelling is shown as <its type>, which doesn't parse.
std::string to_string(const Graph& graph, const PrintOptions& options = {});

// The effects by their names in the text form.
constexpr std::pair<std::string_view, bool Effects::*> kEffectNames[] = {
    {"mutates", &Effects::mutates},
    {"random", &Effects::is_random},
    {"sets_mode", &Effects::sets_mode},
    {"can_fail", &Effects::can_fail_on_data},
};

}  // namespace torchtrace
