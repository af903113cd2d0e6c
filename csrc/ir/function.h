// The ATen IR: operators on values that are each defined once, with sizes that may have symbols.
//
// A stretch is a run of Compute, View, Store and Record instructions. Nobody can see its tensors while it
// runs, so it may be fused and reordered. Everything else acts on real tensors, as eager does.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ir/call.h"

namespace torchtrace::ir {

using ValueId = int;
using ValueIds = c10::SmallVector<ValueId, 4>;

struct Value {
  std::shared_ptr<const TensorMeta> meta;  // of a number, only the dtype counts
  bool is_number = false;
  std::optional<Size> size{};  // what an int is known to be
  ValueId base = -1;           // the operand whose memory it shares
  Size offset{};               // from that operand's first element

  static Value number(c10::ScalarType dtype, std::optional<Size> size = {});
};

struct Segment;

// Of a number: any one of its dtype.
c10::IValue example_number(const Value& number);

struct Instruction {
  enum class Kind : std::uint8_t {
    Compute,  // new tensors, below autograd and autocast
    View,     // other views of its first operand
    Store,    // an in-place operator: the only way in which a stretch changes memory
    Record,   // when the stretch ends, autograd gets the `segment`, with these operands as real tensors
    Size,     // the int that its result is known to be
    Eager,    // an operator as the program called it, through the whole dispatcher
    Python,   // the graph's `node`, through Python
    Retype,   // its operand, after a call has changed that tensor's metadata
    Exit,  // unless `checked` are as described, the graph goes on in Python after `node`, from the operands
  };
  Kind kind = Kind::Compute;
  std::shared_ptr<const Call> call{};
  ValueIds operands{};
  ValueIds results{};  // one for each tensor that is returned, lists flattened; -1 for one that has a value
  int node = -1;       // of the graph that it comes from
  // It may raise, warn or draw random numbers, so it runs even if unused, and keeps its place among such
  // instructions and the stores that others can see.
  bool has_effect = false;
  bool has_grad_mode = false;  // in a stretch: autograd would have seen it
  ValueIds checked{};
  std::shared_ptr<const Segment> segment{};
  int differentiated = -1;  // the node whose derivative it is part of, if any

  bool calls_operator() const { return kind <= Kind::Store || kind == Kind::Eager; }
  bool is_in_stretch() const { return kind <= Kind::Record; }
};

// Values are numbered in the order of their definitions, but for those of Size instructions.
struct Function {
  Sizes symbols;  // by index, with a constant for one that is not in use
  std::vector<Value> values;
  std::vector<ValueId> inputs;
  std::vector<Instruction> instructions;
  std::vector<ValueId> outputs;

  ValueId add(Value value) {
    values.push_back(std::move(value));
    return static_cast<ValueId>(values.size()) - 1;
  }
  const TensorMeta& meta(ValueId id) const { return *values[id].meta; }
};

// Where a tensor lies.
struct Position {
  ValueId root;
  Size offset;
};
// Follows views back to the tensor that owns the memory, or to the first that was defined before `first`.
Position position_of(const Function& function, ValueId id, ValueId first = 0);

// Calls visit(ValueId) for each value that the instruction needs.
template <typename Visit>
void for_each_need(const Instruction& instruction, Visit&& visit) {
  for (const ValueId id : instruction.operands) visit(id);
  for (const ValueId id : instruction.checked) visit(id);
}

// Where an instruction of a stretch runs.
c10::Device device_of(const Function& function, const Instruction& instruction);

// Each stretch, and each other instruction by itself, in order.
std::vector<std::span<const Instruction>> split_into_steps(const Function& function);

// Whether it has an effect, or takes a number as a Scalar, which may not fit its dtype.
bool must_run(const Function& function, const Instruction& instruction);

// For each value, whether it has to be a real tensor: it is an output, autograd gets it, or it is needed
// outside its own stretch.
std::vector<bool> find_escaping(const Function& function);

}  // namespace torchtrace::ir
