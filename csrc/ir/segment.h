// What a Record instruction hands to autograd: one node that stands for a part of a stretch.
//
// Gradients enter a segment at its last operation alone. So each tensor that a program can see has a node of
// its own, and hooks, `autograd.grad` and the freeing of saved tensors find the graph that they would in
// eager.
#pragma once

#include <string>
#include <vector>

#include "ir/function.h"

namespace torchtrace::ir {

// An `operand` is a position among those of the Record.
struct Segment {
  // A result of the last operation.
  struct Slot {
    int operand = -1;      // the real tensor whose history it is, if any
    ValueId tangent = -1;  // the input of `backward`, unless nothing can send it a gradient
    ValueId result = -1;   // in `forward`
  };
  // Where a gradient goes on to: the history of a real tensor, or a slot of one of the stretch's segments.
  struct Edge {
    int operand = -1;
    int segment = -1;
    int slot = 0;
    ValueId gradient = -1;  // in `backward`, if there is one
    ValueId input = -1;     // in `forward`
  };
  struct Saved {
    int operand;
    ValueId input;           // of `backward`
    bool is_direct = false;  // eager would save this very tensor, and not only views of it
  };
  // Where a value of `forward` lies, or which number it is.
  struct Memory {
    int saved = -1;
    Size offset{};
  };

  std::string name;  // of the last operation's node in eager
  std::vector<Slot> slots;
  std::vector<Edge> edges;  // the one that eager would serve first is last
  std::vector<Saved> saved;
  // For each operation that saves tensors, the edges that it leads to. A pass that needs one frees it.
  std::vector<std::vector<bool>> savers;
  bool is_spent = false;  // the graph's own backward pass has freed it, so `backward` is empty

  Function backward;
  // The operations themselves, from which eager's own nodes can be made again; see runtime/redo.h.
  Function forward;
  std::vector<Memory> memory;
};

}  // namespace torchtrace::ir
