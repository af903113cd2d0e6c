#include "infer/derivative.h"

#include <ATen/ops/empty_strided.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <unordered_map>

#include "infer/dataless.h"
#include "infer/probe.h"
#include "log/log.h"
#include "python/without_gil.h"
#include "torch/autograd_nodes.h"
#include "torch/layout.h"
#include "torch/leaves.h"
#include "torch/symbolic.h"

namespace torchtrace {
namespace {

namespace autograd = torch::autograd;
using Kind = ir::Parameter::Kind;
using Tensors = std::vector<at::Tensor>;

TensorMeta without_history(TensorMeta meta) {
  meta.requires_grad = false;
  meta.is_leaf = true;
  return meta;
}

bool any_has_symbols(const Tensors& tensors) {
  return std::ranges::any_of(tensors,
                             [](const at::Tensor& each) { return each.defined() && has_symbols(each); });
}

// Its operands' metadata follows from the call, which is part of one memoised recording.
struct Question {
  std::shared_ptr<const ir::Call> call;  // null for a chore
  int variant;
  std::vector<bool> wanted;
  std::vector<std::optional<TensorMeta>> metas;

  bool operator==(const Question&) const = default;
  struct Hash {
    std::size_t operator()(const Question& question) const {
      std::size_t hash = c10::get_hash(question.call.get(), question.variant);
      for (const auto& meta : question.metas)
        hash = c10::hash_combine(hash, meta ? c10::get_hash(meta->sizes) : 0);
      return hash;
    }
  };
};

// Guarded by the GIL.
auto& derivatives() {
  static auto* const answers =
      new std::unordered_map<Question, std::shared_ptr<const Derivative>, Question::Hash>;
  return *answers;
}

// As an equation does that says more than that two sizes are equal.
bool fixes_sizes(const Condition& condition) {
  if (condition.relation != Condition::Relation::Zero) return false;
  const std::size_t count = std::ranges::max(symbols_in(condition.size)) + 1;
  return !condition.holds_at(std::vector<std::int64_t>(count, 2)) ||
         !condition.holds_at(std::vector<std::int64_t>(count, 4));
}

// Null where `study` gives nothing or throws.
std::shared_ptr<const Derivative> answer(const Question& question,
                                         c10::function_ref<std::optional<Derivative>()> study) {
  constexpr std::size_t kCapacity = 1 << 13;
  if (const auto found = derivatives().find(question); found != derivatives().end()) return found->second;

  const Assumptions assumed;
  const c10::impl::ExcludeDispatchKeyGuard casts_are_explicit(c10::autocast_dispatch_keyset);
  std::optional<Derivative> derivative;
  std::string obstacle = "its derivative is more than a few kernels";
  try {
    derivative = study();
  } catch (const Refused& refused) {
    obstacle = refused.what();
  } catch (const c10::Error& error) {
    obstacle = error.msg();
  } catch (const std::exception&) {  // from Python, which a tensor with symbols asks for its plain sizes
    obstacle = "its derivative would need a plan for each size";
  }
  if (derivative && std::ranges::any_of(assumed.conditions, fixes_sizes)) {
    obstacle = "its derivative would need a plan for each size";
    derivative.reset();
  }
  if (!derivative && question.call) {
    const std::string name = c10::toString(question.call->op.operator_name());
    log::write(log::Topic::Fallbacks, name + " is left to autograd, since " + obstacle,
               {{"operator", name}, {"reason", obstacle}});
  }
  if (derivative) derivative->conditions = assumed.conditions;
  if (derivatives().size() >= kCapacity) derivatives().clear();
  return derivatives()[question] =
             derivative ? std::make_shared<Derivative>(*std::move(derivative)) : nullptr;
}

// The kernels that `compute` calls. It returns the outputs.
std::optional<Derivative> record(const Tensors& inputs, c10::function_ref<Tensors()> compute) {
  Probe probe(inputs, any_has_symbols(inputs), Probe::Subject::Derivative);
  Tensors outputs = compute();
  Derivative derivative;
  int count = 0;
  for (const at::Tensor& output : outputs) derivative.gradients.push_back(output.defined() ? count++ : -1);
  std::erase_if(outputs, [](const at::Tensor& output) { return !output.defined(); });
  std::optional<ir::Function> function = probe.kernels(inputs, outputs);
  if (!function || probe.refusal() || probe.has_warned() || probe.findings().effects.is_random)
    return std::nullopt;

  derivative.uses.resize(inputs.size());
  const auto use = [&](ir::ValueId id) {
    if (id < std::ssize(inputs)) derivative.uses[id] = true;
  };
  const auto is_number = [](const ir::Parameter& each) { return is_given(each.constant); };
  for (ir::Instruction& instruction : function->instructions) {
    instruction.has_effect = false;  // the operation itself has checked its indices
    std::ranges::for_each(instruction.operands, use);
    derivative.saves |= std::ranges::any_of(instruction.call->parameters, is_number);
  }
  std::ranges::for_each(function->outputs, use);
  derivative.function = *std::move(function);
  return derivative;
}

c10::IValue symbolic_argument(const ir::Parameter& parameter, const at::Tensor*& next) {
  if (parameter.kind == Kind::Size) return to_symint(parameter.size);
  if (parameter.kind == Kind::Operand || parameter.kind == Kind::WrappedNumber) return *next++;
  if (parameter.kind != Kind::List) return parameter.constant;
  const bool has_sizes = parameter.operand_count() == 0;
  c10::impl::GenericList list(has_sizes ? c10::SymIntType::get() : parameter.constant.toList().elementType());
  for (const ir::Parameter& item : parameter.items) list.push_back(symbolic_argument(item, next));
  return list;
}

class Study {
 public:
  Study(const ir::Function& function, const ir::Instruction& instruction, const DerivativeRequest& request)
      : function_(function), instruction_(instruction), request_(request) {}

  std::optional<Derivative> run() {
    if (!make_operands() || !call_operator()) return std::nullopt;
    Derivative derivative;
    if (node_ != nullptr) {
      std::optional<Derivative> recorded = run_engine();
      if (!recorded) return std::nullopt;
      derivative = *std::move(recorded);
      derivative.name = node_->name();
    }
    for (const at::Tensor& slot : slots_)
      derivative.has_history.push_back(slot.defined() && slot.requires_grad());
    return derivative;
  }

 private:
  // A number is followed as the tensor that wraps it. As a Scalar it would be lost in the node.
  bool make_operands() {
    auto numbers =
        std::ranges::count(instruction_.call->parameters, Kind::WrappedNumber, &ir::Parameter::kind);
    for (std::size_t i = 0; i < instruction_.operands.size(); ++i) {
      const ir::Value& value = function_.values[instruction_.operands[i]];
      if (value.is_number) {
        inputs_.push_back(ir::wrapped_number(ir::example_number(value)));
        --numbers;
        continue;
      }
      const at::Tensor& operand = inputs_.emplace_back(make_dataless(without_history(*value.meta)));
      if (request_.wanted[i])
        autograd::impl::set_gradient_edge(operand, edges_.emplace_back(passage_to({}, operand)));
    }
    return numbers == 0;
  }

  // False unless it makes at most one node, straight on its operands.
  bool call_operator() {
    const c10::AutoGradMode records(true);
    Stack stack;
    const at::Tensor* next = inputs_.data();
    for (const ir::Parameter& parameter : instruction_.call->parameters)
      stack.push_back(symbolic_argument(parameter, next));
    {
      const Probe probe({}, any_has_symbols(inputs_));
      instruction_.call->op.callBoxed(stack);
    }
    ir::pop_results(stack, [&](const c10::IValue& result) { slots_.push_back(result.toTensor()); });
    if (slots_.size() != slots_of(instruction_).size()) return false;
    for (std::size_t i = 0; i < instruction_.results.size(); ++i)
      inputs_.push_back(instruction_.results[i] >= 0 ? slots_[i] : at::Tensor());

    for (const at::Tensor& slot : slots_) {
      if (!slot.defined() || !slot.requires_grad()) continue;
      if (node_ != nullptr && node_ != slot.grad_fn().get()) return false;
      node_ = slot.grad_fn().get();
      const auto is_operand = [&](const autograd::Edge& edge) {
        return !edge.is_valid() || std::ranges::count(edges_, edge) > 0;
      };
      if (node_ == nullptr || !std::ranges::all_of(node_->next_edges(), is_operand)) return false;
    }
    return true;
  }

  at::Tensor make_tangent(std::size_t slot) const {
    if (!slots_[slot].defined() || !slots_[slot].requires_grad()) return {};
    const TensorMeta usual = meta_of_gradient(function_.meta(slots_of(instruction_)[slot]));
    const TensorMeta* meta = request_.tangents.empty() ? &usual : request_.tangents[slot];
    return meta != nullptr ? make_dataless(without_history(*meta)) : at::Tensor();
  }

  std::optional<Derivative> run_engine() {
    const std::size_t first_tangent = inputs_.size();
    autograd::edge_list roots;
    Tensors tangents;
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      if (!inputs_.emplace_back(make_tangent(slot)).defined()) continue;
      roots.push_back(autograd::impl::gradient_edge(slots_[slot]));
      tangents.push_back(inputs_.back());
    }
    const c10::AutoGradMode mode(request_.creates_graph);
    std::optional<Derivative> derivative = record(inputs_, [&] {
      const WithoutGil released;
      const Tensors found = autograd::Engine::get_default_engine().execute(
          roots, tangents, /*keep_graph=*/true, request_.creates_graph, /*accumulate_grad=*/false, edges_);
      Tensors gradients;
      auto next = found.begin();
      for (const bool is_wanted : request_.wanted) gradients.push_back(is_wanted ? *next++ : at::Tensor());
      return gradients;
    });
    for (std::size_t input = 0; derivative && input < first_tangent; ++input)
      derivative->saves |= derivative->uses[input];
    return derivative;
  }

  const ir::Function& function_;
  const ir::Instruction& instruction_;
  const DerivativeRequest& request_;
  Tensors inputs_;  // of the derivative; undefined where there is none
  Tensors slots_;
  autograd::edge_list edges_;  // of the wanted operands
  autograd::Node* node_ = nullptr;
};

at::Tensor do_chore(Chore chore, const at::Tensor& first, const at::Tensor& second) {
  const auto blank = [&] {
    return at::empty_strided_symint(second.sym_sizes(), second.sym_strides(), second.options());
  };
  switch (chore) {
    case Chore::Sum: return first.add(second);
    case Chore::AddTo: return first.add_(second);
    case Chore::Zeros: return blank().zero_();
    case Chore::Detach: return first.detach();
    case Chore::Copy: break;
  }
  const TensorMeta layout = plain_meta(second);
  const bool is_contiguous = layout.all_strides() == contiguous_strides(layout.all_sizes());
  return is_contiguous ? first.clone(c10::MemoryFormat::Contiguous) : blank().copy_(first);
}

}  // namespace

void clear_derivatives() { derivatives().clear(); }

ir::ValueIds slots_of(const ir::Instruction& instruction) {
  const bool is_store = instruction.kind == ir::Instruction::Kind::Store;
  return is_store ? ir::ValueIds{instruction.operands[0]} : instruction.results;
}

std::shared_ptr<const Derivative> derive(const ir::Function& function, const ir::Instruction& instruction,
                                         const DerivativeRequest& request) {
  Question question = {instruction.call, request.creates_graph ? 1 : 0, request.wanted};
  for (const TensorMeta* tangent : request.tangents)
    question.metas.push_back(tangent != nullptr ? std::optional(without_history(*tangent)) : std::nullopt);
  return answer(question, [&] { return Study(function, instruction, request).run(); });
}

std::shared_ptr<const Derivative> record_chore(Chore chore, const TensorMeta& first,
                                               const TensorMeta& second) {
  const Question question = {
      nullptr, static_cast<int>(chore), {}, {without_history(first), without_history(second)}};
  return answer(question, [&] {
    const Tensors inputs = {make_dataless(without_history(first)), make_dataless(without_history(second))};
    return record(inputs, [&] { return Tensors{do_chore(chore, inputs[0], inputs[1])}; });
  });
}

}  // namespace torchtrace
