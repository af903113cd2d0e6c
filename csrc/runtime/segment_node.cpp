#include "runtime/segment_node.h"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

#include "infer/dataless.h"
#include "optimize/passes.h"
#include "runtime/redo.h"
#include "runtime/stretch.h"
#include "torch/profiler.h"
#include "torch/tensors.h"

namespace torchtrace {

// The backward for some of the edges.
struct CompiledSegment::Variant {
  Variant(const ir::Segment& segment, const std::vector<bool>& wanted) : function(segment.backward) {
    function.outputs.clear();
    for (std::size_t edge = 0; edge < wanted.size(); ++edge) {
      if (wanted[edge] && segment.edges[edge].gradient >= 0)
        function.outputs.push_back(segment.edges[edge].gradient);
    }
    optimize(function);
    std::vector<ir::ValueId> dying = function.inputs;
    std::erase_if(dying, [&](ir::ValueId id) { return std::ranges::count(function.outputs, id) > 0; });
    if (!function.instructions.empty())
      stretch.emplace(function, function.instructions, find_escaping(function), dying, StretchOptions());
  }

  ir::Function function;
  std::optional<Stretch> stretch;
  std::vector<Condition> conditions;  // beyond the plan's
};

CompiledSegment::CompiledSegment(std::shared_ptr<const ir::Segment> source,
                                 std::shared_ptr<BackwardAccount> account)
    : segment(std::move(source)),
      account(std::move(account)),
      whole_(std::make_shared<Variant>(*segment, std::vector(segment->edges.size(), true))) {}

const Stretch* CompiledSegment::backward() const { return whole_->stretch ? &*whole_->stretch : nullptr; }

std::shared_ptr<const CompiledSegment::Variant> CompiledSegment::variant_for(const std::vector<bool>& wanted,
                                                                             SymbolValues symbols) const {
  constexpr std::size_t kMostVariants = 8;
  if (std::ranges::count(wanted, false) == 0) return whole_;
  const std::scoped_lock lock(mutex_);
  if (!partial_.contains(wanted) && partial_.size() < kMostVariants) {
    const Assumptions assumed;
    const auto variant = std::make_shared<Variant>(*segment, wanted);
    variant->conditions = assumed.conditions;
    partial_[wanted] = variant;
  }
  const auto found = partial_.find(wanted);
  const auto holds = [&](const Condition& each) { return each.holds_at(symbols); };
  return found != partial_.end() && std::ranges::all_of(found->second->conditions, holds) ? found->second
                                                                                          : whole_;
}

std::vector<at::Tensor> CompiledSegment::run(std::vector<c10::IValue>& values, SymbolValues symbols,
                                             const std::vector<bool>& wanted) const {
  const std::shared_ptr<const Variant> variant = variant_for(wanted, symbols);
  if (variant->stretch) {
    NodeId running = -1;
    const auto on_start = [] {};
    const auto on_misprediction = [&](const std::string& /*what*/, bool /*has_had_effect*/) {
      account->fallback = "a kernel of its backward pass gave another layout than planned";
    };
    const StretchResult result =
        variant->stretch->run({values.data(), symbols, nullptr, &running}, {on_start, on_misprediction});
    TORCH_CHECK(result.obstacle == Obstacle::None, "a tensor that ", segment->name,
                " has saved lacks its memory");
    account->kernels_run += result.kernels;
  }
  std::vector<at::Tensor> gradients(wanted.size());
  for (std::size_t edge = 0; edge < wanted.size(); ++edge) {
    const ir::ValueId id = segment->edges[edge].gradient;
    if (wanted[edge] && id >= 0) gradients[edge] = values[id].toTensor();
  }
  return gradients;
}

namespace {

namespace autograd = torch::autograd;

class SegmentNode final : public autograd::Node {
 public:
  SegmentNode(std::shared_ptr<const CompiledSegment> compiled, autograd::edge_list edges,
              SymbolValues symbols)
      : autograd::Node(std::move(edges)),
        compiled_(std::move(compiled)),
        segment_(*compiled_->segment),
        symbols_(symbols.begin(), symbols.end()),
        is_freed_(segment_.savers.size()) {}

  std::string name() const override { return segment_.name; }

  void save(const c10::IValue& value, bool is_direct) {
    numbers_.push_back(value.isTensor() ? c10::IValue() : value);
    if (!value.isTensor()) return void(tensors_.emplace_back());
    const at::Tensor& tensor = value.toTensor();
    const bool is_output = is_direct && autograd::impl::grad_fn_unsafe(tensor) == this;
    tensors_.emplace_back(is_direct ? tensor : tensor.tensor_data(), is_output);
  }

  void will_release_variables() override { is_last_pass_ = true; }

  autograd::variable_list apply(autograd::variable_list&& given) override {
    const GraphTimer timer(compiled_->account->seconds);
    autograd::variable_list tangents = std::move(given);
    std::vector<bool> wanted(num_outputs());
    for (std::size_t edge = 0; edge < wanted.size(); ++edge) wanted[edge] = task_should_compute_output(edge);
    std::vector<c10::IValue> saved = unpack(wanted);
    if (std::ranges::none_of(tangents, &at::Tensor::defined)) return autograd::variable_list(wanted.size());
    for (std::size_t i = 0; i < saved.size(); ++i) {
      if (saved[i].isTensor()) saved[i] = laid_out(saved[i].toTensor(), segment_.saved[i].input);
    }
    ++compiled_->account->passes;
    if (const char* reason = reason_to_redo(tangents)) {
      ++compiled_->account->redone;
      compiled_->account->fallback = reason;
      return redo_backward(segment_, *this, saved, symbols_, tangents, wanted);
    }
    std::vector<c10::IValue> values(segment_.backward.values.size());
    for (std::size_t i = 0; i < saved.size(); ++i) values[segment_.saved[i].input] = std::move(saved[i]);
    for (std::size_t slot = 0; slot < tangents.size(); ++slot) {
      const ir::ValueId id = segment_.slots[slot].tangent;
      if (id >= 0) values[id] = laid_out(std::exchange(tangents[slot], {}), id);
    }
    return compiled_->run(values, symbols_, wanted);
  }

 private:
  // A pass that keeps no graph frees what it needs, as the nodes of eager would one by one.
  std::vector<c10::IValue> unpack(const std::vector<bool>& wanted) {
    const std::scoped_lock lock(mutex_);
    const bool frees = is_last_pass_.exchange(false);
    TORCH_CHECK(!segment_.is_spent, autograd::ERR_BACKWARD_TWICE);
    std::vector<bool> is_freed = is_freed_;
    for (std::size_t saver = 0; saver < is_freed.size(); ++saver) {
      bool is_needed = false;
      for (std::size_t edge = 0; edge < wanted.size() && !is_needed; ++edge)
        is_needed = wanted[edge] && segment_.savers[saver][edge];
      TORCH_CHECK(!(is_needed && is_freed[saver]), autograd::ERR_BACKWARD_TWICE);
      if (is_needed && frees) is_freed[saver] = true;
    }
    std::vector<c10::IValue> saved = numbers_;
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      if (saved[i].isNone()) saved[i] = tensors_[i].unpack(getptr());
    }
    is_freed_ = std::move(is_freed);
    if (std::ranges::count(is_freed_, false) == 0) tensors_.clear();
    return saved;
  }

  at::Tensor laid_out(const at::Tensor& tensor, ir::ValueId input) const {
    const TensorMeta& meta = segment_.backward.meta(input);
    if (has_layout(tensor, meta, symbols_)) return tensor;
    const c10::NoGradGuard no_history;
    const TensorMeta bound = bound_meta(meta, symbols_);
    return at::empty_strided(bound.sizes, bound.strides, tensor.options()).copy_(tensor);
  }

  const char* reason_to_redo(const autograd::variable_list& tangents) const {
    const Modes modes = current_modes();
    if (modes.grad_enabled) return "a backward pass through it creates a graph";
    if (modes.intercepted || is_autocasting(modes)) return "a backward pass through it runs under a mode";
    for (std::size_t slot = 0; slot < tangents.size(); ++slot) {
      const ir::ValueId id = segment_.slots[slot].tangent;
      if (id >= 0 &&
          !(tangents[slot].defined() && holds_such_elements(tangents[slot], segment_.backward.meta(id))))
        return "a backward pass through it lacks a gradient, or has an unusual one";
    }
    return nullptr;
  }

  std::shared_ptr<const CompiledSegment> compiled_;
  const ir::Segment& segment_;
  std::vector<std::int64_t> symbols_;
  std::vector<autograd::SavedVariable> tensors_;  // for each that is saved, until all are freed
  std::vector<c10::IValue> numbers_;              // likewise; None for a tensor
  std::vector<bool> is_freed_;                    // for each saver
  std::atomic<bool> is_last_pass_ = false;
};

}  // namespace

struct NodeMaker::Made {
  NodePointer node;
};

NodeMaker::NodeMaker(std::span<const std::shared_ptr<const CompiledSegment>> segments, Registers registers)
    : segments_(segments), registers_(registers) {}

NodeMaker::~NodeMaker() = default;

void NodeMaker::record(const ir::Instruction& instruction) {
  const ir::Segment& segment = *instruction.segment;
  const auto operand = [&](int position) -> const c10::IValue& {
    return registers_.values[instruction.operands[position]];
  };
  autograd::edge_list edges;
  edges.reserve(segment.edges.size());
  for (const ir::Segment::Edge& edge : segment.edges) {
    if (edge.operand < 0) {
      edges.emplace_back(nodes_[edge.segment].node, edge.slot);
      continue;
    }
    // The engine runs newer nodes first, so with one for each, the leaves' hooks are called in eager's order.
    const at::Tensor& tensor = operand(edge.operand).toTensor();
    edges.push_back(autograd::impl::gradient_edge(tensor));
    if (tensor.is_leaf() && !segment.is_spent) edges.back() = passage_to(std::move(edges.back()), tensor);
  }
  const auto node = make_node<SegmentNode>(segments_[nodes_.size()], std::move(edges), registers_.symbols);
  for (const ir::Segment::Slot& slot : segment.slots) {
    const at::Tensor result =
        slot.operand >= 0 ? operand(slot.operand).toTensor()
                          : make_dataless(bound_meta(segment.forward.meta(slot.result), registers_.symbols));
    const std::uint32_t number = node->add_input_metadata(result);
    if (slot.operand >= 0) autograd::impl::set_gradient_edge(result, {node, number});
  }
  for (const ir::Segment::Saved& saved : segment.saved) node->save(operand(saved.operand), saved.is_direct);
  nodes_.push_back({node});
}

}  // namespace torchtrace
