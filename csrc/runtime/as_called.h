// A graph's operators as the program called them, for sizes with symbols. Free of LibTorch's headers.
#pragma once

#include <span>

#include "lower/script.h"
#include "torch/layout.h"

namespace torchtrace {

// The layouts and the instructions as in listing.h, the outputs, the sizes that it takes to be 0, and each
// input's sizes. An instruction comes with whether no_grad keeps its results from having a history.
//
// A size with symbols is ("symbol", index) or (operator, left, right), and a number's layout is a tuple of
// one. None if some node has no such form. Nothing is run.
Ref list_as_called(const Script& script, std::span<PyObject* const> inputs,
                   std::span<const Openings> openings);

}  // namespace torchtrace
