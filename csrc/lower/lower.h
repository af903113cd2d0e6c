// From a torch-level graph to one function of the ATen IR, by joining what the probe recorded for each node.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/function.h"
#include "lower/signature.h"
#include "torch/tensors.h"

namespace torchtrace {

// Where a node's value is while the function runs. Values of the IR need no GIL; cells hold Python objects.
struct Place {
  enum class Kind : std::uint8_t {
    Constant,  // `object` itself
    Size,      // follows from the symbols
    Tensor,    // a value
    Number,    // a value, and in a cell; `object` is an example
    Sequence,  // `items`, in an instance of the type `object` that a cell keeps once it is made
    Object,    // in a cell; nothing is known about it
  };
  Kind kind = Kind::Constant;
  ir::ValueId value = -1;
  int cell = -1;
  Ref object{};
  Size size{};
  std::vector<Place> items{};
};

struct ModeChange {
  Modes modes;
  bool clears_casts;  // those that autocast has cached
};

struct Lowered {
  ir::Function function;
  std::vector<Place> places;  // one for each node
  std::vector<NodeId> last_use_of_cell;
  std::unordered_map<NodeId, Modes> modes_after;           // the nodes whose code could change them
  std::unordered_set<NodeId> signals_after;                // the nodes at whose exits signals are handled
  std::unordered_map<NodeId, ModeChange> modes_set_after;  // the nodes whose exits catch up with the graph's
  std::vector<Condition> conditions;                       // on the signature's symbols
  int python_operations = 0;
};

// Whether a stretch may write to a tensor from before it. It then needs that tensor to overlap no other.
enum class Stores : std::uint8_t { Anywhere, OnlyToOwn };

struct LoweringOptions {
  Stores stores = Stores::Anywhere;
  bool differentiates = true;  // otherwise autograd itself sees each operation that needs a gradient
  bool has_stretches = true;   // otherwise each operator is called as the program called it
};

// Under the current modes, which must not be intercepted.
Lowered lower(const Script& script, const Signature& signature, LoweringOptions options);

}  // namespace torchtrace
