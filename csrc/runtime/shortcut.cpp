#include "runtime/shortcut.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "fusion/recipe.h"
#include "targets/cpu/scratch.h"

namespace torchtrace {
namespace {

using fusion::Buffer;
using fusion::BufferId;
using fusion::Placement;
using fusion::Term;

at::Tensor allocate_like(const TensorMeta& meta) {
  return at::detail::empty_strided_cpu(meta.sizes, meta.strides, dtype_of(meta));
}

bool is_sole_owner(const at::Tensor& tensor) { return tensor.use_count() == 1 && tensor.storage().unique(); }

// Tensors that own no memory, through which library calls see buffers. Each call aims them anew.
class Windows {
 public:
  const at::Tensor& next(void* data, c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::int64_t bytes) {
    if (used_ == tensors_.size()) {
      c10::Storage storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::kCPU));
      TensorMeta meta = plain_meta({0}, {1}, dtype, c10::kCPU);
      meta.is_inference = false;
      tensors_.push_back(make_tensor(meta, std::move(storage)));
    }
    const at::Tensor& tensor = tensors_[used_++];
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (tensor.scalar_type() != dtype)
      impl.set_storage_and_dtype(impl.storage(), c10::scalarTypeToTypeMeta(dtype));
    impl.storage().set_data_ptr_noswap({data, c10::kCPU});
    impl.storage().set_nbytes(bytes);
    impl.set_sizes_and_strides(sizes, strides, 0);
    return tensor;
  }

  // False if the call kept one, which is then given up.
  bool close() {
    const bool are_free = std::all_of(tensors_.begin(), tensors_.begin() + used_, is_sole_owner);
    used_ = 0;
    if (!are_free) tensors_.clear();
    return are_free;
  }

 private:
  std::vector<at::Tensor> tensors_;
  std::size_t used_ = 0;
};

// What a thread keeps between calls.
struct Workspace {
  kernels::Scratch memory;
  Windows windows;
  Stack stack;
  bool is_in_use = false;  // an operator that was overridden in Python could call another graph
};

class Attempt {
 public:
  Attempt(const fusion::Schedule& schedule, c10::IValue* registers, Workspace& workspace)
      : schedule_(schedule), registers_(registers), workspace_(workspace), holders_(schedule.holder_count) {
    const std::size_t table_bytes =
        (schedule.buffers.size() + schedule.inputs.size()) * sizeof(std::uint64_t);
    arena_ = workspace.memory.at_least(schedule.arena_bytes + table_bytes);
    numbers_ = reinterpret_cast<std::uint64_t*>(arena_ + schedule.arena_bytes);
    addresses_ = reinterpret_cast<void**>(numbers_ + schedule.inputs.size());
    workspace.is_in_use = true;
  }
  ~Attempt() {
    workspace_.stack.clear();
    workspace_.windows.close();
    workspace_.is_in_use = false;
  }
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  // The kernels trust these addresses, so this doesn't rest on the caller's guards.
  bool take_inputs() {
    for (const BufferId id : schedule_.inputs) {
      const Buffer& buffer = schedule_.buffers[id];
      const c10::IValue& value = registers_[buffer.reg];
      if (buffer.kind == Buffer::Kind::Number) {
        *numbers_ = fusion::bits_of(value.toScalar(), *fusion::type_of(buffer.dtype));
        addresses_[id] = numbers_++;
        continue;
      }
      const at::Tensor& tensor = value.toTensor();
      if (!has_layout(tensor, *buffer.meta)) return false;
      const std::size_t end = (tensor.storage_offset() + buffer.extent) * tensor.itemsize();
      if (buffer.extent > 0 && tensor.storage().nbytes() < end) return false;
      addresses_[id] = const_cast<void*>(tensor.const_data_ptr());
    }
    return true;
  }

  // False if a result is not as predicted.
  bool run_jobs() {
    const at::AutoDispatchBelowADInplaceOrView straight_to_kernels;
    for (const fusion::Job& job : schedule_.jobs) {
      if (!std::ranges::all_of(job.placements,
                               [this](const Placement& placement) { return place(placement); }))
        return false;
      if (const auto* kernel = std::get_if<kernels::Kernel>(&job.work)) {
        kernels::run(*kernel, addresses_);
      } else if (!call_library(std::get<fusion::LibraryCall>(job.work), job.out_overload)) {
        return false;
      }
      for (const int holder : job.released) holders_[holder].reset();
    }
    return true;
  }

  void fill_registers() {
    const fusion::Epilogue& epilogue = schedule_.epilogue;
    for (const auto& [reg, buffer, copy_as] : epilogue.roots) {
      const at::Tensor& tensor = holders_[schedule_.holders[buffer]];
      registers_[reg] = copy_as != nullptr ? copy_of(tensor, *copy_as) : tensor;
    }
    for (const auto& [call, slots] : epilogue.views) replay(*call, slots, registers_, workspace_.stack);
    for (const int reg : epilogue.written) registers_[reg].toTensor().unsafeGetTensorImpl()->bump_version();
    for (const int reg : epilogue.dropped) registers_[reg] = {};
  }

 private:
  static at::Tensor copy_of(const at::Tensor& tensor, const TensorMeta& meta) {
    const at::AutoDispatchBelowADInplaceOrView uncounted;
    return allocate_like(meta).copy_(tensor);
  }

  void hold(BufferId id, at::Tensor tensor) {
    addresses_[id] = tensor.mutable_data_ptr();
    holders_[schedule_.holders[id]] = std::move(tensor);
  }

  bool place(const Placement& placement) {
    const BufferId id = placement.buffer;
    const Buffer& buffer = schedule_.buffers[id];
    switch (placement.kind) {
      case Placement::Kind::Arena: addresses_[id] = arena_ + placement.offset; return true;
      case Placement::Kind::Allocated:
        hold(id, buffer.is_exported ? allocate_like(*buffer.meta)
                                    : at::Tensor(at::detail::empty_cpu({buffer.extent}, buffer.dtype)));
        return true;
      case Placement::Kind::Inherited: break;
    }
    addresses_[id] = addresses_[placement.donor];
    if (!buffer.is_exported) return true;
    // The caller gets the donor's tensor, which must pass for a new one.
    c10::TensorImpl& impl = *holders_[schedule_.holders[id]].unsafeGetTensorImpl();
    impl.set_storage_and_dtype(impl.storage(), c10::scalarTypeToTypeMeta(buffer.dtype));
    impl.set_sizes_and_strides(buffer.meta->sizes, buffer.meta->strides);
    return impl.storage().resizable() && std::cmp_equal(impl.storage().nbytes(), buffer.bytes());
  }

  const at::Tensor& window(BufferId id, std::int64_t offset, c10::IntArrayRef sizes,
                           c10::IntArrayRef strides) {
    const Buffer& buffer = schedule_.buffers[id];
    const std::int64_t skipped = offset * static_cast<std::int64_t>(c10::elementSize(buffer.dtype));
    return workspace_.windows.next(static_cast<std::byte*>(addresses_[id]) + skipped, buffer.dtype, sizes,
                                   strides, buffer.bytes() - skipped);
  }

  bool call_library(const fusion::LibraryCall& call, const std::optional<c10::OperatorHandle>& out_overload) {
    Stack& stack = workspace_.stack;
    const Term* next = call.operands.data();
    const auto value_of = [&](int /*slot*/) -> c10::IValue {
      const Term& term = *next++;
      if (term.reg >= 0) return registers_[term.reg];
      return window(term.buffer, term.offset, term.sizes, term.strides);
    };
    push_arguments(*call.call, value_of, stack);

    bool is_as_predicted = true;
    const BufferId* result = call.results.data();
    if (out_overload) {
      for (const BufferId id : call.results) {
        const TensorMeta& meta = *schedule_.buffers[id].meta;
        stack.emplace_back(window(id, 0, meta.sizes, meta.strides));
      }
      out_overload->callBoxed(stack);
      pop_results(stack, [&](const c10::IValue& value) {
        is_as_predicted &= has_layout(value.toTensor(), *schedule_.buffers[*result++].meta);
      });
    } else {
      call.call->op.callBoxed(stack);
      pop_results(stack, [&](c10::IValue value) {
        is_as_predicted &= result != call.results.data() + call.results.size();
        if (!is_as_predicted || *result++ < 0) return;
        at::Tensor tensor = std::move(value).toTensor();
        is_as_predicted = has_layout(tensor, *schedule_.buffers[result[-1]].meta) && is_sole_owner(tensor);
        if (is_as_predicted) hold(result[-1], std::move(tensor));
      });
    }
    return workspace_.windows.close() && is_as_predicted &&
           result == call.results.data() + call.results.size();
  }

  const fusion::Schedule& schedule_;
  c10::IValue* registers_;
  Workspace& workspace_;
  c10::SmallVector<at::Tensor, 8> holders_;
  std::byte* arena_;
  std::uint64_t* numbers_;
  void** addresses_;  // of each buffer, once it has its place
};

}  // namespace

bool Shortcut::run(c10::IValue* registers) const {
  thread_local Workspace workspace;
  if (workspace.is_in_use || is_mistaken_.load(std::memory_order_relaxed)) return false;
  Attempt attempt(schedule_, registers, workspace);
  try {
    if (!attempt.take_inputs()) return false;
    if (!attempt.run_jobs()) {
      is_mistaken_ = true;
      return false;
    }
  } catch (const std::exception&) {
    return false;
  }
  attempt.fill_registers();
  return true;
}

}  // namespace torchtrace
