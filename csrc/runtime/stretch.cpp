#include "runtime/stretch.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "fusion/recipe.h"

namespace torchtrace {
namespace {

class StretchRun {
  using Buffer = fusion::Buffer;
  using BufferId = fusion::BufferId;

 public:
  StretchRun(const Schedule& schedule, GpuSchedule* on_gpu, Registers registers, StretchHooks hooks,
             Workspace& workspace, NodeMaker& history)
      : schedule_(schedule),
        history_(history),
        on_gpu_(on_gpu),
        registers_(registers),
        symbols_(registers.symbols),
        hooks_(hooks),
        workspace_(workspace),
        runner_(schedule, registers, hooks.on_misprediction, workspace) {}

  StretchResult run() {
    if (const Obstacle obstacle = take_inputs(); obstacle != Obstacle::None) return {obstacle};
    hooks_.on_start();
    StretchResult result{.kernels = schedule_.kernel_count};
    try {
      result.replays = run_jobs();
    } catch (...) {
      for (const auto& store : std::span(schedule_.epilogue.stores).first(runner_.stores_made())) {
        if (store.is_outside) count_write(store.value);
      }
      throw;
    }
    finish();
    return result;
  }

 private:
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
      void* const address =
          buffer.is_stored_to ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
      runner_.give_tensor(id, address);
      if (schedule_.stores_outside)
        workspace_.ranges.push_back(ByteRange::from(address, bytes, buffer.is_stored_to));
    }
    return has_written_overlap(workspace_.ranges) ? Obstacle::Overlap : Obstacle::None;
  }

  bool take_number(BufferId id) {
    const Buffer& buffer = schedule_.buffers[id];
    try {
      const c10::Scalar number =
          buffer.size ? buffer.size->at(symbols_) : registers_.values[buffer.value].toScalar();
      runner_.give_number(id, fusion::bits_of(number, *fusion::type_of(buffer.dtype)));
    } catch (const std::runtime_error&) {
      return false;
    }
    return true;
  }

  int run_jobs() {
    const at::AutoDispatchBelowADInplaceOrView straight_to_kernels;
    const c10::impl::ExcludeDispatchKeyGuard casts_are_explicit(c10::autocast_dispatch_keyset);
    if (on_gpu_ != nullptr) return on_gpu_->run(runner_, cuda::OnDevice(schedule_.device));
    runner_.run(schedule_.jobs);
    return 0;
  }

  void count_write(ir::ValueId value) {
    registers_.values[value].toTensor().unsafeGetTensorImpl()->bump_version();
  }

  void finish() {
    const fusion::Epilogue& epilogue = schedule_.epilogue;
    for (const BufferId id : epilogue.exported)
      registers_.values[schedule_.buffers[id].value] = runner_.take_exported(id);
    // In the program's order, since views and saved tensors note the versions that they find.
    auto store = epilogue.stores.begin();
    for (const ir::Instruction* call : epilogue.calls) {
      for (; store != epilogue.stores.end() && store->instruction < call; ++store) count_write(store->value);
      const c10::AutoGradMode mode(call->has_grad_mode);
      call->segment ? history_.record(*call) : call_operator(*call, registers_, workspace_.stack);
    }
    for (; store != epilogue.stores.end(); ++store) count_write(store->value);
    for (const ir::ValueId value : epilogue.dropped) registers_.values[value] = {};
  }

  const Schedule& schedule_;
  NodeMaker& history_;
  GpuSchedule* on_gpu_;
  Registers registers_;
  SymbolValues symbols_;
  StretchHooks hooks_;
  Workspace& workspace_;
  JobRunner runner_;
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

Stretch::Stretch(const ir::Function& function, std::span<const ir::Instruction> instructions,
                 const std::vector<bool>& escapes, std::vector<ir::ValueId>& dying,
                 const StretchOptions& options) {
  for (const ir::Instruction& instruction : instructions) {
    if (instruction.segment)
      segments_.push_back(std::make_shared<CompiledSegment>(instruction.segment, options.account));
  }
  fusion::Dataflow flow = make_dataflow(function, instructions, escapes, fusion::Recipes::Written);
  if (flow.device.is_cpu()) {
    on_cpu_ = make_schedule(std::move(flow), dying);
    return;
  }
  // The two may release different values early, so all are released afterwards too.
  const auto for_gpu = [&](fusion::Dataflow work, bool uses_own_layers) {
    std::vector<ir::ValueId> unneeded = dying;
    return std::make_unique<GpuSchedule>(make_schedule(std::move(work), unneeded), uses_own_layers,
                                         options.uses_cuda_graphs);
  };
  on_gpu_ = for_gpu(std::move(flow), true);
  until_compiled_ = for_gpu(make_dataflow(function, instructions, escapes, fusion::Recipes::None), false);
  until_compiled_->record_only_if_failed(*on_gpu_);
}

StretchResult Stretch::run(Registers registers, StretchHooks hooks) const {
  GpuSchedule* const on_gpu = !on_gpu_ ? nullptr : on_gpu_->load() ? on_gpu_.get() : until_compiled_.get();
  const Schedule& chosen = on_gpu != nullptr ? on_gpu->schedule() : *on_cpu_;
  NodeMaker history(segments_, registers);
  thread_local Workspace kept;
  if (!kept.is_in_use) return StretchRun(chosen, on_gpu, registers, hooks, kept, history).run();
  // A kernel that is written in Python has called another graph.
  Workspace own;
  return StretchRun(chosen, on_gpu, registers, hooks, own, history).run();
}

}  // namespace torchtrace
