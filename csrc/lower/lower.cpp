#include "lower/lower.h"

#include <algorithm>
#include <set>
#include <utility>

#include "infer/inference.h"
#include "infer/lowering.h"
#include "infer/size_arithmetic.h"
#include "lower/backward.h"
#include "lower/cached_casts.h"
#include "lower/inlining.h"
#include "lower/placer.h"
#include "lower/segments.h"
#include "python/objects.h"
#include "python/package.h"
#include "torch/cuda_driver.h"
#include "torch/leaves.h"

namespace torchtrace {
namespace {

class Lowerer : Placer {
 public:
  Lowerer(const Script& script, const Signature& signature, LoweringOptions options, Symbols& symbols)
      : Placer(script, signature, symbols),
        stores_(options.stores),
        has_stretches_(options.has_stretches),
        tape_(function_, symbols, options.differentiates) {}

  Lowered run() {
    for (std::size_t i = 0; i < script_.inputs.size(); ++i) {
      Place place = place_input(signature_.inputs()[i]);
      if (place.value >= 0) function_.inputs.push_back(place.value);
      settle(script_.inputs[i], std::move(place));
    }
    tape_.restart(std::ssize(function_.values));
    for (node_ = 0; node_ < script_.output; ++node_) {
      const Node& node = graph_[node_];
      if (node.kind == Node::Kind::Input) continue;
      // If it fails, its side exit needs real tensors, and a stretch makes those at its end.
      if (is_in_stretch() && node.exit.newest_needed > last_real_turn_) add_exit(node_ - 1);
      settle(node_, lower_node());
      if (node.exit.ends_try && node.exit.takes_signals && !is_over_at_once(node.exit)) {
        if (exits_.empty() || function_.instructions[exits_.back()].node != node_) add_exit();
        lowered_.signals_after.insert(node_);
      }
    }
    leave_stretch();
    std::ranges::copy(values_used_by(graph_[script_.output]), std::back_inserter(function_.outputs));
    keep_values_for_exits();
    hoist_cached_casts(function_);
    function_.instructions.insert(function_.instructions.begin(), sizes_.begin(), sizes_.end());
    function_.symbols = symbols_.all();
    return std::move(lowered_);
  }

 private:
  Place lower_node() {
    const Node& node = graph_[node_];
    if (node.kind == Node::Kind::GetAttr) return lower_attribute(script_.look_up(node));
    if (const Place* item = picked_item(node)) return *item;
    const ResolvedCall call = resolve(node);
    if (node.kind == Node::Kind::CallModule || !call.is_known) return lower_opaque(call);
    if (is_mode_setter(node.target) && call.operands.empty()) return lower_mode_change(call);
    if (node.target.get() == package::drop_gradient() && call.values.size() == 1)
      return lower_drop(call.values[0]);
    if (node.target.get() == package::backward()) return lower_backward(call, true);
    if (node.target.get() == package::grad()) return lower_backward(call, false);
    if (const std::optional<Size> size = computed_size(call)) return place_of(*size);

    const std::shared_ptr<const Inference> inference =
        writes_to_list(node) ? nullptr : infer_if_pytorch(call.node, call.operands);
    if (!inference || inference->refusal) return lower_opaque(call);
    symbols_.assume(inference->conditions);
    return lower_inferred(call, *inference);
  }

  static std::optional<Size> computed_size(const ResolvedCall& call) {
    if (symbolic_form(call.node.target) == nullptr || !call.node.kwargs.empty()) return std::nullopt;
    Sizes sizes;
    const Operand* operand = call.operands.data();
    for (const Argument& argument : call.node.args) {
      if (argument.kind == Argument::Kind::Node && operand->size) {
        sizes.push_back(*operand++->size);
      } else if (argument.kind == Argument::Kind::Constant && PyLong_CheckExact(argument.constant.get()) &&
                 to_scalar(argument.constant)) {
        sizes.emplace_back(to_scalar(argument.constant)->toLong());
      } else {
        return std::nullopt;
      }
    }
    return apply_to_sizes(call.node.target, sizes);
  }

  // The values of the result that come after `first_new` are the call's own.
  Place call_python(Place result, ValueId first_new) {
    ir::Instruction call{
        .kind = ir::Instruction::Kind::Python, .operands = values_used_by(graph_[node_]), .node = node_};
    for (ValueId id = first_new; id < std::ssize(function_.values); ++id) {
      call.results.push_back(id);
      if (!function_.values[id].is_number) checked_.push_back(id);
    }
    function_.instructions.push_back(std::move(call));
    return result;
  }

  bool is_in_stretch() const {
    return !function_.instructions.empty() && function_.instructions.back().is_in_stretch();
  }

  // Of a `try` block that only launches a few kernels on a GPU. A signal might as well have come just after
  // it.
  bool is_over_at_once(const ExitNotes& last) const {
    constexpr int kFewOperations = 8;
    return last.try_start > last_real_turn_ && last.turn - last.try_start < kFewOperations &&
           is_in_stretch() && device_of(function_, function_.instructions.back()).is_cuda() &&
           cuda::is_preview_on();
  }

  // A stretch has one device.
  void move_to(c10::Device device) {
    if (is_in_stretch() && device_of(function_, function_.instructions.back()) != device) add_exit(node_ - 1);
  }

  bool has_modes_to_set() const { return has_cleared_casts_ || current_modes() != real_modes_; }

  // Before anything that sees real tensors, and so their histories and the real modes.
  void leave_stretch() {
    if (!tape_.entries().empty() || has_modes_to_set()) add_exit(node_ - 1);
  }

  void add_exit() { add_exit(node_); }
  void add_exit(NodeId after) {
    record_segments(tape_, [&](ValueId id) { return tracked(id).last_use > after; });
    if (has_modes_to_set())
      lowered_.modes_set_after[after] = {current_modes(), std::exchange(has_cleared_casts_, false)};
    real_modes_ = current_modes();
    exits_.push_back(function_.instructions.size());
    function_.instructions.push_back(
        {.kind = ir::Instruction::Kind::Exit, .node = after, .checked = std::exchange(checked_, {})});
    tape_.restart(std::ssize(function_.values));
    for (; last_real_node_ < after; ++last_real_node_)
      last_real_turn_ = std::max(last_real_turn_, graph_[last_real_node_ + 1].exit.turn);
  }

  Place lower_attribute(PyObject* example) {
    leave_stretch();
    const ValueId first_new = std::ssize(function_.values);
    std::optional<TensorMeta> meta = is_plain_tensor(example) ? describe(example) : std::nullopt;
    Place result = call_python(meta                 ? new_outside_tensor(*std::move(meta))
                               : to_scalar(example) ? new_number(example)
                                                    : new_object(),
                               first_new);
    add_exit();
    return result;
  }

  // A stretch runs below autograd and autocast, so those modes only have to be brought up to date where it
  // ends.
  Place lower_mode_change(const ResolvedCall& call) {
    const std::string name = str_of(attribute(call.node.target, "__name__"));
    const bool is_put_off = name == "_set_grad_enabled" || name.find("autocast") != std::string::npos;
    if (!is_put_off) leave_stretch();
    try {
      if (name != "clear_autocast_cache") call_with_arguments(call.node.target, call.node, nullptr);
    } catch (const PythonError& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return lower_opaque(call);
    }
    has_cleared_casts_ |= name == "clear_autocast_cache";
    if (is_put_off) return {.object = none()};
    real_modes_ = current_modes();
    Place result = call_python(new_object(), std::ssize(function_.values));
    add_exit();
    return result;
  }

  // It may do anything, so check what it could reach.
  Place lower_opaque(const ResolvedCall& call) {
    const std::optional<TensorMeta>& hint = graph_[node_].meta;
    return lower_opaque(
        call, [&] { return is_usable(hint) ? new_outside_tensor(at_own_hints(*hint)) : new_object(); });
  }

  Place lower_opaque(const ResolvedCall& call, c10::function_ref<Place()> place_result) {
    const Node& node = graph_[node_];
    leave_stretch();
    ++lowered_.python_operations;
    lowered_.modes_after[node_] = current_modes();
    for (const ValueId id : call.values) {
      if (function_.values[id].is_number) continue;
      checked_.push_back(id);
      mark_outside(original(id));
    }
    if (node.kind == Node::Kind::CallMethod && str_of(node.target).ends_with('_')) check_outside_tensors();
    for_each_use(node, [&](NodeId used) {
      if (is_list(lowered_.places[used])) exposed_lists_.insert(lowered_.places[used].cell);
    });
    const ValueId first_new = std::ssize(function_.values);
    Place result = call_python(place_result(), first_new);
    add_exit();
    return result;
  }

  Place lower_drop(ValueId leaf) {
    move_to(device_of(function_.meta(leaf)));
    function_.instructions.push_back(dropping_gradient_of(leaf, node_));
    return {.object = none()};
  }

  // The arguments are those of torchtrace._fx.gradients' `backward` or `grad`.
  Place lower_backward(const ResolvedCall& call, bool accumulates) {
    const std::vector<Argument>& args = call.node.args;
    const auto values_in = [](const Argument& tuple) {
      ir::ValueIds values;
      for (const Argument& item : tuple.items) values.push_back(item.node);
      return values;
    };
    BackwardCall pass = {values_in(args.at(0)), values_in(args.at(1)), values_in(args.at(2))};
    pass.retains = args.at(accumulates ? 4 : 3).constant.get() == Py_True;
    pass.creates_graph = !accumulates && args.at(4).constant.get() == Py_True;
    if (accumulates) pass.sums = values_in(args[3]);

    const auto tuple_of = [&](c10::function_ref<Place(std::size_t)> place_of_gradient) {
      Place tuple{.kind = Kind::Sequence, .cell = new_cell(), .object = Ref::create(&PyTuple_Type)};
      for (std::size_t i = 0; i < pass.inputs.size(); ++i)
        tuple.items.push_back(accumulates && (*pass.sums)[i] >= 0 ? Place{.object = none()}
                                                                  : place_of_gradient(i));
      return tuple;
    };
    // Autocast would cast the derivatives' own operands.
    const bool may_join = !tape_.entries().empty() && !is_autocasting(current_modes());
    if (const auto gradients = may_join ? append_backward(tape_, pass, node_, stores_) : std::nullopt)
      return tuple_of([&](std::size_t i) { return place_of_gradient((*gradients)[i]); });
    if (!accumulates) return lower_opaque(call);
    return lower_opaque(call, [&] {
      return tuple_of([&](std::size_t i) {
        return new_outside_tensor(meta_of_gradient(function_.meta(pass.inputs[i])));
      });
    });
  }

  Place place_of_gradient(ValueId id) {
    if (id >= tape_.first() && tape_.source_of(id)) {
      TensorMeta meta = function_.meta(id);
      meta.requires_grad = true;
      meta.is_leaf = false;
      function_.values[id].meta = std::make_shared<TensorMeta>(std::move(meta));
    }
    return {.kind = Kind::Tensor, .value = original(id)};
  }

  // Two of these may be one tensor, unknown to us, so a change to one can show in another.
  void check_outside_tensors() {
    std::erase_if(outside_, [&](ValueId id) { return !is_live(id); });
    for (const ValueId id : outside_) checked_.push_back(current(id));
  }

  // Whether a tensor requires grad shows in its base and its views too. If any of them is still in use, the
  // run takes the exit, since the function would go on without recording gradients for it.
  void check_views_of(ValueId changed) {
    const bool may_share_with_outside = tracked(root(changed)).is_outside;
    for (ValueId id = 0; id < std::ssize(function_.values); ++id) {
      if (!is_live(id) || function_.values[id].is_number) continue;
      const bool may_share =
          root(id) == root(changed) || (may_share_with_outside && tracked(root(id)).is_outside);
      if (may_share && function_.meta(current(id)).requires_grad != function_.meta(changed).requires_grad)
        checked_.push_back(current(id));
    }
  }

  void retype_operands(const ResolvedCall& call, const Inference& inference) {
    ir::ValueIds regraded;
    bool has_changed_outside = false;
    for (const auto& [operand, meta] : inference.changed) {
      const ValueId before = current(call.values[operand]);
      const ValueId after = function_.add({std::make_shared<TensorMeta>(meta)});
      function_.instructions.push_back(
          {.kind = ir::Instruction::Kind::Retype, .operands = {before}, .results = {after}, .node = node_});
      const ValueId first = original(before);
      tracked(after).original = first;
      tracked(first).current = checked_.emplace_back(after);
      if (meta.requires_grad != function_.meta(before).requires_grad) regraded.push_back(after);
      has_changed_outside |= tracked(root(after)).is_outside;
    }
    if (has_changed_outside) check_outside_tensors();
    for (const ValueId id : regraded) check_views_of(id);
  }

  // Batch norm writes to its statistics without saying so.
  static bool writes_unseen(const Inference& inference, const ir::Function& recording) {
    return inference.effects.mutates &&
           std::ranges::any_of(recording.instructions, [](const ir::Instruction& each) {
             return each.call->op.schema().argumentIndexWithName("running_mean").has_value();
           });
  }

  // Whether the tape has given a history to just those of the call's results that autograd would.
  bool agrees_with_tape(const Outcome& outcome, const ValueId*& outputs) const {
    if (outcome.kind == Outcome::Kind::Tensor)
      return tape_.source_of(*outputs++).has_value() == outcome.meta.requires_grad;
    return std::ranges::all_of(outcome.items,
                               [&](const Outcome& item) { return agrees_with_tape(item, outputs); });
  }

  std::optional<ir::ValueIds> join_stretch(const ResolvedCall& call, const Inference& inference) {
    const std::size_t value_count = function_.values.size();
    const std::size_t position = function_.instructions.size();
    const std::size_t entry_count = tape_.entries().size();
    std::optional<ir::ValueIds> outputs = inline_into_stretch(function_, *inference.lowering->decomposed,
                                                              call.values, node_, tape_.first(), stores_);
    if (!outputs) return std::nullopt;
    const ValueId* next = outputs->data();
    if (tape_.follow(position) && (!c10::GradMode::is_enabled() || agrees_with_tape(inference.outcome, next)))
      return outputs;
    tape_.truncate(entry_count);
    function_.values.resize(value_count);
    function_.instructions.resize(position);
    return std::nullopt;
  }

  // Nothing if the call needs real tensors.
  std::optional<ir::ValueIds> lower_to_kernels(const ResolvedCall& call, const Inference& inference) {
    const Lowering* lowering = inference.lowering.get();
    if (lowering == nullptr || !inference.changed.empty()) return std::nullopt;
    if (lowering->as_called.instructions.empty())
      return inline_call(function_, lowering->as_called, call.values, node_);
    if (!has_stretches_ || !lowering->decomposed || writes_unseen(inference, *lowering->decomposed))
      return std::nullopt;
    const std::optional<c10::Device> device = device_for_stretch(*lowering->decomposed);
    if (!device) return std::nullopt;
    move_to(*device);
    if (has_cached_cast(*lowering->decomposed) &&
        (has_cleared_casts_ || !has_left_weights_alone(function_, tape_.first())))
      add_exit(node_ - 1);
    std::optional<ir::ValueIds> outputs = join_stretch(call, inference);
    if (outputs || tape_.entries().empty()) return outputs;
    leave_stretch();  // it may write to what the tape has saved
    return join_stretch(call, inference);
  }

  Place lower_inferred(const ResolvedCall& call, const Inference& inference) {
    const Lowering* lowering = inference.lowering.get();
    const ValueId first_new = std::ssize(function_.values);
    if (const std::optional<ir::ValueIds> outputs = lower_to_kernels(call, inference)) {
      const ValueId* next = outputs->data();
      return place_outcome(inference.outcome, call, first_new, &next);
    }

    leave_stretch();
    Place result;
    if (lowering != nullptr) {
      const ir::ValueIds outputs = inline_call(function_, lowering->as_called, call.values, node_);
      const ValueId* next = outputs.data();
      result = place_outcome(inference.outcome, call, first_new, &next);
    } else {
      ++lowered_.python_operations;
      result = place_outcome(inference.outcome, call, first_new, nullptr);
      result = call_python(std::move(result), first_new);
    }
    retype_operands(call, inference);
    for_each_place(result, [&](const Place& place) {
      if (place.kind == Kind::Tensor) checked_.push_back(current(place.value));
    });
    add_exit();
    return result;
  }

  // A node's value lives until the last exit from which Python would still need it.
  void keep_values_for_exits() {
    const auto node_of_exit = [&](std::size_t position) { return function_.instructions[position].node; };
    for (NodeId id = 0; id < script_.output; ++id) {
      const auto later = std::ranges::lower_bound(exits_, script_.last_use[id], {}, node_of_exit);
      if (graph_[id].kind == Node::Kind::Input || later == exits_.begin() || node_of_exit(later[-1]) < id)
        continue;
      for_each_place(lowered_.places[id], [&](const Place& place) {
        if (place.value < 0) return;
        function_.instructions[later[-1]].operands.push_back(place.value);
        // A side exit from the midst of the next stretch needs it too.
        if (graph_[id].exit.kept_until <= graph_[node_of_exit(later[-1])].exit.turn) return;
        if (graph_[id].exit.kept_until < 0) return;
        later != exits_.end() ? function_.instructions[*later].operands.push_back(place.value)
                              : function_.outputs.push_back(place.value);
      });
    }
  }

  Stores stores_;
  bool has_stretches_;
  const ModesKept modes_;  // lowering follows the graph's changes of mode

  Tape tape_;
  Modes real_modes_ = current_modes();  // as of the newest exit
  bool has_cleared_casts_ = false;      // since then
  NodeId last_real_node_ = -1;          // the last before the newest exit
  int last_real_turn_ = -1;
  ir::ValueIds checked_;  // by the coming exit
  std::vector<std::size_t> exits_;
};

}  // namespace

Lowered lower(const Script& script, const Signature& signature, LoweringOptions options) {
  Symbols symbols = signature.symbols();
  for (;;) {
    const int replacement_count = symbols.replacement_count();
    Assumptions assumed;
    Lowered lowered = Lowerer(script, signature, options, symbols).run();
    symbols.assume(assumed.conditions);
    // Sizes that turned out to be equal must be spelled alike from the start, or they wouldn't fuse.
    if (symbols.replacement_count() > replacement_count) continue;
    lowered.conditions = symbols.conditions();
    return lowered;
  }
}

}  // namespace torchtrace
