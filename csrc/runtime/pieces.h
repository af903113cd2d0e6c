// Cuts a schedule for a GPU into the pieces that can be replayed as CUDA graphs.
//
// A piece touches only inputs that stay where they are, and temporaries that are pinned to the graphs'
// memory. The jobs between pieces are launched on each call: those that take a moving input, a changing size
// or a number, those that make a caller's result, and those that draw random numbers. So nothing is copied in
// or out.
#pragma once

#include <vector>

#include "runtime/schedule.h"

namespace torchtrace {

struct Pieces {
  struct Span {
    std::size_t first;
    std::size_t end;
  };
  std::vector<Span> spans;      // of jobs, in order
  std::vector<bool> is_pinned;  // for each buffer
  std::int64_t bytes = 0;       // of the pinned buffers that are alive at once
};

// `is_steady` says which of the buffers from outside stay where they are. Unless `fixes_symbols`, the pieces
// hold for any values of the symbols.
Pieces cut_into_pieces(const Schedule& schedule, const std::vector<bool>& is_steady, SymbolValues symbols,
                       bool fixes_symbols);

}  // namespace torchtrace
