// While a Probe lives, this thread's torch calls are simulated on dataless tensors and recorded.
#pragma once

#include <ATen/record_function.h>

#include <optional>
#include <span>

#include "infer/inference.h"
#include "infer/lowering.h"
#include "infer/recorder.h"
#include "infer/simulator.h"
#include "torch/tensors.h"

namespace torchtrace {

// Takes the place of the kernels, at the dispatch key that is otherwise a probe's.
class KernelHandler {
 public:
  virtual ~KernelHandler() = default;
  // Pushes the results.
  virtual void handle(OperatorCall call, Stack& stack) = 0;

  // While it lives, the handler gets this thread's calls. Needs Probe::is_available().
  class Scope {
   public:
    explicit Scope(KernelHandler& handler);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    KernelHandler* outer_;
    c10::impl::ForceDispatchKeyGuard outer_keys_;
  };
};

class Probe {
 public:
  // In a derivative, nobody sees the layouts on the way, and autograd hands the operands out anew.
  enum class Subject : std::uint8_t { Call, Derivative };

  Probe(std::span<const at::Tensor> operands, bool has_symbols, Subject subject = Subject::Call);
  ~Probe();
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;

  // False if another library handles the dispatch keys that a probe needs.
  static bool is_available();

  // Kept here since Python code between the operator and us may have swallowed the exception.
  const std::optional<Refusal>& refusal() const { return refusal_; }
  const Simulator::Findings& findings() const { return simulator_.findings(); }
  bool reached_kernels() const { return reached_kernels_; }
  // Whether an operator that was called directly can fail for some values or storage offsets.
  bool checks_data() const { return checks_data_; }
  // False if the answer may change: a custom operator can be redefined, and "xpu" can come to mean another.
  bool is_repeatable() const { return is_repeatable_; }
  bool has_warned() const { return has_warned_; }
  bool changed_modes() const { return current_modes() != modes_; }

  std::optional<Lowering> lower(std::span<const at::Tensor> operands, std::span<const at::Tensor> results);
  std::optional<ir::Function> kernels(std::span<const at::Tensor> operands,
                                      std::span<const at::Tensor> results) {
    return decomposed_.finish(operands, results);
  }

 private:
  static void on_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);
  static void on_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);
  Stack handle_call(OperatorCall call, c10::DispatchKeySet keys);
  Stack carry_out(const OperatorCall& call, c10::DispatchKeySet keys);
  Stack record_kernel(const OperatorCall& call, c10::function_ref<Stack()> run);
  Stack handle_kernel(const OperatorCall& call);
  template <typename Run>
  Stack watching_for_failure(Run run);

  Simulator simulator_;
  Recorder as_called_;
  Recorder decomposed_;
  std::optional<Refusal> refusal_;
  bool has_symbols_;
  Subject subject_;
  bool is_within_call_ = false;
  bool is_within_kernel_ = false;
  bool is_within_whole_ = false;  // an operator that is recorded as if it were a kernel
  bool reached_kernels_ = false;
  bool checks_data_ = false;
  bool may_warn_ = false;  // the kernel in hand
  bool has_warned_ = false;
  bool caches_casts_ = false;
  bool names_dtype_ = false;  // the outermost call does, so a cast within it may be its own
  bool is_repeatable_ = true;

  Probe* outer_;
  Modes outer_modes_;
  Modes modes_;
  c10::DispatchKeySet excluded_keys_;
  bool were_hooks_off_;
  bool was_engine_threaded_ = false;
  c10::impl::ForceDispatchKeyGuard outer_keys_;
  at::DisableRecordFunctionGuard no_profiling_;
};

}  // namespace torchtrace
