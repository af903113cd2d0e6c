// The autograd node of a segment, whose backward is a stretch.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "ir/segment.h"
#include "runtime/jobs.h"

namespace torchtrace {

class Stretch;

// What the backward passes of one graph tell its executor. They may run on any thread, and outlive it.
struct BackwardAccount {
  std::atomic<std::int64_t> kernels_run = 0;
  std::atomic<double> seconds = 0;
  std::atomic<std::int64_t> passes = 0;         // through a segment
  std::atomic<std::int64_t> redone = 0;         // of those
  std::atomic<const char*> fallback = nullptr;  // why the last was, until the executor has noted that

  // Redoing a pass costs more than leaving all to autograd.
  bool is_mostly_redone() const { return redone > 8 && 4 * redone > passes; }
};

// A segment made ready to run. It needs no GIL, nor does freeing it.
class CompiledSegment {
 public:
  // It may assume conditions.
  CompiledSegment(std::shared_ptr<const ir::Segment> source, std::shared_ptr<BackwardAccount> account);

  // The gradient for each edge that is wanted. `values` has the inputs of the backward, and loses them.
  std::vector<at::Tensor> run(std::vector<c10::IValue>& values, SymbolValues symbols,
                              const std::vector<bool>& wanted) const;

  // For all the edges. Null if it computes nothing.
  const Stretch* backward() const;

  const std::shared_ptr<const ir::Segment> segment;
  const std::shared_ptr<BackwardAccount> account;

 private:
  struct Variant;
  std::shared_ptr<const Variant> variant_for(const std::vector<bool>& wanted, SymbolValues symbols) const;

  std::shared_ptr<const Variant> whole_;
  mutable std::mutex mutex_;
  mutable std::map<std::vector<bool>, std::shared_ptr<const Variant>> partial_;
};

// Carries out the Record instructions of one run of a stretch, in their order.
class NodeMaker {
 public:
  NodeMaker(std::span<const std::shared_ptr<const CompiledSegment>> segments, Registers registers);
  ~NodeMaker();
  NodeMaker(const NodeMaker&) = delete;
  NodeMaker& operator=(const NodeMaker&) = delete;

  void record(const ir::Instruction& instruction);

 private:
  struct Made;
  std::span<const std::shared_ptr<const CompiledSegment>> segments_;
  Registers registers_;
  std::vector<Made> nodes_;
};

}  // namespace torchtrace
