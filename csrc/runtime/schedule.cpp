#include "runtime/schedule.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "fusion/codegen.h"
#include "fusion/cuda_codegen.h"
#include "fusion/recipe.h"
#include "fusion/selection.h"

namespace torchtrace {
namespace {

using fusion::Buffer;
using fusion::BufferId;
using fusion::Group;
using fusion::LibraryCall;
using fusion::Work;

template <typename Visit>
void for_each_read(const Work& work, Visit&& visit) {
  if (const auto* call = std::get_if<LibraryCall>(&work)) {
    for (const fusion::Term& operand : call->operands) visit(operand.buffer);
    return;
  }
  std::get<Group>(work).for_each_primitive([&](const fusion::Primitive& primitive) {
    for (const fusion::Source& source : primitive.sources) visit(source.buffer);
  });
}

class Scheduler {
 public:
  Scheduler(std::vector<Work> works, Schedule schedule)
      : works_(std::move(works)),
        schedule_(std::move(schedule)),
        buffers_(schedule_.buffers),
        last_read_(buffers_.size(), -1),
        is_stored_(buffers_.size()),
        is_placed_(buffers_.size()) {
    schedule_.block_of.assign(buffers_.size(), -1);
    for (int position = 0; position < std::ssize(works_); ++position) {
      for_each_read(works_[position], [&](BufferId buffer) {
        if (buffer >= 0) last_read_[buffer] = position;
      });
    }
  }

  Schedule run(std::vector<ir::ValueId>& dying) {
    schedule_.jobs.reserve(works_.size());
    for (position_ = 0; position_ < std::ssize(works_); ++position_) {
      Job job = std::visit([&](const auto& work) { return job_for(work); }, works_[position_]);
      for_each_read(works_[position_], [&](BufferId buffer) { release_if_dead(buffer, job); });
      if (const auto* call = std::get_if<LibraryCall>(&works_[position_])) {
        for (const BufferId buffer : call->results) release_if_dead(buffer, job);
        job.instructions = {call->instruction};
      } else {
        job.instructions = std::get<Group>(works_[position_]).instructions;
      }
      schedule_.jobs.push_back(std::move(job));
    }
    list_inputs(dying);
    return std::move(schedule_);
  }

 private:
  void list_inputs(std::vector<ir::ValueId>& dying) {
    std::unordered_set<ir::ValueId> unneeded(dying.begin(), dying.end());
    for (const ir::Instruction* call : schedule_.epilogue.calls) {
      for (const ir::ValueId id : call->operands) unneeded.erase(id);
    }
    std::unordered_set<ir::ValueId> released;
    for (BufferId id = 0; id < std::ssize(buffers_); ++id) {
      const Buffer& buffer = buffers_[id];
      const bool is_tensor =
          buffer.kind == Buffer::Kind::Outside && (last_read_[id] >= 0 || buffer.is_stored_to);
      // A number is converted even if it goes unused, since one that doesn't fit is an error.
      if (is_tensor || buffer.kind == Buffer::Kind::Number) schedule_.inputs.push_back(id);
      schedule_.stores_outside |= is_tensor && buffer.is_stored_to;
      if (is_tensor && !buffer.is_stored_to && unneeded.contains(buffer.value))
        released.insert(schedule_.jobs[last_read_[id]].released_values.emplace_back(buffer.value));
    }
    std::erase_if(dying, [&](ir::ValueId id) { return released.contains(id); });
  }

  bool is_dead(BufferId buffer) const {
    return buffer >= 0 && is_placed_[buffer] && last_read_[buffer] <= position_ &&
           !buffers_[buffer].is_exported;
  }

  Block& block_of(BufferId buffer) { return schedule_.blocks[schedule_.block_of[buffer]]; }

  void release_if_dead(BufferId buffer, Job& job) {
    if (!is_dead(buffer)) return;
    is_placed_[buffer] = false;
    if (block_of(buffer).slot >= 0) free_slots_.push_back(block_of(buffer).slot);
    job.released_blocks.push_back(schedule_.block_of[buffer]);
  }

  // The most recently freed first, since that memory is still in the cache.
  int take_slot(const Size& bytes) {
    for (auto slot = free_slots_.rbegin(); slot != free_slots_.rend(); ++slot) {
      const int found = *slot;
      const Size spare = schedule_.slots[found] - bytes;
      if (spare.hint() < 0 || spare.hint() > 3 * bytes.hint() ||
          !Condition{spare, Condition::Relation::NotNegative}.is_certain())
        continue;
      free_slots_.erase(std::next(slot).base());
      return found;
    }
    schedule_.slots.push_back(bytes);
    return static_cast<int>(schedule_.slots.size()) - 1;
  }

  // One that is not placed is whatever tensor a library call returns.
  Placement new_block(BufferId id, bool is_placed) {
    const Buffer& buffer = buffers_[id];
    is_placed_[id] = true;
    schedule_.block_of[id] = static_cast<int>(schedule_.blocks.size());
    schedule_.blocks.push_back(
        {buffer.bytes(),
         is_placed && !buffer.is_exported && schedule_.device.is_cpu() ? take_slot(buffer.bytes()) : -1,
         buffer.is_exported ? buffer.meta : nullptr});
    return {id};
  }

  bool inherit(BufferId buffer, BufferId donor) {
    if (is_placed_[buffer] || buffers_[buffer].kind != Buffer::Kind::Made || !is_dead(donor)) return false;
    Block& block = block_of(donor);
    if (buffers_[buffer].is_exported) {
      if (block.slot < 0) return false;
      free_slots_.push_back(std::exchange(block.slot, -1));
      block.exported_as = buffers_[buffer].meta;
    }
    is_placed_[buffer] = true;
    is_placed_[donor] = false;
    schedule_.block_of[buffer] = schedule_.block_of[donor];
    return true;
  }

  Job job_on_cpu(const Group& group) {
    fusion::GeneratedKernel generated = generate_kernel(group, buffers_, is_stored_);
    Job job{std::move(generated.kernel)};
    for (const auto& [result, operand] : generated.may_overwrite) {
      if (inherit(result, operand)) job.placements.push_back({result, operand});
    }
    return job;
  }

  Job job_for(const Group& group) {
    group.for_each_primitive([&](const fusion::Primitive& primitive) {
      const BufferId result = primitive.result;
      is_stored_[result] = last_read_[result] > position_ || buffers_[result].is_seen_outside();
    });
    Job job = schedule_.device.is_cpu() ? job_on_cpu(group)
                                        : Job{generate_cuda_kernel(group, buffers_, is_stored_)};
    group.for_each_primitive([&](const fusion::Primitive& primitive) {
      const BufferId result = primitive.result;
      if (is_stored_[result] && !is_placed_[result] && buffers_[result].kind == Buffer::Kind::Made)
        job.placements.push_back(new_block(result, /*is_placed=*/true));
    });
    ++schedule_.kernel_count;
    return job;
  }

  Job job_for(const LibraryCall& call) {
    Job job{.work = call, .product = as_product(call, buffers_), .attention = as_attention(call, buffers_)};
    const auto is_unused = [&](BufferId buffer) {
      return buffer < 0 ||
             (last_read_[buffer] < 0 && !buffers_[buffer].is_exported && !buffers_[buffer].is_stored_to);
    };
    if (schedule_.device.is_cpu())
      job.cpu_layer =
          as_cpu_layer(call, buffers_, std::ranges::all_of(call.results | std::views::drop(1), is_unused));
    const auto is_temporary = [&](BufferId buffer) {
      return buffer >= 0 && !buffers_[buffer].is_exported && buffers_[buffer].extent != 0;
    };
    if (!call.results.empty() && !call.has_own_layouts && std::ranges::all_of(call.results, is_temporary))
      job.out_overload = out_overload(call.call().op);
    for (const BufferId result : call.results) {
      if (result < 0) continue;
      const Placement placement = new_block(result, job.out_overload.has_value());
      if (job.out_overload) job.placements.push_back(placement);
    }
    return job;
  }

  std::vector<Work> works_;
  Schedule schedule_;
  const std::vector<Buffer>& buffers_;
  int position_ = 0;
  std::vector<int> free_slots_;
  std::vector<int> last_read_;
  std::vector<bool> is_stored_;
  std::vector<bool> is_placed_;  // and not yet released
};

}  // namespace

std::optional<cuda::Code> layer_code(const Job& job) {
  if (job.attention) return job.attention->code();
  if (job.product && fusion::is_half(job.product->left.dtype))
    return cuda::product_code(job.product->left.dtype);
  return std::nullopt;
}

Schedule make_schedule(fusion::Dataflow flow, std::vector<ir::ValueId>& dying) {
  fusion::Selection selection = select_work(std::move(flow.operations), flow.buffers, flow.device);
  Schedule empty{.device = flow.device,
                 .buffers = std::move(flow.buffers),
                 .epilogue = std::move(flow.epilogue),
                 .fused_calls = selection.fused_calls};
  return Scheduler(std::move(selection.works), std::move(empty)).run(dying);
}

}  // namespace torchtrace
