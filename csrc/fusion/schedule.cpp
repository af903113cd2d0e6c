#include "fusion/schedule.h"

#include <algorithm>

#include "fusion/codegen.h"
#include "fusion/selection.h"

namespace torchtrace::fusion {
namespace {

// For larger buffers an allocation costs little beside the work, and the memory is better given back.
constexpr std::int64_t kLargestInArena = 1 << 17;
constexpr std::int64_t kArenaLimit = 1 << 20;

// Hands out offsets, the most recently freed first, since that memory is still in the cache.
class Arena {
 public:
  struct Block {
    std::int64_t offset;
    std::int64_t bytes;
  };

  std::optional<Block> take(std::int64_t bytes) {
    bytes = (bytes + 63) / 64 * 64;
    for (auto block = free_.rbegin(); block != free_.rend(); ++block) {
      if (block->bytes < bytes || block->bytes > 4 * bytes) continue;
      const Block found = *block;
      free_.erase(std::next(block).base());
      return found;
    }
    if (bytes > kLargestInArena || size_ + bytes > kArenaLimit) return std::nullopt;
    return Block{std::exchange(size_, size_ + bytes), bytes};
  }

  void give_back(Block block) { free_.push_back(block); }
  std::int64_t size() const { return size_; }

 private:
  std::vector<Block> free_;
  std::int64_t size_ = 0;
};

template <typename Visit>
void for_each_read(const Work& work, Visit&& visit) {
  if (const auto* call = std::get_if<LibraryCall>(&work)) {
    for (const Term& operand : call->operands) visit(operand.buffer);
    return;
  }
  for (const Group::Member& member : std::get<Group>(work).members) {
    for (const Source& source : member.primitive.sources) visit(source.buffer);
  }
}

class Scheduler {
 public:
  Scheduler(std::vector<Work> works, Schedule schedule)
      : works_(std::move(works)),
        schedule_(std::move(schedule)),
        buffers_(schedule_.buffers),
        last_read_(buffers_.size(), -1),
        is_stored_(buffers_.size()),
        is_placed_(buffers_.size()),
        blocks_(buffers_.size()) {
    schedule_.holders.assign(buffers_.size(), -1);
    for (int position = 0; position < std::ssize(works_); ++position) {
      for_each_read(works_[position], [&](BufferId buffer) {
        if (buffer >= 0) last_read_[buffer] = position;
      });
    }
  }

  Schedule run() {
    for (BufferId buffer = 0; buffer < std::ssize(buffers_); ++buffer) {
      // A number is converted even if it goes unused, since one that doesn't fit is an error.
      const Buffer::Kind kind = buffers_[buffer].kind;
      if (kind == Buffer::Kind::Number || (kind == Buffer::Kind::Input && last_read_[buffer] >= 0))
        schedule_.inputs.push_back(buffer);
    }
    for (position_ = 0; position_ < std::ssize(works_); ++position_) {
      Job job = std::visit([&](const auto& work) { return job_for(work); }, works_[position_]);
      for_each_read(works_[position_], [&](BufferId buffer) { release_if_dead(buffer, job); });
      if (const auto* call = std::get_if<LibraryCall>(&works_[position_])) {
        for (const BufferId buffer : call->results) release_if_dead(buffer, job);
      }
      schedule_.jobs.push_back(std::move(job));
    }
    schedule_.arena_bytes = arena_.size();
    return std::move(schedule_);
  }

 private:
  bool is_dead(BufferId buffer) const {
    return buffer >= 0 && is_placed_[buffer] && last_read_[buffer] <= position_ &&
           !buffers_[buffer].is_exported;
  }

  void release_if_dead(BufferId buffer, Job& job) {
    if (!is_dead(buffer)) return;
    is_placed_[buffer] = false;
    if (blocks_[buffer]) return arena_.give_back(*blocks_[buffer]);
    job.released.push_back(schedule_.holders[buffer]);
  }

  void hold(BufferId buffer) {
    is_placed_[buffer] = true;
    schedule_.holders[buffer] = schedule_.holder_count++;
  }

  Placement place(BufferId buffer) {
    if (!buffers_[buffer].is_exported) blocks_[buffer] = arena_.take(buffers_[buffer].bytes());
    if (!blocks_[buffer]) {
      hold(buffer);
      return {Placement::Kind::Allocated, buffer};
    }
    is_placed_[buffer] = true;
    return {Placement::Kind::Arena, buffer, blocks_[buffer]->offset};
  }

  Placement inherit(BufferId buffer, BufferId donor) {
    is_placed_[buffer] = true;
    is_placed_[donor] = false;
    blocks_[buffer] = blocks_[donor];
    schedule_.holders[buffer] = schedule_.holders[donor];
    return {.kind = Placement::Kind::Inherited, .buffer = buffer, .donor = donor};
  }

  // A tensor that is given to the caller can't be in the arena.
  bool can_inherit(BufferId buffer, BufferId donor) const {
    if (is_placed_[buffer] || !is_dead(donor)) return false;
    return !buffers_[buffer].is_exported || !blocks_[donor];
  }

  Job job_for(const Group& group) {
    for (const Group::Member& member : group.members) {
      const BufferId result = member.primitive.result;
      is_stored_[result] = last_read_[result] > position_ || buffers_[result].is_exported;
    }
    GeneratedKernel generated = generate_kernel(group, buffers_, is_stored_);
    Job job{std::move(generated.kernel)};
    for (const auto& [result, operand] : generated.may_overwrite) {
      if (can_inherit(result, operand)) job.placements.push_back(inherit(result, operand));
    }
    for (const Group::Member& member : group.members) {
      const BufferId result = member.primitive.result;
      if (is_stored_[result] && !is_placed_[result]) job.placements.push_back(place(result));
    }
    ++schedule_.kernel_count;
    return job;
  }

  Job job_for(const LibraryCall& call) {
    Job job{call};
    const auto suits_arena = [&](BufferId buffer) {
      return buffer >= 0 && !buffers_[buffer].is_exported && buffers_[buffer].extent > 0 &&
             buffers_[buffer].bytes() <= kLargestInArena;
    };
    if (std::ranges::all_of(call.results, suits_arena)) job.out_overload = out_overload(call.call->op);
    for (const BufferId result : call.results) {
      if (job.out_overload) {
        job.placements.push_back(place(result));
      } else if (result >= 0) {
        hold(result);
      }
    }
    return job;
  }

  std::vector<Work> works_;
  Schedule schedule_;
  const std::vector<Buffer>& buffers_;
  int position_ = 0;
  Arena arena_;
  std::vector<int> last_read_;
  std::vector<bool> is_stored_;
  std::vector<bool> is_placed_;  // and not yet released
  std::vector<std::optional<Arena::Block>> blocks_;
};

}  // namespace

Schedule make_schedule(Dataflow flow) {
  Selection selection = select_work(std::move(flow.operations), flow.buffers);
  Schedule empty{.buffers = std::move(flow.buffers),
                 .epilogue = std::move(flow.epilogue),
                 .fused_calls = selection.fused_calls};
  return Scheduler(std::move(selection.works), std::move(empty)).run();
}

}  // namespace torchtrace::fusion
