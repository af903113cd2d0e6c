#include "lower/segments.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "ir/segment.h"
#include "lower/sweep.h"
#include "torch/layout.h"
#include "torch/leaves.h"

namespace torchtrace {
namespace {

// A segment ends once it has this many bytes of gradients for leaves. Those are then stored, and sent to
// other processes, while the rest of the pass runs.
constexpr std::int64_t kSegmentBytes = 4 << 20;

// Which entries make up each segment. An entry joins that of its users, unless they are in several or a
// program can see its result.
struct Partition {
  using Source = Tape::Source;
  static constexpr int kUnreached = -1;
  static constexpr int kShared = -2;

  Partition(const Tape& tape, const std::function<bool(ir::ValueId)>& is_live)
      : tape(tape),
        is_live(is_live),
        is_real_view(tape.entries().size()),
        segment_of(tape.entries().size(), kUnreached) {
    const ir::Function& function = tape.function;
    for (const ir::Instruction& instruction : function.instructions | std::views::reverse) {
      if (!instruction.is_in_stretch()) break;
      for (const ir::ValueId id : instruction.results) definers[id] = &instruction;
    }
    for (ir::ValueId id = tape.first(); id < std::ssize(function.values); ++id) {
      if (is_live(id) && definers.contains(id)) show(id);
    }
    for (int entry = static_cast<int>(segment_of.size()) - 1; entry >= 0; --entry) place(entry);
  }

  // Autograd itself makes the views that are seen, of a base that has its history by then.
  void show(ir::ValueId id) {
    if (id < tape.first()) return;
    const std::optional<Source> source = tape.source_of(id);
    const ir::ValueId base = tape.function.values[id].base;
    if (base >= 0 &&
        !(source && tape.entries()[source->entry].instruction.kind == ir::Instruction::Kind::Store)) {
      if (source) is_real_view[source->entry] = true;
      if (definers.at(id)->call->facts->name != "detach") show(base);
    } else if (source) {
      shown[*source] = id;
      segment_of[source->entry] = kShared;
    }
  }

  void place(int index) {
    const Tape::Entry& entry = tape.entries()[index];
    int& segment = segment_of[index];
    if (segment == kUnreached || is_real_view[index]) return;
    const bool is_view = entry.instruction.kind == ir::Instruction::Kind::View;
    if (segment == kShared || (bytes[segment] >= kSegmentBytes && !is_view)) {
      segment = static_cast<int>(members.size());
      members.emplace_back();
      bytes.push_back(0);
    }
    members[segment].push_back(index);
    for (const auto& source : entry.sources) {
      if (source && !source->is_outside()) {
        int& other = segment_of[source->entry];
        other = other == kUnreached || other == segment ? segment : kShared;
      } else if (source && !entry.is_spent && tape.function.meta(source->slot).is_leaf) {
        const TensorMeta& leaf = tape.function.meta(source->slot);
        bytes[segment] += extent_of(leaf) * static_cast<std::int64_t>(c10::elementSize(dtype_of(leaf)));
      }
    }
  }

  const Tape& tape;
  const std::function<bool(ir::ValueId)>& is_live;
  std::unordered_map<ir::ValueId, const ir::Instruction*> definers;
  std::map<Source, ir::ValueId> shown;
  std::vector<bool> is_real_view;         // for each entry
  std::vector<int> segment_of;            // likewise
  std::vector<std::vector<int>> members;  // for each segment. Both have the last first
  std::vector<std::int64_t> bytes;
};

// What later segments send to each slot; null where that is not known.
using Incoming = std::map<Tape::Source, std::vector<std::shared_ptr<const TensorMeta>>>;

class SegmentWriter {
  using Source = Tape::Source;

 public:
  SegmentWriter(const Partition& partition, int index, Incoming& incoming)
      : partition_(partition),
        tape_(partition.tape),
        members_(partition.members[index]),
        incoming_(incoming),
        sweep_(tape_, segment_.backward, [this](ir::ValueId id) { return import(id, true); }, false) {}

  ir::Instruction write() {
    const Tape::Entry& last = tape_.entries()[members_[0]];
    segment_.name = last.derivative->name;
    segment_.is_spent = std::ranges::any_of(members_, [&](int member) {
      return tape_.entries()[member].is_spent && tape_.entries()[member].derivative->saves;
    });
    for (const int member : members_ | std::views::reverse) copy_forward(member);
    add_slots(last);
    if (!segment_.is_spent) write_backward();
    for (const auto& [source, edge] : edges_) {
      const ir::ValueId gradient = segment_.edges[edge].gradient;
      incoming_[source].push_back(gradient >= 0 ? segment_.backward.values[gradient].meta : nullptr);
    }
    for (const ir::ValueId id : originals_) segment_.memory.push_back(memory_of(id));
    return {.kind = ir::Instruction::Kind::Record,
            .operands = std::move(operands_),
            .node = last.instruction.node,
            .segment = std::make_shared<ir::Segment>(std::move(segment_))};
  }

 private:
  int operand_for(ir::ValueId id) {
    const auto [entry, is_new] = operand_positions_.try_emplace(id, operands_.size());
    if (is_new) operands_.push_back(id);
    return entry->second;
  }

  ir::ValueId copy_to_forward(ir::ValueId id) {
    originals_.push_back(id);
    return segment_.forward.add({tape_.function.values[id].meta, tape_.function.values[id].is_number});
  }

  ir::Segment::Edge edge_to(const Source& source) {
    if (source.is_outside()) return {.operand = operand_for(source.slot)};
    const Tape::Entry& entry = tape_.entries()[source.entry];
    if (partition_.is_real_view[source.entry])
      return {.operand = operand_for(entry.instruction.results[source.slot])};
    const std::vector<bool>& has_history = entry.derivative->has_history;
    return {
        .segment = static_cast<int>(partition_.members.size()) - 1 - partition_.segment_of[source.entry],
        .slot = static_cast<int>(std::count(has_history.begin(), has_history.begin() + source.slot, true))};
  }

  void copy_forward(int member) {
    const Tape::Entry& entry = tape_.entries()[member];
    ir::Instruction instruction = entry.instruction;
    std::set<int>& reached = edges_below_[member];
    for (std::size_t i = instruction.operands.size(); i-- > 0;) {
      ir::ValueId& id = instruction.operands[i];
      const std::optional<Source>& source = entry.sources[i];
      if (source && !in_forward_.contains(*source)) {
        edges_[*source] = static_cast<int>(segment_.edges.size());
        segment_.edges.push_back(edge_to(*source));
        segment_.edges.back().input = in_forward_[*source] =
            segment_.forward.inputs.emplace_back(copy_to_forward(id));
      }
      id = source ? in_forward_[*source] : segment_.forward.inputs.emplace_back(copy_to_forward(id));
      if (source && edges_.contains(*source)) reached.insert(edges_[*source]);
      if (source && !edges_.contains(*source) && !segment_.is_spent)
        reached.insert(edges_below_[source->entry].begin(), edges_below_[source->entry].end());
    }
    for (ir::ValueId& id : instruction.results) id = id >= 0 ? copy_to_forward(id) : -1;
    const ir::ValueIds slots = slots_of(instruction);
    for (int slot = 0; slot < std::ssize(slots); ++slot) in_forward_[{member, slot}] = slots[slot];
    segment_.forward.instructions.push_back(std::move(instruction));
  }

  // The layout that the engine will bring, if only one segment sends a gradient there.
  TensorMeta layout_of_tangent(const Source& source, const TensorMeta& result) const {
    const auto& sent = incoming_[source];
    const bool is_known =
        !partition_.shown.contains(source) && sent.size() == 1 && sent[0] && is_dense(*sent[0]);
    return meta_of_gradient(is_known ? *sent[0] : result);
  }

  void add_slots(const Tape::Entry& last) {
    const ir::ValueIds results = slots_of(last.instruction);
    for (int position = 0; position < std::ssize(results); ++position) {
      if (!last.derivative->has_history[position]) continue;
      const Source source = {members_[0], position};
      ir::Segment::Slot& slot = segment_.slots.emplace_back(ir::Segment::Slot{.result = in_forward_[source]});
      const bool is_shown = partition_.shown.contains(source);
      if (is_shown) slot.operand = operand_for(results[position]);
      if (!is_shown && !incoming_.contains(source)) continue;
      const TensorMeta layout = layout_of_tangent(source, tape_.function.meta(results[position]));
      slot.tangent = segment_.backward.inputs.emplace_back(
          segment_.backward.add({std::make_shared<TensorMeta>(layout)}));
      sweep_.send(source, slot.tangent);
    }
  }

  void write_backward() {
    std::set<std::vector<bool>> savers;
    for (const int member : members_) {
      const Tape::Entry& entry = tape_.entries()[member];
      std::vector<bool> wanted(entry.sources.size());
      for (std::size_t i = 0; i < wanted.size(); ++i) wanted[i] = entry.sources[i].has_value();
      sweep_.pass_through(member, wanted);
      if (!entry.derivative->saves) continue;
      // A second derivative may come in by a result that the first does not, and read more.
      const ir::ValueIds values = forward_values_of(entry.instruction);
      for (std::size_t i = 0; i < values.size() && entry.instruction.results.size() > 1; ++i) {
        if (entry.derivative->uses[i]) import(values[i], true);
      }
      std::vector<bool> leads_to(segment_.edges.size());
      for (const int edge : edges_below_[member]) leads_to[edge] = true;
      savers.insert(std::move(leads_to));
    }
    segment_.savers.assign(savers.begin(), savers.end());
    for (const auto& [source, edge] : edges_) {
      const ir::ValueId gradient = sweep_.gradient_at(source);
      if (gradient >= 0)
        segment_.edges[edge].gradient = segment_.backward.outputs.emplace_back(sweep_.unviewed(gradient));
    }
    segment_.backward.symbols = tape_.symbols.all();
  }

  // A view is taken again from its base, unless it counts its own writes.
  ir::ValueId import(ir::ValueId id, bool is_direct) {
    const ir::Value& value = tape_.function.values[id];
    ir::Function& backward = segment_.backward;
    const ir::Instruction* view =
        id >= tape_.first() && value.base >= 0 ? partition_.definers.at(id) : nullptr;
    if (view != nullptr && view->call->facts->name == "_unsafe_view" && partition_.is_live(id))
      view = nullptr;
    if (!in_backward_.contains(id) && view != nullptr) {
      ir::Instruction again = *view;
      again.has_grad_mode = false;
      again.operands[0] = import(value.base, false);
      for (ir::ValueId& result : again.results) {
        const ir::Value& part = tape_.function.values[result];
        result = in_backward_[result] =
            backward.add({.meta = part.meta, .base = again.operands[0], .offset = part.offset});
      }
      backward.instructions.push_back(std::move(again));
    } else if (!in_backward_.contains(id)) {
      in_backward_[id] = backward.inputs.emplace_back(backward.add({value.meta, value.is_number}));
      saved_[id] = static_cast<int>(segment_.saved.size());
      segment_.saved.push_back({operand_for(id), in_backward_[id], id >= tape_.first()});
    }
    if (is_direct && saved_.contains(id)) segment_.saved[saved_[id]].is_direct = true;
    return in_backward_[id];
  }

  ir::Segment::Memory memory_of(ir::ValueId id) const {
    Size offset;
    for (; !saved_.contains(id); id = tape_.function.values[id].base) {
      if (id < tape_.first() || tape_.function.values[id].base < 0) return {};
      offset += tape_.function.values[id].offset;
    }
    return {saved_.at(id), offset};
  }

  const Partition& partition_;
  const Tape& tape_;
  const std::vector<int>& members_;
  Incoming& incoming_;
  ir::Segment segment_;
  Sweep sweep_;
  ir::ValueIds operands_;
  std::unordered_map<ir::ValueId, int> operand_positions_;
  std::map<Source, int> edges_;
  std::unordered_map<int, std::set<int>> edges_below_;  // each member
  std::map<Source, ir::ValueId> in_forward_;
  std::vector<ir::ValueId> originals_;  // of the values of `forward`
  std::unordered_map<ir::ValueId, ir::ValueId> in_backward_;
  std::unordered_map<ir::ValueId, int> saved_;
};

}  // namespace

void record_segments(Tape& tape, const std::function<bool(ir::ValueId)>& is_live) {
  if (tape.entries().empty()) return;
  const Partition partition(tape, is_live);
  Incoming incoming;
  std::map<std::size_t, ir::Instruction> records;  // by the position that each follows
  for (int index = 0; index < std::ssize(partition.members); ++index)
    records[tape.entries()[partition.members[index][0]].position] =
        SegmentWriter(partition, index, incoming).write();

  std::vector<ir::Instruction>& instructions = tape.function.instructions;
  const std::size_t first = tape.entries()[0].position;
  std::vector<ir::Instruction> tail(
      std::make_move_iterator(instructions.begin() + static_cast<std::ptrdiff_t>(first)),
      std::make_move_iterator(instructions.end()));
  instructions.resize(first);
  for (std::size_t i = 0; i < tail.size(); ++i) {
    instructions.push_back(std::move(tail[i]));
    if (const auto found = records.find(first + i); found != records.end())
      instructions.push_back(std::move(found->second));
  }
}

}  // namespace torchtrace
