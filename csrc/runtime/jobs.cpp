#include "runtime/jobs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <sys/mman.h>

#include <algorithm>

namespace torchtrace {
namespace {

using fusion::Buffer;
using fusion::BufferId;
using fusion::LibraryCall;
using fusion::Term;

// For larger blocks an allocation costs little beside the work, and the memory is better given back.
constexpr std::int64_t kLargestInArena = 1 << 17;
constexpr std::int64_t kArenaLimit = 1 << 20;

// The system takes back large blocks, as gradients are after each step. Faulting them in again a page at a
// time can take longer than computing them.
at::Tensor with_huge_pages(at::Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kLargeBytes = 1 << 21;
  constexpr std::uintptr_t kPage = 1 << 12;
  const std::size_t bytes = tensor.storage().nbytes();
  const auto start = reinterpret_cast<std::uintptr_t>(tensor.storage().data());
  if (bytes >= kLargeBytes) madvise(reinterpret_cast<void*>(start / kPage * kPage), bytes, MADV_HUGEPAGE);
#endif
  return tensor;
}

// Its parts may write to what they make, and the program can see that in `_version`.
bool hands_out_composites_result(const LibraryCall& call, const std::vector<Buffer>& buffers) {
  return call.call().facts->has(OperatorFacts::kKeptWhole) && !c10::InferenceMode::is_enabled() &&
         std::ranges::any_of(call.results, [&](BufferId id) { return id >= 0 && buffers[id].is_exported; });
}

// Writes are counted on the way through autograd, which is to make no history.
void call_counting_writes(const c10::OperatorHandle& op, Stack& stack) {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  const c10::impl::ForceDispatchKeyGuard through_autograd(keys);
  bool has_grad_mode = c10::GradMode::is_enabled();
  for_each_tensor(stack, [&](const at::Tensor& operand) { has_grad_mode &= !operand.requires_grad(); });
  const c10::AutoGradMode mode(has_grad_mode);
  op.callBoxed(stack);
}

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

}  // namespace

JobRunner::JobRunner(const Schedule& schedule, Registers registers, OnMisprediction on_misprediction,
                     Workspace& workspace)
    : schedule_(schedule),
      registers_(registers),
      symbols_(registers.symbols),
      on_misprediction_(on_misprediction),
      workspace_(workspace),
      holders_(schedule.blocks.size()) {
  const std::int64_t arena_bytes = lay_out_arena();
  const std::size_t table_bytes = (schedule.buffers.size() + schedule.inputs.size()) * sizeof(std::uint64_t);
  arena_ = workspace.memory.at_least(arena_bytes + table_bytes);
  numbers_ = reinterpret_cast<std::uint64_t*>(arena_ + arena_bytes);
  addresses_ = reinterpret_cast<void**>(numbers_ + schedule.inputs.size());
  workspace.is_in_use = true;
}

JobRunner::~JobRunner() {
  workspace_.stack.clear();
  workspace_.windows.close();
  workspace_.is_in_use = false;
}

std::int64_t JobRunner::lay_out_arena() {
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

void JobRunner::run(std::span<const Job> jobs) {
  for (const Job& job : jobs) {
    work_on(job);
    release_values(job);
  }
}

void JobRunner::work_on(const Job& job) {
  for (const Placement& placement : job.placements) place(placement);
  if (const auto* kernel = std::get_if<kernels::Kernel>(&job.work)) {
    kernels::run(*kernel, symbols_, addresses_);
  } else if (const auto* generated = std::get_if<cuda::GeneratedKernel>(&job.work)) {
    generated->launch(symbols_, addresses_, stream);
  } else if (const auto& call = std::get<LibraryCall>(job.work);
             !passes_check(call) && !multiply(job, call) && !attend(job, call) && !run_cpu_layer(job, call)) {
    if (!job.out_overload && !call.results.empty()) spares_.clear();  // it allocates its own
    *registers_.running = call.instruction->node;
    stores_made_ = call.earlier_stores;
    has_had_effect_ |= call.earlier_stores > 0 || call.call().facts->is_random;
    call_library(call, job.out_overload);
    stores_made_ = schedule_.epilogue.stores.size();
  }
  for (const int block : job.released_blocks) release_block(block);
}

void JobRunner::release_values(const Job& job) const {
  for (const ir::ValueId value : job.released_values) registers_.values[value] = {};
}

void JobRunner::only_place(const Job& job, const std::vector<bool>& is_chosen) {
  for (const Placement& placement : job.placements) {
    if (is_chosen[placement.buffer]) place(placement);
  }
  if (const auto* call = std::get_if<LibraryCall>(&job.work); call != nullptr && !job.out_overload) {
    for (const BufferId id : call->results) {
      if (id >= 0 && is_chosen[id]) place({id});
    }
  }
  for (const int block : job.released_blocks) holders_[block].reset();
}

void JobRunner::release_all_blocks() {
  for (at::Tensor& holder : holders_) holder.reset();
  workspace_.stack.clear();
  workspace_.windows.close();
  stores_made_ = schedule_.epilogue.stores.size();
}

void JobRunner::pin(std::span<void* const> addresses) {
  pinned_ = addresses;
  for (std::size_t id = 0; id < addresses.size(); ++id) {
    if (addresses[id] != nullptr) addresses_[id] = addresses[id];
  }
}

void JobRunner::hold(BufferId id, at::Tensor tensor) {
  addresses_[id] = tensor.mutable_data_ptr();
  holder_of(id) = std::move(tensor);
}

at::DimVector JobRunner::bound(std::span<const Size> sizes) const {
  at::DimVector values;
  for (const Size& size : sizes) values.push_back(size.at(symbols_));
  return values;
}

at::Tensor JobRunner::allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                               c10::ScalarType dtype) const {
  if (schedule_.device.is_cpu()) return with_huge_pages(at::detail::empty_strided_cpu(sizes, strides, dtype));
  return at::detail::empty_strided_generic(sizes, strides, cuda::allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

at::Tensor JobRunner::allocate_like(const TensorMeta& meta) const {
  if (!meta.has_symbols()) return allocate(meta.sizes, meta.strides, dtype_of(meta));
  const Term whole = Term::of(-1, meta);
  return allocate(bound(whole.sizes), bound(whole.strides), dtype_of(meta));
}

void JobRunner::place(const Placement& placement) {
  const BufferId id = placement.buffer;
  const Block& block = schedule_.blocks[schedule_.block_of[id]];
  if (is_pinned(id)) return;
  if (placement.donor >= 0) {
    addresses_[id] = addresses_[placement.donor];
  } else if (block.exported_as != nullptr) {
    if (block.bytes.at(symbols_) > kLargestInArena) spares_.clear();
    hold(id, allocate_like(*block.exported_as));
  } else if (block.slot >= 0 && workspace_.slot_offsets[block.slot] >= 0) {
    addresses_[id] = arena_ + workspace_.slot_offsets[block.slot];
  } else {
    hold(id, take_memory(block.bytes.at(symbols_)));
  }
}

// Giving a large block back only to ask for one again has malloc fault its pages in anew, or fragment its
// heap.
at::Tensor JobRunner::take_memory(std::int64_t bytes) {
  const auto fits = [&](const at::Tensor& spare) {
    return bytes <= spare.numel() && spare.numel() <= 2 * bytes;
  };
  if (auto* found = std::ranges::find_if(spares_, fits); found != spares_.end()) {
    at::Tensor spare = *found;
    spares_.erase(found);
    return spare;
  }
  spares_.clear();
  return allocate({bytes}, {1}, c10::kByte);
}

void JobRunner::release_block(int block) {
  at::Tensor holder = std::move(holders_[block]);
  const bool is_ours = holder.defined() && holder.is_cpu() && holder.scalar_type() == c10::kByte &&
                       holder.dim() == 1 && holder.is_contiguous() && holder.numel() > kLargestInArena;
  if (is_ours) spares_.push_back(std::move(holder));
}

bool JobRunner::passes_check(const LibraryCall& call) const {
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

// For a kernel of our own that stands in for the call.
void* JobRunner::result_of(const Job& job, const LibraryCall& call, int position) {
  if (!job.out_overload) place({call.results[position]});
  return addresses_[call.results[position]];
}

// Undefined if there is none.
at::Tensor JobRunner::packed_weight(const Job& job, const kernels::Product& product) const {
  const Buffer& weight = schedule_.buffers[job.product->right.buffer];
  // A stretch counts its writes in versions only at its end.
  if (registers_.frozen == nullptr || !schedule_.device.is_cpu() || weight.kind != Buffer::Kind::Outside ||
      weight.is_stored_to || !kernels::gains_from_packing(product))
    return {};
  return registers_.frozen->packed(registers_.values[weight.value].toTensor(), product);
}

// These three are false if the call is better left to the library.
bool JobRunner::multiply(const Job& job, const LibraryCall& call) {
  const bool is_on_cpu = schedule_.device.is_cpu();
  if (!job.product || (!is_on_cpu && job.layer == nullptr)) return false;
  kernels::Product product = job.product->bind(symbols_, addresses_);
  if (const at::Tensor packed = packed_weight(job, product); packed.defined()) {
    RECORD_FUNCTION("packed product", std::vector<c10::IValue>());
    product.result = result_of(job, call);
    kernels::run_packed(product, packed.const_data_ptr<float>());
    return true;
  }
  if (!(is_on_cpu ? kernels::beats_library(product) : cuda::beats_cublas(product))) return false;
  RECORD_FUNCTION("product", std::vector<c10::IValue>());
  product.result = result_of(job, call);
  is_on_cpu ? kernels::run(product) : cuda::launch(*job.layer, product, stream);
  return true;
}

bool JobRunner::attend(const Job& job, const LibraryCall& call) {
  if (!job.attention || job.layer == nullptr) return false;
  cuda::Attention attention = job.attention->bind(symbols_, addresses_);
  if (!beats_library(attention)) return false;
  RECORD_FUNCTION("attention", std::vector<c10::IValue>());
  attention.result.data = result_of(job, call);
  cuda::launch(*job.layer, attention, stream);
  return true;
}

bool JobRunner::run_cpu_layer(const Job& job, const LibraryCall& call) {
  return job.cpu_layer &&
         job.cpu_layer(symbols_, addresses_, [&](int position) { return result_of(job, call, position); });
}

const at::Tensor& JobRunner::window(const Term& view) {
  const Buffer& buffer = schedule_.buffers[view.buffer];
  const auto width = static_cast<std::int64_t>(c10::elementSize(buffer.dtype));
  const std::int64_t offset = view.offset.at(symbols_);
  return workspace_.windows.next(static_cast<std::byte*>(addresses_[view.buffer]) + offset * width,
                                 buffer.dtype, schedule_.device, bound(view.sizes), bound(view.strides),
                                 (buffer.extent.at(symbols_) - offset) * width);
}

const at::Tensor& JobRunner::whole_window(BufferId id) {
  const Buffer& buffer = schedule_.buffers[id];
  if (buffer.meta->has_symbols()) return window(Term::of(id, *buffer.meta));
  return workspace_.windows.next(static_cast<std::byte*>(addresses_[id]), buffer.dtype, schedule_.device,
                                 buffer.meta->sizes, buffer.meta->strides,
                                 buffer.extent.hint() * c10::elementSize(buffer.dtype));
}

void JobRunner::call_library(const LibraryCall& call,
                             const std::optional<c10::OperatorHandle>& out_overload) {
  Stack& stack = workspace_.stack;
  const Term* next = call.operands.data();
  const auto next_operand = [&]() -> c10::IValue {
    const Term& term = *next++;
    return term.value >= 0 ? registers_.values[term.value] : c10::IValue(window(term));
  };
  push_arguments(call.call(), next_operand, symbols_, stack);
  // A convolution gives its result the layout of its input.
  if (call.has_own_layouts && call.call().facts->name == "convolution")
    stack[0] = stack[0].toTensor().contiguous(c10::MemoryFormat::ChannelsLast);
  if (out_overload) {
    for (const BufferId id : call.results) stack.emplace_back(whole_window(id));
  }
  if (hands_out_composites_result(call, schedule_.buffers)) {
    call_counting_writes(call.call().op, stack);
  } else {
    out_overload.value_or(call.call().op).callBoxed(stack);
  }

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

void JobRunner::take_result(const LibraryCall& call, BufferId id, at::Tensor tensor, bool is_placed) {
  const TensorMeta& meta = *schedule_.buffers[id].meta;
  const auto keep = [&](at::Tensor result) {
    if (!is_pinned(id)) return hold(id, std::move(result));
    if (result.numel() == 0) return;
    const std::int64_t count = schedule_.buffers[id].extent.at(symbols_);
    window({.buffer = id, .sizes = {count}, .strides = {1}}).copy_(result.as_strided({count}, {1}));
  };
  // The results of one call may be parts of one tensor, as those of _foreach_norm are.
  const Buffer& buffer = schedule_.buffers[id];
  const bool may_share = schedule_.device.is_cuda() && cuda::is_preview_on() && call.results.size() > 1 &&
                         !buffer.is_exported && !buffer.is_stored_to;
  // The program can also see the strides of dimensions of size 1.
  if (has_layout(tensor, meta, symbols_) && !(call.has_own_layouts && buffer.is_exported) &&
      (is_placed || is_sole_owner(tensor) || (may_share && tensor.storage().allocator() != nullptr))) {
    if (!is_placed) keep(std::move(tensor));
    return;
  }
  at::Tensor expected = allocate_like(meta);
  if (!has_layout(tensor, meta, symbols_)) {
    const std::string what = c10::toString(call.call().op.operator_name()) + " gave " +
                             (tensor.defined() ? to_string(plain_meta(tensor)) : "nothing") + ", not " +
                             to_string(plain_meta(expected));
    if (!call.has_own_layouts) on_misprediction_(what, has_had_effect_);
    TORCH_CHECK(!is_placed && tensor.defined() && tensor.sizes() == expected.sizes() &&
                    tensor.dtype() == expected.dtype(),
                what);
  }
  keep(expected.copy_(tensor));
}

}  // namespace torchtrace
