// Does the jobs of a schedule, for one call, and holds their buffers meanwhile. It needs no GIL.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "runtime/frozen_weights.h"
#include "runtime/schedule.h"
#include "runtime/windows.h"
#include "targets/cpu/scratch.h"
#include "torch/overlap.h"

namespace torchtrace {

// The real values of one call of a function, and what its symbols are.
struct Registers {
  c10::IValue* values;
  SymbolValues symbols;
  FrozenWeights* frozen;  // null without `freezing`
  NodeId* running;        // the node that a failure would be put down to
};

// What a thread keeps between calls.
struct Workspace {
  kernels::Scratch memory;
  Windows windows;
  Stack stack;
  std::vector<std::int64_t> slot_offsets;  // -1 for a slot that is not in the arena
  std::vector<ByteRange> ranges;
  bool is_in_use = false;
};

// Called when a library call's result is not as its rule said. It may throw. Otherwise a result with other
// strides is copied, and one with other sizes is an error.
using OnMisprediction = c10::function_ref<void(const std::string& what, bool has_had_effect)>;

class JobRunner {
 public:
  JobRunner(const Schedule& schedule, Registers registers, OnMisprediction on_misprediction,
            Workspace& workspace);
  ~JobRunner();
  JobRunner(const JobRunner&) = delete;
  JobRunner& operator=(const JobRunner&) = delete;

  // Before any job, for each input.
  void give_tensor(fusion::BufferId id, void* address) { addresses_[id] = address; }
  void give_number(fusion::BufferId id, std::uint64_t bits) {
    *numbers_ = bits;
    addresses_[id] = numbers_++;
  }

  void run(std::span<const Job> jobs);

  // After the jobs.
  at::Tensor take_exported(fusion::BufferId id) { return std::move(holder_of(id)); }
  // How many of the epilogue's stores may have been made, if a job has thrown.
  std::size_t stores_made() const { return stores_made_; }

  // For recording and replaying on a GPU.
  SymbolValues symbols() const { return symbols_; }
  void* address_of(fusion::BufferId id) const { return addresses_[id]; }
  // These two are what running a job consists of.
  void work_on(const Job& job);
  void release_values(const Job& job) const;
  // Makes and frees blocks as the job would, but only for the chosen buffers.
  void only_place(const Job& job, const std::vector<bool>& is_chosen);
  void release_all_blocks();
  // From now on each buffer whose address is not null lies there.
  void pin(std::span<void* const> addresses);

  cuda::Handle stream = nullptr;  // of our own kernels

 private:
  std::int64_t lay_out_arena();
  at::Tensor& holder_of(fusion::BufferId id) { return holders_[schedule_.block_of[id]]; }
  void hold(fusion::BufferId id, at::Tensor tensor);
  bool is_pinned(fusion::BufferId id) const { return !pinned_.empty() && pinned_[id] != nullptr; }
  at::DimVector bound(std::span<const Size> sizes) const;
  at::Tensor allocate(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) const;
  at::Tensor allocate_like(const TensorMeta& meta) const;
  at::Tensor take_memory(std::int64_t bytes);
  void place(const Placement& placement);
  void release_block(int block);
  void* result_of(const Job& job, const fusion::LibraryCall& call, int position = 0);

  bool passes_check(const fusion::LibraryCall& call) const;
  at::Tensor packed_weight(const Job& job, const kernels::Product& product) const;
  bool multiply(const Job& job, const fusion::LibraryCall& call);
  bool attend(const Job& job, const fusion::LibraryCall& call);
  bool run_cpu_layer(const Job& job, const fusion::LibraryCall& call);
  const at::Tensor& window(const fusion::Term& view);
  const at::Tensor& whole_window(fusion::BufferId id);
  void call_library(const fusion::LibraryCall& call, const std::optional<c10::OperatorHandle>& out_overload);
  void take_result(const fusion::LibraryCall& call, fusion::BufferId id, at::Tensor tensor, bool is_placed);

  const Schedule& schedule_;
  Registers registers_;
  SymbolValues symbols_;
  OnMisprediction on_misprediction_;
  Workspace& workspace_;
  c10::SmallVector<at::Tensor, 8> holders_;  // of the blocks that are not in the arena
  c10::SmallVector<at::Tensor, 4> spares_;   // released ones, until other memory is needed
  std::byte* arena_;
  std::uint64_t* numbers_;
  void** addresses_;  // of each buffer, once it has its place
  std::span<void* const> pinned_;
  // Outside a library call it is not known, and none may pass for not made.
  std::size_t stores_made_ = schedule_.epilogue.stores.size();
  bool has_had_effect_ = false;
};

}  // namespace torchtrace
