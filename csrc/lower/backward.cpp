#include "lower/backward.h"

#include <torch/library.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "lower/sweep.h"
#include "torch/layout.h"
#include "torch/leaves.h"

namespace torchtrace {
namespace {

class InlineBackward {
  using Source = Tape::Source;

 public:
  InlineBackward(Tape& tape, const BackwardCall& call, NodeId node, Stores stores)
      : tape_(tape),
        function_(tape.function),
        call_(call),
        stores_(stores),
        sweep_(
            tape, tape.function, [](ir::ValueId id) { return id; }, call.creates_graph),
        results_(call.inputs.size(), kPending) {
    sweep_.node = node;
  }

  // Throws NotDifferentiable.
  ir::ValueIds run() {
    const std::size_t position = function_.instructions.size();
    for (std::size_t i = 0; i < call_.inputs.size(); ++i) inputs_.emplace(source_of(call_.inputs[i]), i);
    const std::vector<int> entries = entries_to_run();
    for (std::size_t i = 0; i < call_.outputs.size(); ++i) send_tangent(call_.outputs[i], call_.tangents[i]);
    for (const int entry : entries) {
      std::vector<bool> wanted;
      for (const auto& source : tape_.entries()[entry].sources)
        wanted.push_back(source && is_needed(*source));
      sweep_.pass_through(entry, wanted);
      // At once, so that a gradient which is only added is soon freed.
      for (const auto& source : tape_.entries()[entry].sources) {
        if (source && source->is_outside() && first_users_[*source] == entry) finish(*source);
      }
    }
    for (const Source& source : inputs_ | std::views::keys) finish(source);
    if (!call_.retains) tape_.spend(entries);
    if (!tape_.follow(position)) throw NotDifferentiable();
    return results_;
  }

 private:
  static constexpr ir::ValueId kPending = -2;

  Source source_of(ir::ValueId id) const {
    const std::optional<Source> source = tape_.source_of(id);
    if (!source || (source->is_outside() && !function_.meta(id).is_leaf)) throw NotDifferentiable();
    return *source;
  }

  bool is_needed(const Source& source) const {
    return inputs_.contains(source) || (!source.is_outside() && leads_to_input_[source.entry]);
  }

  // The last first.
  std::vector<int> entries_to_run() {
    const std::vector<Tape::Entry>& all = tape_.entries();
    for (const Tape::Entry& entry : all) {
      leads_to_input_.push_back(std::ranges::any_of(
          entry.sources, [&](const auto& source) { return source && is_needed(*source); }));
    }
    std::vector<bool> is_reached(all.size());
    const auto reach = [&](const Source& source) {
      if (source.is_outside()) source_of(source.slot);
      if (!source.is_outside()) is_reached[source.entry] = true;
    };
    for (const ir::ValueId output : call_.outputs) reach(source_of(output));
    std::vector<int> entries;
    for (int index = static_cast<int>(all.size()) - 1; index >= 0; --index) {
      if (!is_reached[index]) continue;
      for (const auto& source : all[index].sources) {
        if (source) reach(*source);
        if (source) first_users_[*source] = index;
      }
      if (!leads_to_input_[index]) continue;
      if (all[index].is_spent && all[index].derivative->saves) throw NotDifferentiable();
      entries.push_back(index);
    }
    return entries;
  }

  // The engine would reduce or cast one that is not like its output.
  void send_tangent(ir::ValueId output, ir::ValueId tangent) {
    const TensorMeta& expected = function_.meta(output);
    const TensorMeta& given = function_.meta(tangent);
    if (given.all_sizes() != expected.all_sizes() || given.dtype != expected.dtype ||
        device_of(given) != device_of(expected) || given.is_conj || given.is_neg) {
      throw NotDifferentiable();
    }
    sweep_.send(source_of(output), tangent);
  }

  void finish(const Source& source) {
    const auto [first, end] = inputs_.equal_range(source);
    for (const std::size_t i : std::ranges::subrange(first, end) | std::views::values) {
      if (results_[i] != kPending) continue;
      const ir::ValueId gradient = sweep_.gradient_at(source);
      if (gradient < 0) throw NotDifferentiable();
      results_[i] = !call_.sums ? sweep_.unviewed(gradient)
                    : (*call_.sums)[i] >= 0
                        ? add_to((*call_.sums)[i], gradient)
                        : owned(gradient, meta_of_gradient(function_.meta(call_.inputs[i])));
    }
  }

  ir::ValueId add_to(ir::ValueId sum, ir::ValueId gradient) {
    const ir::ValueId root = position_of(function_, sum, tape_.first()).root;
    if ((root < tape_.first() && stores_ == Stores::OnlyToOwn) ||
        !has_distinct_elements(function_.meta(sum)) ||
        root == position_of(function_, gradient, tape_.first()).root) {
      throw NotDifferentiable();
    }
    sweep_.run(Chore::AddTo, sum, function_.meta(gradient), gradient);
    return -1;
  }

  // A leaf keeps its gradient as it is if that has the right layout, and nothing else has its memory.
  ir::ValueId owned(ir::ValueId gradient, const TensorMeta& layout) {
    const TensorMeta& meta = function_.meta(gradient);
    const ir::ValueId root = position_of(function_, gradient, tape_.first()).root;
    bool is_kept = root >= first_value_ &&
                   product_of(function_.meta(root).all_sizes()) == product_of(layout.all_sizes());
    for (int dim = 0; dim < meta.rank(); ++dim)
      is_kept &= meta.size(dim) == 1 || meta.stride(dim) == layout.stride(dim);
    if (!is_kept || !kept_roots_.insert(root).second) return sweep_.run(Chore::Copy, gradient, layout);
    return sweep_.unviewed(gradient) == root ? root : sweep_.run(Chore::Detach, gradient, meta);
  }

  Tape& tape_;
  ir::Function& function_;
  const BackwardCall& call_;
  Stores stores_;
  Sweep sweep_;
  ir::ValueId first_value_ = static_cast<ir::ValueId>(function_.values.size());
  std::multimap<Source, std::size_t> inputs_;
  std::vector<bool> leads_to_input_;  // for each entry
  std::map<Source, int> first_users_;
  std::set<ir::ValueId> kept_roots_;
  ir::ValueIds results_;
};

void drop_gradient(const at::Tensor& leaf) { leaf.mutable_grad() = at::Tensor(); }

}  // namespace

std::optional<ir::ValueIds> append_backward(Tape& tape, const BackwardCall& call, NodeId node,
                                            Stores stores) {
  ir::Function& function = tape.function;
  const std::size_t value_count = function.values.size();
  const std::size_t instruction_count = function.instructions.size();
  std::vector<Tape::Entry> entries = tape.entries();
  try {
    return InlineBackward(tape, call, node, stores).run();
  } catch (const NotDifferentiable&) {
    function.values.resize(value_count);
    function.instructions.resize(instruction_count);
    tape.restore(std::move(entries));
    return std::nullopt;
  }
}

ir::Instruction dropping_gradient_of(ir::ValueId leaf, NodeId node) {
  static const std::shared_ptr<const ir::Call> call = [] {
    // Never removed: the dispatcher may be destroyed first.
    auto* library =
        new torch::Library(torch::Library::FRAGMENT, "torchtrace", std::nullopt, __FILE__, __LINE__);
    library->def("drop_gradient(Tensor leaf) -> ()", drop_gradient);
    const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow("torchtrace::drop_gradient", "");
    return std::make_shared<ir::Call>(ir::Call{op, facts_of(op), {{.kind = ir::Parameter::Kind::Operand}}});
  }();
  return {.call = call, .operands = {leaf}, .node = node, .has_effect = true};
}

}  // namespace torchtrace
