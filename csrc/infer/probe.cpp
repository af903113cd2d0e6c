#include "infer/probe.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <utility>

#include "infer/composite_rules.h"
#include "infer/dataless.h"
#include "infer/lifting.h"
#include "infer/probe_keys.h"
#include "ops/replacement.h"
#include "torch/autocast.h"
#include "torch/leaves.h"
#include "torch/symbolic.h"

namespace torchtrace {
namespace {

thread_local Probe* active_probe = nullptr;
thread_local KernelHandler* active_handler = nullptr;

// Two switches for the whole process, which stay thrown while any thread probes. Guarded by the GIL.
class ProcessSwitches {
 public:
  void enter() {
    if (probes_++ > 0) return;
    // Otherwise a probe would use up the warnings that are given only once.
    warned_always_ = c10::WarningUtils::get_warnAlways();
    c10::WarningUtils::set_warnAlways(true);
    // A finalizer that ran in the middle of a probe would have its tensor operations simulated.
    collected_garbage_ = PyGC_Disable() != 0;
  }

  void leave() {
    if (--probes_ > 0) return;
    c10::WarningUtils::set_warnAlways(warned_always_);
    if (collected_garbage_) PyGC_Enable();
  }

 private:
  int probes_ = 0;
  bool warned_always_ = false;
  bool collected_garbage_ = false;
};

ProcessSwitches process_switches;

// A kernel warns again when it really runs.
struct NoteWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override { has_any = true; }
  bool has_any = false;
};

Probe& current_probe() {
  // The autograd engine's threads inherit the dispatch keys of the thread that calls backward().
  if (active_probe == nullptr) throw Refused(Refusal::Kind::Unsupported, "it computes on another thread");
  return *active_probe;
}

OperatorCall pop_call(const c10::OperatorHandle& op, Stack& stack) {
  const auto first = stack.end() - std::ssize(op.schema().arguments());
  Stack args(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
  stack.erase(first, stack.end());
  return {op, facts_of(op), std::move(args)};
}

void push_results(Stack results, Stack& stack) {
  stack.insert(stack.end(), std::make_move_iterator(results.begin()), std::make_move_iterator(results.end()));
}

// Modes has only CUDA's current device.
bool names_current_device(const OperatorCall& call) {
  return std::ranges::any_of(call.args, [](const c10::IValue& value) {
    if (!value.isDevice()) return false;
    const c10::Device device = value.toDevice();
    return !device.has_index() && !device.is_cpu() && !device.is_meta() && !device.is_cuda();
  });
}

// torch.tensor() announces the real tensor that it has filled, which may be written next. And a parameter
// that a function closes over must not become part of the probe's autograd graph.
Stack with_stand_ins(const OperatorCall& call) {
  return map_tensors(call.args, [&](const at::Tensor& tensor) {
    // What torch.func.vjp has saved outlives its transform, and is unwrapped further down.
    if (is_dataless(tensor) || tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) return tensor;
    const std::optional<TensorMeta> meta = describe(tensor);
    if (!meta) throw Refused(Refusal::Kind::Unsupported, "it uses an unusual tensor that was not passed in");
    return meta->requires_grad || call.facts->name == "lift_fresh" ? make_dataless(*meta) : tensor;
  });
}

// A binding passes a symbolic int for a tensor as this number, and hangs the symbol on its Python object.
void refuse_symbolic_numbers(const OperatorCall& call) {
  constexpr std::int64_t kPlaceholder = 7777777;
  for_each_tensor(call.args, [](const at::Tensor& tensor) {
    if (is_wrapped_number(tensor) && tensor.scalar_type() == c10::kLong && !is_dataless(tensor) &&
        *static_cast<const std::int64_t*>(tensor.const_data_ptr()) == kPlaceholder) {
      throw Refused(Refusal::Kind::Unsupported, "it computes with a size");
    }
  });
}

bool may_be_kept_whole(const OperatorCall& call) {
  return (call.facts->has(OperatorFacts::kKeptWhole) ||
          (call.facts->has(OperatorFacts::kWholeOnGpu) && call.device().is_cuda())) &&
         is_composite(call);
}

// For the two devices that have stretches.
std::optional<c10::DispatchKey> autocast_key_if_on(const OperatorCall& call) {
  const c10::DispatchKey key =
      call.device().is_cuda() ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
  return c10::impl::tls_is_dispatch_key_excluded(key) ? std::nullopt : std::optional(key);
}

// Autocast turns itself off while it makes its casts.
bool may_be_cached_cast(const OperatorCall& call) {
  if (call.facts->name != "_to_copy" || autocast_key_if_on(call)) return false;
  const at::Tensor& weight = call.tensor(0);
  return weight.requires_grad() && weight.is_leaf() && weight.scalar_type() == c10::kFloat;
}

// Of one that may be: a stretch can get it from the cache.
bool is_usual_cached_cast(const OperatorCall& call, c10::DispatchKeySet outer_excluded) {
  const at::Tensor& weight = call.tensor(0);
  const c10::IValue& dtype = *call.named("dtype");
  const c10::DispatchKey key =
      weight.is_cuda() ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
  return !outer_excluded.has(key) && is_trained_natively(plain_meta(weight)) &&
         call.device() == weight.device() && dtype.isInt() &&
         dtype.toScalarType() == at::autocast::get_autocast_dtype(weight.device().type());
}

bool is_cast_by_autocast(const OperatorCall& call) {
  const std::optional<c10::DispatchKey> key = autocast_key_if_on(call);
  return key && call.op.hasKernelForDispatchKey(*key);
}

// Sets a flag for as long as it lives.
class Raised {
 public:
  explicit Raised(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  ~Raised() { flag_ = before_; }
  Raised(const Raised&) = delete;
  Raised& operator=(const Raised&) = delete;

 private:
  bool& flag_;
  bool before_;
};

}  // namespace

KernelHandler::Scope::Scope(KernelHandler& handler) : outer_(std::exchange(active_handler, &handler)) {
  c10::impl::tls_set_dispatch_key_included(kBelowAutograd, true);
  c10::impl::tls_set_dispatch_key_excluded(kBelowAutograd, false);
}

KernelHandler::Scope::~Scope() { active_handler = outer_; }

bool Probe::is_available() {
  static const bool registered = [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kAboveAutograd) ||
        dispatcher.hasBackendFallbackForDispatchKey(kBelowAutograd)) {
      return false;
    }
    // Never removed: the dispatcher may be destroyed first.
    static const auto* const registrations = new std::array{
        dispatcher.registerFallback(kAboveAutograd, c10::KernelFunction::makeFromBoxedFunction<&on_call>(),
                                    "torchtrace"),
        dispatcher.registerFallback(kBelowAutograd, c10::KernelFunction::makeFromBoxedFunction<&on_kernel>(),
                                    "torchtrace")};
    return registrations != nullptr;
  }();
  return registered;
}

Probe::Probe(std::span<const at::Tensor> operands, bool has_symbols, Subject subject)
    : as_called_(operands, /*is_above_autograd=*/true),
      decomposed_(operands, /*is_above_autograd=*/false),
      has_symbols_(has_symbols),
      subject_(subject),
      outer_(std::exchange(active_probe, this)),
      outer_modes_(current_modes()),
      // Activation checkpointing, for one, would count the tensors that the probe saves for backward.
      were_hooks_off_(at::SavedTensorDefaultHooks::set_tracing(true)) {
  process_switches.enter();
  // Autograd's engine has a thread for each GPU, where there is no probe.
  was_engine_threaded_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  caches_casts_ = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  c10::impl::tls_set_dispatch_key_included(kAboveAutograd, true);
  c10::impl::tls_set_dispatch_key_included(kBelowAutograd, true);
  modes_ = current_modes();
  excluded_keys_ = c10::impl::tls_local_dispatch_key_set().excluded_;

  if (subject == Subject::Derivative) decomposed_.accept_aliases_of(operands);
  // Lazy conjugation calls kernels of its own, which would then run twice.
  for (const at::Tensor& operand : operands) {
    if (operand.defined() && (operand.is_conj() || operand.is_neg())) decomposed_.give_up();
  }
}

Probe::~Probe() {
  restore_modes(outer_modes_);
  at::SavedTensorDefaultHooks::set_tracing(were_hooks_off_);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_engine_threaded_);
  process_switches.leave();
  active_probe = outer_;
}

void Probe::on_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  push_results(current_probe().handle_call(pop_call(op, *stack), keys), *stack);
}

void Probe::on_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
  if (active_probe == nullptr && active_handler != nullptr)
    return active_handler->handle(pop_call(op, *stack), *stack);
  push_results(current_probe().handle_kernel(pop_call(op, *stack)), *stack);
}

template <typename Run>
Stack Probe::watching_for_failure(Run run) {
  try {
    return run();
  } catch (const Refused& refused) {
    if (!refusal_) refusal_ = Refusal{refused.kind, refused.what()};
    throw;
  } catch (...) {
    as_called_.give_up();
    throw;
  }
}

Stack Probe::handle_call(OperatorCall call, c10::DispatchKeySet keys) {
  if (has_symbols_) refuse_symbolic_numbers(call);
  if (is_within_call_) return carry_out(call, keys);
  const OperatorFacts& facts = *call.facts;
  is_repeatable_ &= facts.is_aten && !names_current_device(call);
  if (!is_repeatable_) decomposed_.give_up();
  checks_data_ |= call.checks_data();
  names_dtype_ = call.named("dtype") != nullptr && !call.named("dtype")->isNone();
  const c10::DispatchKeySet skipped_keys = c10::impl::tls_local_dispatch_key_set().excluded_ - excluded_keys_;
  if (!facts.is_aten || c10::GradMode::is_enabled() != modes_.grad_enabled) as_called_.give_up();
  // Seldom do the calls within this one matter here.
  const bool follows_within =
      has_symbols_ || (facts.has(OperatorFacts::kWholeOnGpu) && is_cast_by_autocast(call));
  const c10::impl::ExcludeDispatchKeyGuard only_the_outermost(
      follows_within ? c10::DispatchKeySet() : c10::DispatchKeySet(kAboveAutograd));
  const Raised within(is_within_call_);

  return watching_for_failure([&] {
    // Refuse before autograd counts a write to somebody's real tensor, or gives it a new history.
    const auto refuse_if_real = [](const at::Tensor& tensor) {
      if (is_dataless(tensor)) return;
      throw Refused(Refusal::Kind::Unsupported, "it changes a tensor that was not passed in");
    };
    for (const int index : facts.written) for_each_tensor(call.args[index], refuse_if_real);
    if (call.op.hasTag(at::Tag::inplace_view)) for_each_tensor(call.args[0], refuse_if_real);

    // Following it would run its code, effects and all, once more than eager does.
    if (!facts.is_aten && is_composite(call) && is_written_in_python(call.op, call.device().type()))
      throw Refused(Refusal::Kind::Unsupported, "it is made of other operators by a Python function");

    as_called_.begin(call, skipped_keys);
    call.args = with_stand_ins(call);
    Stack results = carry_out(call, keys);
    as_called_.end(call, results);
    return results;
  });
}

Stack Probe::carry_out(const OperatorCall& call, c10::DispatchKeySet keys) {
  const auto redispatch = [&](const OperatorCall& which) {
    Stack stack = which.args;
    which.op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kAboveAutograd),
                             &stack);
    return stack;
  };
  if (!may_be_kept_whole(call)) return redispatch(call);
  // It comes by again once its operands are cast.
  if (is_cast_by_autocast(call)) return redispatch(call);
  const bool is_symbolic = has_symbols_ && has_symbols(call);
  if (std::optional<Stack> product = is_symbolic ? multiply_in_parts(call) : std::nullopt)
    return *std::move(product);
  if (std::optional<Stack> attended = attend_for_training(call)) return *std::move(attended);
  if (!(is_symbolic && call.facts->has(OperatorFacts::kKeptWhole)) && !has_composite_rule(call))
    return redispatch(call);
  if (autocast_key_if_on(call)) decomposed_.give_up();  // its parts are cast, unseen
  // cuDNN must see that the weights share a storage.
  if (call.device().is_cuda() && call.named("has_biases") != nullptr) decomposed_.give_up();
  return record_kernel(call, [&] {
    const Raised within(is_within_whole_);
    const c10::impl::ExcludeDispatchKeyGuard parts_unseen(kAboveAutograd);
    const auto simulate = [&](const OperatorCall& example) {
      if (!has_composite_rule(example)) return redispatch(example);
      simulator_.effects().is_random |= draws_random_numbers(example);
      return apply_composite_rule(example);
    };
    return is_symbolic ? lift(call, simulate) : simulate(call);
  });
}

Stack Probe::record_kernel(const OperatorCall& call, c10::function_ref<Stack()> run) {
  reached_kernels_ = true;
  if (is_within_whole_) return watching_for_failure(run);
  // A composite's next steps may have the strides that it saw built into them.
  // And a kernel that we know little of may call operators that autocast changes, as bilinear's does.
  const bool may_cast_within = autocast_key_if_on(call) && call.facts->sizes == nullptr &&
                               call.facts->form != OperatorFacts::Form::View;
  const bool is_cached_cast = is_autocasting(modes_) && caches_casts_ && may_be_cached_cast(call);
  if (may_cast_within || (findings().has_estimates && subject_ == Subject::Call) ||
      c10::GradMode::is_enabled() != modes_.grad_enabled ||
      (is_cached_cast && (names_dtype_ || !is_usual_cached_cast(call, excluded_keys_)))) {
    decomposed_.give_up();
  }
  decomposed_.begin(call, {}, is_cached_cast);
  Effects& effects = simulator_.effects();
  const Effects earlier = std::exchange(effects, {});
  may_warn_ = false;
  Stack results = watching_for_failure(run);
  const OperatorFacts& facts = *call.facts;
  const bool is_quiet =
      facts.form == OperatorFacts::Form::View ||
      (facts.is_known && !facts.has(OperatorFacts::kChecksData) && !may_warn_ && effects == Effects());
  effects.is_random |= earlier.is_random;
  effects.can_fail_on_data |= earlier.can_fail_on_data;
  decomposed_.end(call, results, !is_quiet);
  return results;
}

Stack Probe::handle_kernel(const OperatorCall& call) {
  // Where autograd is off, as in inference mode, composite operators get this far in one piece.
  if (is_composite(call)) return run_own_kernel(call);
  // Forward derivatives use one for each operand that has no tangent. Ordinary zeros give the same metadata.
  if (call.facts->name == "_efficientzerotensor") {
    decomposed_.give_up();
    const auto dtype = call.named("dtype")->toOptional<c10::ScalarType>().value_or(c10::kFloat);
    return {
        make_dataless(hints_of(sizes_in(call.args[0])), dtype, call.device(), c10::MemoryFormat::Contiguous)};
  }
  if (is_within_kernel_) return simulator_.run(call);
  return record_kernel(call, [&] {
    NoteWarnings noted;
    const c10::WarningUtils::WarningHandlerGuard silence(&noted);
    const c10::impl::ExcludeDispatchKeyGuard below(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView.add(kAboveAutograd));
    const Raised within(is_within_kernel_);
    Stack results = simulator_.run(call);
    may_warn_ |= noted.has_any;
    has_warned_ |= noted.has_any;
    return results;
  });
}

std::optional<Lowering> Probe::lower(std::span<const at::Tensor> operands,
                                     std::span<const at::Tensor> results) {
  std::optional<ir::Function> as_called = as_called_.finish(operands, results);
  if (!as_called) return std::nullopt;
  std::optional<ir::Function> decomposed = decomposed_.finish(operands, results);
  // With autograd's keys off, views and writes are not tracked, as they would be in a replay of the kernels.
  const bool is_one_factory =
      decomposed && decomposed->instructions.size() == 1 &&
      decomposed->instructions[0].call->facts->form == OperatorFacts::Form::Functional;
  for (const ir::Instruction& instruction : as_called->instructions) {
    const ir::Call& call = *instruction.call;
    if ((!call.skipped_keys.empty() && !is_one_factory) || call.op.schema().name() == "aten::requires_grad_")
      decomposed.reset();
  }
  return Lowering{*std::move(as_called), std::move(decomposed)};
}

}  // namespace torchtrace
