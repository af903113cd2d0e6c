#include "runtime/stretch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>

#include <algorithm>

#include "fusion/recipe.h"
#include "runtime/windows.h"
#include "targets/cpu/scratch.h"
#include "torch/overlap.h"

namespace torchtrace {
namespace {

using fusion::Buffer;
using fusion::BufferId;
using fusion::LibraryCall;
using fusion::Term;

// For larger blocks an allocation costs little beside the work, and the memory is better given back.
constexpr std::int64_t kLargestInArena = 1 << 17;
constexpr std::int64_t kArenaLimit = 1 << 20;

// What a thread keeps between calls.
struct Workspace {
  kernels::Scratch memory;
  Windows windows;
  Stack stack;
  std::vector<std::int64_t> slot_offsets;  // -1 for a slot that is not in the arena
  std::vector<ByteRange> ranges;
  bool is_in_use = false;
};

template <typename Index>
bool are_in_range(const Index* data, const kernels::BoundAccess& access, std::int64_t count,
                  std::int64_t bound) {
  const kernels::Run inner = access.runs.empty() ? kernels::Run{1, 1} : access.runs[0];
  bool is_any_outside = false;
  for (std::int64_t first = 0; first < count; first += inner.size) {
    const Index* run = data + offset_of(access, first);
    for (std::int64_t i = 0; i < inner.size; ++i)
      is_any_outside |= run[i * inner.stride] < 0 || run[i * inner.stride] >= bound;
  }
  return !is_any_outside;
}

class StretchRun {
 public:
  StretchRun(const Schedule& schedule, Registers registers, StretchHooks hooks, Workspace& workspace)
      : schedule_(schedule),
        registers_(registers),
        symbols_(registers.symbols),
        hooks_(hooks),
        workspace_(workspace),
        holders_(schedule.blocks.size()) {
    const std::int64_t arena_bytes = lay_out_arena();
    const std::size_t table_bytes =
        (schedule.buffers.size() + schedule.inputs.size()) * sizeof(std::uint64_t);
    arena_ = workspace.memory.at_least(arena_bytes + table_bytes);
    numbers_ = reinterpret_cast<std::uint64_t*>(arena_ + arena_bytes);
    addresses_ = reinterpret_cast<void**>(numbers_ + schedule.inputs.size());
    workspace.is_in_use = true;
  }
  ~StretchRun() {
    workspace_.stack.clear();
    workspace_.windows.close();
    workspace_.is_in_use = false;
  }
  StretchRun(const StretchRun&) = delete;
  StretchRun& operator=(const StretchRun&) = delete;

  Obstacle run() {
    if (const Obstacle obstacle = take_inputs(); obstacle != Obstacle::None) return obstacle;
    hooks_.on_start();
    try {
      run_jobs();
    } catch (...) {
      for (const auto& store : std::span(schedule_.epilogue.stores).first(stores_made_)) {
        if (store.is_outside) count_write(store.value);
      }
      throw;
    }
    finish();
    return Obstacle::None;
  }

 private:
  std::int64_t lay_out_arena() {
    constexpr std::int64_t kLine = 64;
    std::int64_t end = 0;
    workspace_.slot_offsets.clear();
    for (const Size& slot : schedule_.slots) {
      const std::int64_t bytes = (slot.at(symbols_) + kLine - 1) / kLine * kLine;
      const bool fits = bytes <= kLargestInArena && end + bytes <= kArenaLimit;
      workspace_.slot_offsets.push_back(fits ? std::exchange(end, end + bytes) : -1);
    }
    return end;
  }

  // The kernels trust these addresses, so this rests on no earlier check.
  Obstacle take_inputs() {
    workspace_.ranges.clear();
    for (const BufferId id : schedule_.inputs) {
      const Buffer& buffer = schedule_.buffers[id];
      if (buffer.kind == Buffer::Kind::Number) {
        if (!take_number(id)) return Obstacle::Number;
        continue;
      }
      const at::Tensor& tensor = registers_.values[buffer.value].toTensor();
      if (!has_layout(tensor, *buffer.meta, symbols_)) return Obstacle::Layout;
      const std::size_t bytes = buffer.extent.at(symbols_) * tensor.itemsize();
      if (bytes > 0 && tensor.storage().nbytes() < tensor.storage_offset() * tensor.itemsize() + bytes)
        return Obstacle::Layout;
      addresses_[id] =
          buffer.is_stored_to ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
      if (schedule_.stores_outside)
        workspace_.ranges.push_back(ByteRange::from(addresses_[id], bytes, buffer.is_stored_to));
    }
    return has_written_overlap(workspace_.ranges) ? Obstacle::Overlap : Obstacle::None;
  }

  bool take_number(BufferId id) {
    const Buffer& buffer = schedule_.buffers[id];
    try {
      const c10::Scalar number =
          buffer.size ? buffer.size->at(symbols_) : registers_.values[buffer.value].toScalar();
      *numbers_ = fusion::bits_of(number, *fusion::type_of(buffer.dtype));
    } catch (const std::runtime_error&) {
      return false;
    }
    addresses_[id] = numbers_++;
    return true;
  }

  void run_jobs() {
    const at::AutoDispatchBelowADInplaceOrView straight_to_kernels;
    const c10::impl::ExcludeDispatchKeyGuard casts_are_explicit(c10::autocast_dispatch_keyset);
    for (const Job& job : schedule_.jobs) {
      for (const Placement& placement : job.placements) place(placement);
      if (const auto* kernel = std::get_if<kernels::Kernel>(&job.work)) {
        kernels::run(*kernel, symbols_, addresses_);
      } else if (const auto& call = std::get<LibraryCall>(job.work);
                 !passes_check(call) && !multiply(job, call)) {
        stores_made_ = call.earlier_stores;
        has_had_effect_ |= call.earlier_stores > 0 || call.call().facts->is_random;
        call_library(call, job.out_overload);
        stores_made_ = schedule_.epilogue.stores.size();
      }
      for (const int block : job.released_blocks) holders_[block].reset();
      for (const ir::ValueId value : job.released_values) registers_.values[value] = {};
    }
  }

  void count_write(ir::ValueId value) {
    registers_.values[value].toTensor().unsafeGetTensorImpl()->bump_version();
  }

  void finish() {
    const fusion::Epilogue& epilogue = schedule_.epilogue;
    for (const BufferId id : epilogue.exported)
      registers_.values[schedule_.buffers[id].value] = std::move(holder_of(id));
    for (const ir::Instruction* view : epilogue.views) call_operator(*view, registers_, workspace_.stack);
    for (const auto& store : epilogue.stores) count_write(store.value);
    for (const ir::ValueId value : epilogue.dropped) registers_.values[value] = {};
  }

  at::Tensor& holder_of(BufferId id) { return holders_[schedule_.block_of[id]]; }

  void hold(BufferId id, at::Tensor tensor) {
    addresses_[id] = tensor.mutable_data_ptr();
    holder_of(id) = std::move(tensor);
  }

  at::DimVector bound(std::span<const Size> sizes) const {
    at::DimVector values;
    for (const Size& size : sizes) values.push_back(size.at(symbols_));
    return values;
  }

  at::Tensor allocate_like(const TensorMeta& meta) const {
    if (!meta.has_symbols()) return at::detail::empty_strided_cpu(meta.sizes, meta.strides, dtype_of(meta));
    const Term whole = Term::of(-1, meta);
    return at::detail::empty_strided_cpu(bound(whole.sizes), bound(whole.strides), dtype_of(meta));
  }

  void place(const Placement& placement) {
    const BufferId id = placement.buffer;
    const Block& block = schedule_.blocks[schedule_.block_of[id]];
    if (placement.donor >= 0) {
      addresses_[id] = addresses_[placement.donor];
    } else if (block.exported_as != nullptr) {
      hold(id, allocate_like(*block.exported_as));
    } else if (block.slot >= 0 && workspace_.slot_offsets[block.slot] >= 0) {
      addresses_[id] = arena_ + workspace_.slot_offsets[block.slot];
    } else {
      hold(id, at::detail::empty_cpu({block.bytes.at(symbols_)}, c10::kByte));
    }
  }

  bool passes_check(const LibraryCall& call) const {
    if (!call.unless) return false;
    const Term& indices = call.operands[call.unless->operand];
    const kernels::BoundAccess access = kernels::bind(indices.row_major(), symbols_);
    std::int64_t count = 1;
    for (const kernels::Run& run : access.runs) count *= run.size;
    const std::int64_t bound = call.unless->bound.at(symbols_);
    const void* data = addresses_[indices.buffer];
    return indices.dtype == c10::kLong
               ? are_in_range(static_cast<const std::int64_t*>(data), access, count, bound)
               : are_in_range(static_cast<const std::int32_t*>(data), access, count, bound);
  }

  // False if the product is better left to the library.
  bool multiply(const Job& job, const LibraryCall& call) {
    if (!job.product) return false;
    kernels::Product product = job.product->bind(symbols_, addresses_);
    if (!beats_library(product)) return false;
    RECORD_FUNCTION("product", std::vector<c10::IValue>());
    if (!job.out_overload) place({call.results[0]});
    product.result = addresses_[call.results[0]];
    kernels::run(product);
    return true;
  }

  const at::Tensor& window(const Term& view) {
    const Buffer& buffer = schedule_.buffers[view.buffer];
    const auto width = static_cast<std::int64_t>(c10::elementSize(buffer.dtype));
    const std::int64_t offset = view.offset.at(symbols_);
    return workspace_.windows.next(static_cast<std::byte*>(addresses_[view.buffer]) + offset * width,
                                   buffer.dtype, bound(view.sizes), bound(view.strides),
                                   (buffer.extent.at(symbols_) - offset) * width);
  }

  const at::Tensor& whole_window(BufferId id) {
    const Buffer& buffer = schedule_.buffers[id];
    if (buffer.meta->has_symbols()) return window(Term::of(id, *buffer.meta));
    return workspace_.windows.next(static_cast<std::byte*>(addresses_[id]), buffer.dtype, buffer.meta->sizes,
                                   buffer.meta->strides,
                                   buffer.extent.hint() * c10::elementSize(buffer.dtype));
  }

  void call_library(const LibraryCall& call, const std::optional<c10::OperatorHandle>& out_overload) {
    Stack& stack = workspace_.stack;
    const Term* next = call.operands.data();
    const auto next_operand = [&]() -> c10::IValue {
      const Term& term = *next++;
      return term.value >= 0 ? registers_.values[term.value] : c10::IValue(window(term));
    };
    push_arguments(call.call(), next_operand, symbols_, stack);
    if (out_overload) {
      for (const BufferId id : call.results) stack.emplace_back(whole_window(id));
    }
    out_overload.value_or(call.call().op).callBoxed(stack);

    std::size_t count = 0;
    ir::pop_results(stack, [&](c10::IValue value) {
      const BufferId id = count < call.results.size() ? call.results[count] : -1;
      ++count;
      if (id >= 0) take_result(call, id, std::move(value).toTensor(), out_overload.has_value());
    });
    workspace_.windows.close();
    TORCH_CHECK(count == call.results.size(), call.call().op.operator_name(),
                " did not do as it was planned to");
  }

  void take_result(const LibraryCall& call, BufferId id, at::Tensor tensor, bool is_placed) {
    const TensorMeta& meta = *schedule_.buffers[id].meta;
    if (has_layout(tensor, meta, symbols_) && (is_placed || is_sole_owner(tensor))) {
      if (!is_placed) hold(id, std::move(tensor));
      return;
    }
    at::Tensor expected = allocate_like(meta);
    if (!has_layout(tensor, meta, symbols_)) {
      const std::string what = c10::toString(call.call().op.operator_name()) + " gave " +
                               (tensor.defined() ? to_string(plain_meta(tensor)) : "nothing") + ", not " +
                               to_string(plain_meta(expected));
      hooks_.on_misprediction({what}, has_had_effect_);
      TORCH_CHECK(!is_placed && tensor.defined() && tensor.sizes() == expected.sizes() &&
                      tensor.dtype() == expected.dtype(),
                  what);
    }
    hold(id, expected.copy_(tensor));
  }

  const Schedule& schedule_;
  Registers registers_;
  SymbolValues symbols_;
  StretchHooks hooks_;
  Workspace& workspace_;
  c10::SmallVector<at::Tensor, 8> holders_;  // of the blocks that are not in the arena
  std::byte* arena_;
  std::uint64_t* numbers_;
  void** addresses_;  // of each buffer, once it has its place
  // For an error. Outside a library call it is not known, and none may pass for not made.
  std::size_t stores_made_ = schedule_.epilogue.stores.size();
  bool has_had_effect_ = false;
};

}  // namespace

void call_operator(const ir::Instruction& instruction, Registers registers, Stack& stack) {
  const ir::Call& call = *instruction.call;
  const ir::ValueId* next = instruction.operands.data();
  push_arguments(call, [&] { return registers.values[*next++]; }, registers.symbols, stack);
  if (call.skipped_keys.empty()) {
    call.op.callBoxed(stack);
  } else {
    const c10::impl::ExcludeDispatchKeyGuard skip(call.skipped_keys);
    call.op.callBoxed(stack);
  }
  std::size_t count = 0;
  ir::pop_results(stack, [&](c10::IValue tensor) {
    TORCH_CHECK(count < instruction.results.size(), call.op.operator_name(),
                " gave more results than planned");
    const ir::ValueId id = instruction.results[count++];
    if (id >= 0) registers.values[id] = std::move(tensor);
  });
}

Obstacle run_stretch(const Schedule& schedule, Registers registers, StretchHooks hooks) {
  thread_local Workspace kept;
  if (!kept.is_in_use) return StretchRun(schedule, registers, hooks, kept).run();
  // A kernel that is written in Python has called another graph.
  Workspace own;
  return StretchRun(schedule, registers, hooks, own).run();
}

}  // namespace torchtrace
