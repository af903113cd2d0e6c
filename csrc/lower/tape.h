// What autograd would record of the stretch in hand, whose kernels run below it.
//
// A backward pass that the graph makes over the tape joins the stretch. Whatever history is left when the
// stretch ends goes to autograd in segments.
#pragma once

#include <compare>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "infer/derivative.h"
#include "lower/lower.h"

namespace torchtrace {

class Tape {
 public:
  // Where a gradient is sent: a slot of an entry, or a tensor from before the stretch.
  struct Source {
    int entry = -1;
    int slot = 0;  // or that tensor's value

    bool is_outside() const { return entry < 0; }
    auto operator<=>(const Source&) const = default;
  };
  struct Entry {
    ir::Instruction instruction;
    std::size_t position;
    std::vector<std::optional<Source>> sources;    // for each operand
    std::shared_ptr<const Derivative> derivative;  // for all that have one, and the usual tangents
    bool is_spent = false;                         // a backward pass has freed what it saved
  };

  Tape(ir::Function& function, Symbols& symbols, bool is_on)
      : function(function), symbols(symbols), is_on_(is_on) {}

  // For a new stretch, whose values start there.
  void restart(ir::ValueId first_value);
  // Takes in the function's instructions from that position on. False if autograd itself has to see one, or
  // the tensor that one writes to.
  bool follow(std::size_t position);
  void spend(std::span<const int> entries);

  std::optional<Source> source_of(ir::ValueId id) const;
  const std::vector<Entry>& entries() const { return entries_; }
  ir::ValueId first() const { return first_; }
  void truncate(std::size_t count);
  // Puts back what `entries` gave.
  void restore(std::vector<Entry> entries);

  ir::Function& function;
  Symbols& symbols;

 private:
  bool follow_one(std::size_t position);
  bool may_rewrite_history(ir::ValueId target) const;
  void index(int entry);

  bool is_on_;
  ir::ValueId first_ = 0;
  std::vector<Entry> entries_;
  std::unordered_map<ir::ValueId, Source> history_;
  std::unordered_set<ir::ValueId> saved_;   // the roots of what the entries that are not spent have saved
  std::unordered_set<ir::ValueId> viewed_;  // by an entry
};

// The operands and then the results: what a derivative takes before its tangents.
ir::ValueIds forward_values_of(const ir::Instruction& instruction);

}  // namespace torchtrace
