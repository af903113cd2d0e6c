#include "runtime/executor.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>
#include <cfenv>

#include "ir/text.h"
#include "log/log.h"
#include "python/objects.h"
#include "python/package.h"
#include "runtime/run.h"
#include "runtime/stages.h"

namespace torchtrace {
namespace {

// One plan serves all sizes. Others are for other dtypes, layouts or modes, and for the few operators that
// fix a size, so the least recently used can be made again.
constexpr std::size_t kPlansKept = 32;

using SymbolArray = c10::SmallVector<std::int64_t, 16>;

// A plan's constants must not depend on whether denormal numbers were being flushed when it was made.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&before_); }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

 private:
  std::fenv_t before_{};
};

bool admits(const Plan& plan, const Modes& modes, std::span<PyObject* const> arguments,
            SymbolArray& symbols) {
  symbols.resize(plan.signature.symbols().all().size());
  return plan.modes == modes && plan.admits(arguments, symbols);
}

}  // namespace

void thaw(PyObject* weight) {
  if (is_plain_tensor(weight)) FrozenWeights::forget(unwrap(weight));
}

Executor::Executor(Script script, std::span<PyObject* const> examples, std::string name,
                   NativeOptions options)
    : script_(std::move(script)),
      name_(std::move(name)),
      uses_cuda_graphs_(options.uses_cuda_graphs),
      frozen_(options.freezes_weights ? FrozenWeights::share() : nullptr),
      stages_(Stages::of(script_, name_, options)),
      backward_(std::make_shared<BackwardAccount>()) {
  check_count(examples.size());
  if (stages_) return;
  account_.python_operations = script_.graph.operation_count();
  const std::shared_ptr<const Plan> plan = current_modes().intercepted ? nullptr : add_plan(examples);
  if (!plan) return;
  account_.python_operations = plan->lowered.python_operations;
  account_.fused_operations = plan->fused_operations;
  account_.kernels = plan->kernels;
}

Ref Executor::run(std::span<PyObject* const> arguments) {
  check_count(arguments.size());
  if (stages_) return stages_->run(script_, arguments);
  const Modes modes = current_modes();
  SymbolArray symbols;
  if (backward_->fallback != nullptr) note({Fallback::Cause::Program, backward_->fallback.exchange(nullptr)});
  const auto found = std::ranges::find_if(plans_, [&, wanted = differentiates()](const auto& plan) {
    return plan->differentiates == wanted && admits(*plan, modes, arguments, symbols);
  });
  // Our own reference, since another thread may drop the plan while this one runs it.
  std::shared_ptr<const Plan> plan = found != plans_.end() ? *found : nullptr;
  if (plan) {
    std::rotate(plans_.begin(), found, found + 1);
  } else if (!modes.intercepted && fault_.empty()) {
    plan = add_plan(arguments);
    if (plan) admits(*plan, modes, arguments, symbols);
  }
  if (!plan)
    return run_in_python(arguments, fault_.empty() ? "a mode or a transform intercepts operations" : fault_);
  if (plan->assumed_kernels.is_any_replaced())
    return run_in_python(arguments, "the kernel of an operator has been replaced");
  RunResult result = run_plan(script_, *plan, arguments, symbols, frozen_.get());
  account_.kernels_run += result.kernels_run;
  account_.replays += result.replays;
  if (result.fallback) note(*result.fallback);
  return std::move(result.value);
}

Ref Executor::run_in_python(std::span<PyObject* const> arguments, const std::string& reason) {
  note({Fallback::Cause::Program, reason});
  return script_.interpret(arguments);
}

Executor::Account Executor::account() const {
  Account account = stages_ ? stages_->account() : account_;
  account.kernels_run += backward_->kernels_run;
  account.backward_seconds += backward_->seconds;
  return account;
}

// Hooks on saved tensors, and the search for anomalies, are to see each of eager's own nodes.
bool Executor::differentiates() const {
  return !backward_->is_mostly_redone() && !at::SavedTensorDefaultHooks::get_hooks() &&
         !torch::autograd::AnomalyMode::is_enabled();
}

int Executor::traverse(visitproc visit, void* arg) const {
  Py_VISIT(script_.owner.get());
  for (const Node& node : script_.graph.nodes()) {
    if (const int status = traverse_node(node, visit, arg)) return status;
  }
  return stages_ ? stages_->traverse(visit, arg) : 0;
}

std::string Executor::text() const {
  if (stages_) return stages_->text();
  if (plans_.empty()) return "";
  const ir::Function& function = plans_[0]->lowered.function;
  std::string text = to_string(function);
  for (const ir::Instruction& instruction : function.instructions) {
    if (instruction.segment && !instruction.segment->is_spent)
      text += "\n" + instruction.segment->name + ":\n" + to_string(instruction.segment->backward);
  }
  return text;
}

std::vector<Launch> Executor::launches() const {
  if (stages_) return stages_->launches(script_);
  return plans_.empty() ? std::vector<Launch>() : launches_of(*plans_[0], script_.graph);
}

void Executor::check_count(std::size_t given) const {
  if (given == script_.inputs.size()) return;
  throw_python(PyExc_TypeError, "the graph takes " + std::to_string(script_.inputs.size()) + " inputs but " +
                                    std::to_string(given) + " were given");
}

std::shared_ptr<const Plan> Executor::add_plan(std::span<PyObject* const> arguments) {
  std::shared_ptr<const Plan> plan;
  try {
    const DefaultArithmetic exact;
    Signature signature(script_, arguments, plans_.empty() ? nullptr : &plans_[0]->signature);
    const LoweringOptions options = {has_met_overlap_ ? Stores::OnlyToOwn : Stores::Anywhere,
                                     differentiates()};
    plan = std::make_shared<const Plan>(script_, std::move(signature), options,
                                        StretchOptions{uses_cuda_graphs_, backward_});
    if (SymbolArray symbols; !admits(*plan, plan->modes, arguments, symbols))
      throw std::logic_error("a plan doesn't admit the inputs that it was made for");
  } catch (const PythonError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    const auto* from_library = dynamic_cast<const c10::Error*>(&error);
    note({Fallback::Cause::Fault,
          "planning failed: " + (from_library != nullptr ? from_library->msg() : error.what())});
    return nullptr;
  }
  ++account_.plans;
  const std::shared_ptr<const Plan> dropped = plans_.size() == kPlansKept ? plans_.back() : nullptr;
  if (dropped) plans_.pop_back();
  plans_.insert(plans_.begin(), plan);
  return plan;
}

void Executor::note(const Fallback& fallback) {
  if (account_.fallbacks[fallback.reason]++ == 0) {
    log::write(log::Topic::Fallbacks, name_ + " runs through Python, since " + fallback.reason,
               {{"stub", name_}, {"reason", fallback.reason}});
  }
  if (fallback.cause == Fallback::Cause::Program) return;
  const auto dropped = std::exchange(plans_, {});
  has_met_overlap_ |= fallback.cause == Fallback::Cause::Overlap;
  if (fallback.cause != Fallback::Cause::Fault) return;
  fault_ = fallback.reason;
  call_python(package::report_internal_fault(), make_str(name_), make_str(fault_));
}

}  // namespace torchtrace
