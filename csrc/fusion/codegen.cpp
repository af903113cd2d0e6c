#include "fusion/codegen.h"

#include <algorithm>
#include <map>
#include <unordered_map>

namespace torchtrace::fusion {
namespace {

using kernels::Instruction;
using Kind = Instruction::Kind;

// Less than this is likely to be in a near cache already.
constexpr std::int64_t kPrefetchedBytes = 1 << 18;

// Until slots are assigned, a value is the position of its instruction, or ~n for constant n.
class Generator {
 public:
  Generator(const Group& group, const std::vector<Buffer>& buffers, const std::vector<bool>& is_stored)
      : buffers_(buffers),
        is_stored_(is_stored),
        kernel_{.geometry = {group.count, group.row_length, group.columns}, .name = group.name} {
    for (const Group::Member& member : group.members)
      last_writers_[member.primitive.result] = &member.primitive;
    for (const Group::Member& member : group.members) add(member.primitive, member.is_per_row);
  }

  GeneratedKernel finish() {
    join_pairs();
    const std::vector<int> last_use = last_uses();
    GeneratedKernel generated{.may_overwrite = overwritable(last_use)};
    assign_prefetches();
    assign_slots(last_use);
    settle_tiling(kernel_);
    generated.kernel = std::move(kernel_);
    return generated;
  }

 private:
  struct Made {
    int value;
    bool is_per_row;
    int spread = -1;
  };

  int emit(const Instruction& instruction) {
    kernel_.instructions.push_back(instruction);
    return static_cast<int>(kernel_.instructions.size()) - 1;
  }

  Type type_in(BufferId buffer) const { return *type_of(buffers_[buffer].dtype); }

  Instruction movement(Kind kind, Type type, const Access& access, bool is_per_row) {
    accesses_.push_back(access);
    return {.kind = kind,
            .is_per_row = is_per_row,
            .may_be_uniform = true,
            .width = static_cast<std::int8_t>(size_of(type)),
            .loop = find_loop(kind == Kind::Scatter ? Op::Scatter : Op::Gather, type),
            .access = static_cast<int>(accesses_.size()) - 1};
  }

  int constant(std::uint64_t bits) {
    const auto position = std::ranges::find(kernel_.constants, bits) - kernel_.constants.begin();
    if (position == std::ssize(kernel_.constants)) kernel_.constants.push_back(bits);
    return ~static_cast<int>(position);
  }

  int load(const Source& source, bool is_per_row) {
    std::vector<int>& earlier = loads_[source.buffer];
    for (const int value : earlier) {
      const Instruction& other = kernel_.instructions[value];
      if (other.is_per_row == is_per_row && accesses_[other.access] == source.access) return value;
    }
    Instruction instruction = movement(Kind::Load, type_in(source.buffer), source.access, is_per_row);
    instruction.source_buffer = source.buffer;
    return earlier.emplace_back(emit(instruction));
  }

  int value_of(const Source& source, bool is_per_row) {
    if (source.buffer < 0) return constant(source.bits);
    const auto found = made_.find(source.buffer);
    if (found == made_.end()) return load(source, is_per_row);
    Made& made = found->second;
    if (made.is_per_row == is_per_row) return made.value;
    if (made.spread < 0) {
      Instruction spread = movement(Kind::Spread, type_in(source.buffer), source.access, false);
      spread.operands[spread.operand_count++] = made.value;
      made.spread = emit(spread);
    }
    return made.spread;
  }

  // With every element in place, as reductions and scattering need.
  int dense_value_of(const Source& source, Type type, bool is_per_row) {
    const int value = value_of(source, is_per_row);
    if (value >= 0) {
      kernel_.instructions[value].may_be_uniform = false;
      return value;
    }
    return emit({.is_per_row = is_per_row,
                 .width = static_cast<std::int8_t>(size_of(type)),
                 .operand_count = 1,
                 .operands = {value},
                 .loop = find_loop(Op::Copy, type)});
  }

  // Unlike a load, it stays as it is when the buffer is written.
  Instruction gathered(const Source& source, bool is_per_row) {
    Instruction instruction = movement(Kind::Gather, type_in(source.buffer), source.access, is_per_row);
    instruction.source_buffer = source.buffer;
    return instruction;
  }

  // Only a copy writes to a part of a buffer.
  void add_scatter(const Primitive& primitive, bool is_per_row, bool reaches_memory) {
    const Source& source = primitive.sources[0];
    const bool may_change =
        source.buffer >= 0 && buffers_[source.buffer].is_stored_to && !made_.contains(source.buffer);
    const int value = may_change ? emit(gathered(source, is_per_row))
                                 : dense_value_of(source, primitive.operand_type, is_per_row);
    made_[primitive.result] = {value, is_per_row};
    if (!reaches_memory) return;
    Instruction instruction =
        movement(Kind::Scatter, primitive.operand_type, primitive.result_access, is_per_row);
    instruction.operands[instruction.operand_count++] = value;
    instruction.result_buffer = primitive.result;
    emit(instruction);
  }

  void add(const Primitive& primitive, bool is_per_row) {
    const bool reaches_memory = is_stored_[primitive.result] && last_writers_[primitive.result] == &primitive;
    if (!primitive.fills_result) return add_scatter(primitive, is_per_row, reaches_memory);
    const Type type = primitive.operand_type;
    const Source& first = primitive.sources[0];
    Instruction instruction;
    if (primitive.op == Op::Iota || primitive.op == Op::Take) {
      instruction =
          movement(primitive.op == Op::Iota ? Kind::Iota : Kind::Take, type, first.access, is_per_row);
      instruction.loop = find_loop(primitive.op, type);
      instruction.source_buffer = first.buffer;
      instruction.offsets_buffer = primitive.sources.back().buffer;
      if (primitive.op == Op::Take) accesses_.push_back(primitive.sources.back().access);
    } else if (primitive.op == Op::Copy && first.buffer >= 0 && !made_.contains(first.buffer)) {
      instruction = gathered(first, is_per_row);
    } else {
      instruction = {.kind = primitive.is_reduction() ? Kind::Reduce : Kind::Compute,
                     .is_per_row = is_per_row || primitive.is_reduction(),
                     .width = static_cast<std::int8_t>(size_of(type_in(primitive.result))),
                     .loop = find_loop(primitive.op, type)};
      if (primitive.columns != 1) {
        const Op op = primitive.op;
        instruction.loop = find_loop(op == Op::Max   ? Op::Maximum
                                     : op == Op::Min ? Op::Minimum
                                                     : Op::Add,
                                     type);
        kernel_.adds_columns = op == Op::Sum || op == Op::RunningSum;
        kernel_.is_cascaded = op != Op::RunningSum;
      }
      for (const Source& source : primitive.sources) {
        instruction.operands[instruction.operand_count++] =
            primitive.is_reduction() ? dense_value_of(source, type, false) : value_of(source, is_per_row);
      }
    }
    if (reaches_memory) instruction.result_buffer = primitive.result;
    if (instruction.kind == Kind::Compute)
      computed_[static_cast<int>(kernel_.instructions.size())] = &primitive;
    made_[primitive.result] = {emit(instruction), instruction.is_per_row};
  }

  // Arithmetic is bound by loads and stores, so an operation whose only use is another runs in that one's
  // loop.
  void join_pairs() {
    std::vector<Instruction> all = std::exchange(kernel_.instructions, {});
    std::vector<int> uses(all.size());
    for (const Instruction& instruction : all) {
      for (const int operand : std::span(instruction.operands).first(instruction.operand_count)) {
        if (operand >= 0) ++uses[operand];
      }
    }
    std::vector<bool> is_joined(all.size());
    int last_write = -1;  // no read of memory may move past it
    for (int position = 0; position < std::ssize(all); ++position) {
      Instruction& second = all[position];
      for (int side = 0; side < 2 && second.operand_count == 2 && computed_.contains(position); ++side) {
        const int operand = second.operands[side];
        if (operand <= last_write || uses[operand] != 1 || !computed_.contains(operand) ||
            all[operand].operand_count != 2)
          continue;
        const Primitive& first = *computed_[operand];
        const kernels::Loop loop =
            find_loop(kernels::Pair{first.op, computed_[position]->op, side == 1, first.operand_type});
        if (loop == nullptr) continue;
        second.operands = {all[operand].operands[0], all[operand].operands[1], second.operands[1 - side]};
        second.operand_count = 3;
        second.loop = loop;
        is_joined[operand] = true;
      }
      if (second.result_buffer >= 0) last_write = position;
    }
    std::vector<int> moved(all.size());
    for (std::size_t position = 0; position < all.size(); ++position) {
      if (is_joined[position]) continue;
      for (int& operand : std::span(all[position].operands).first(all[position].operand_count)) {
        if (operand >= 0) operand = moved[operand];
      }
      moved[position] = emit(all[position]);
    }
  }

  std::vector<int> last_uses() const {
    std::vector<int> last_use(kernel_.instructions.size());
    for (int position = 0; position < std::ssize(last_use); ++position) {
      const Instruction& instruction = kernel_.instructions[position];
      last_use[position] = position;
      for (int i = 0; i < instruction.operand_count; ++i) {
        if (instruction.operands[i] >= 0) last_use[instruction.operands[i]] = position;
      }
    }
    return last_use;
  }

  // An operand must be read only where the result is written, and no later.
  std::vector<std::pair<BufferId, BufferId>> overwritable(const std::vector<int>& last_use) const {
    std::map<BufferId, int> free_from;
    const int never = static_cast<int>(last_use.size());
    for (int position = 0; position < never; ++position) {
      const Instruction& read = kernel_.instructions[position];
      if (read.source_buffer < 0) continue;
      const bool is_aligned = !read.is_per_row && read.kind != Kind::Take &&
                              accesses_[read.access] == Access::dense(kernel_.geometry.count);
      if (read.kind == Kind::Take) free_from[read.offsets_buffer] = never;
      int& from = free_from[read.source_buffer];
      from = std::max(from, is_aligned ? last_use[position] : never);
    }
    std::vector<std::pair<BufferId, BufferId>> pairs;
    for (int position = 0; position < never; ++position) {
      const Instruction& write = kernel_.instructions[position];
      if (write.kind != Kind::Compute || write.is_per_row || write.result_buffer < 0) continue;
      for (const auto& [operand, from] : free_from) {
        const Buffer& result = buffers_[write.result_buffer];
        if (from <= position && buffers_[operand].extent == result.extent &&
            buffers_[operand].bytes() == result.bytes())
          pairs.emplace_back(write.result_buffer, operand);
      }
    }
    return pairs;
  }

  // A tile is read in one burst and written in another, and memory would idle in between. So the loops in
  // between each fetch the next tile of one buffer.
  void assign_prefetches() {
    std::vector<kernels::Stream> streams;
    for (const Instruction& instruction : kernel_.instructions) {
      if (instruction.is_per_row || kernel_.geometry.count.hint() * instruction.width < kPrefetchedBytes)
        continue;
      if (instruction.kind == Kind::Load && accesses_[instruction.access].is_contiguous())
        streams.push_back({instruction.source_buffer, instruction.width, instruction.access});
      if (instruction.kind == Kind::Compute && instruction.result_buffer >= 0)
        streams.push_back({instruction.result_buffer, instruction.width});
    }
    for (Instruction& instruction : kernel_.instructions) {
      if (streams.empty() || instruction.kind != Kind::Compute || instruction.is_per_row) continue;
      instruction.prefetched = streams.back();
      streams.pop_back();
    }
  }

  void assign_slots(const std::vector<int>& last_use) {
    std::vector<Instruction>& instructions = kernel_.instructions;
    std::vector<int> free_slots;
    for (int position = 0; position < std::ssize(instructions); ++position) {
      Instruction& instruction = instructions[position];
      kernel_.widest = std::max<std::int64_t>(kernel_.widest, instruction.width);
      std::vector<int> freed;
      for (int i = 0; i < instruction.operand_count; ++i) {
        int& operand = instruction.operands[i];
        if (operand < 0) continue;
        const Instruction& maker = instructions[operand];
        const bool is_last = last_use[operand] == position;
        operand = maker.result;
        if (!is_last || operand == instruction.result || std::ranges::count(freed, operand) > 0) continue;
        if (instruction.result < 0 && instruction.kind == Kind::Compute && maker.width == instruction.width) {
          instruction.result = operand;
        } else {
          freed.push_back(operand);
        }
      }
      if (instruction.result < 0) {
        if (free_slots.empty()) free_slots.push_back(kernel_.slot_count++);
        instruction.result = free_slots.back();
        free_slots.pop_back();
      }
      if (last_use[position] == position) freed.push_back(instruction.result);
      free_slots.insert(free_slots.end(), freed.begin(), freed.end());
    }
    for (Instruction& instruction : instructions) {
      for (int& operand : instruction.operands) {
        if (operand < 0) operand = kernel_.slot_count + ~operand;
      }
    }
  }

  const std::vector<Buffer>& buffers_;
  const std::vector<bool>& is_stored_;
  kernels::Kernel kernel_;
  std::vector<Access>& accesses_ = kernel_.geometry.accesses;
  std::unordered_map<BufferId, const Primitive*> last_writers_;
  std::unordered_map<int, const Primitive*> computed_;  // by the instruction at each position
  std::unordered_map<BufferId, Made> made_;
  std::unordered_map<BufferId, std::vector<int>> loads_;
};

}  // namespace

GeneratedKernel generate_kernel(const Group& group, const std::vector<Buffer>& buffers,
                                const std::vector<bool>& is_stored) {
  return Generator(group, buffers, is_stored).finish();
}

}  // namespace torchtrace::fusion
