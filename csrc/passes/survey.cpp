#include "passes/survey.h"

#include <algorithm>
#include <deque>
#include <string>
#include <unordered_map>
#include <utility>

#include "infer/inference.h"
#include "infer/mode_follower.h"
#include "infer/targets.h"
#include "python/objects.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

using Kind = ValueFacts::Kind;

// Whether a tensor is a leaf, or was made in inference mode, makes no difference to the code for it.
ValueFacts facts_of(const TensorMeta& meta) {
  std::string bytes = {static_cast<char>(meta.dtype), static_cast<char>(meta.device_type),
                       static_cast<char>(meta.device_index), static_cast<char>(meta.is_conj),
                       static_cast<char>(meta.is_neg)};
  for (const auto* numbers : {&meta.sizes, &meta.strides}) {
    bytes.append(reinterpret_cast<const char*>(numbers->data()), numbers->size() * sizeof(std::int64_t));
  }
  return {Kind::Tensor, std::move(bytes), meta.requires_grad};
}

bool is_plain(const Argument& argument) {
  if (argument.kind == Argument::Kind::Constant) return is_plain_constant(argument.constant);
  return std::ranges::all_of(argument.items, is_plain);
}

bool has_plain_constants(const Node& node) {
  return std::ranges::all_of(node.args, is_plain) &&
         std::ranges::all_of(node.kwargs, is_plain, &Keyword::value);
}

bool requires_grad(const Outcome& outcome) {
  return outcome.meta.requires_grad || std::ranges::any_of(outcome.items, requires_grad);
}

void collect_aliases(const Outcome& outcome, const std::vector<NodeId>& operands,
                     std::vector<NodeId>& aliased) {
  if (const int operand = std::max(outcome.same_as, outcome.view_of); operand >= 0)
    aliased.push_back(operands[operand]);
  for (const Outcome& item : outcome.items) collect_aliases(item, operands, aliased);
}

// What inference can work with in place of a value. At most one field is set.
struct Example {
  TensorMeta* tensor = nullptr;  // shared by the nodes that are one tensor, and kept up to date
  Ref constant{};
  const Outcome* sequence = nullptr;
};

// What a callable's name gives away.
struct Traits {
  bool is_custom_operator = false;  // inference sees its schema, but not what else its kernel does
  bool addresses_storage = false;   // the result depends on where in its storage an operand starts
};

class Surveyor {
 public:
  Surveyor(const Graph& graph, Witness& witness)
      : graph_(graph), witness_(witness), behaviors_(graph.size()), examples_(graph.size()) {}

  Behaviors run() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node::Kind kind = graph_[id].kind;
      if (kind == Node::Kind::Output) continue;
      const bool is_call = kind != Node::Kind::Input && kind != Node::Kind::GetAttr;
      settle_value(id, is_call ? examine_call(id) : nullptr);
      if (is_call) settle_mode(id);
    }
    return std::move(behaviors_);
  }

 private:
  // Fills in the effects and aliases. Returns the inferred result, if there is one.
  const Outcome* examine_call(NodeId id) {
    const Node& node = graph_[id];
    Behavior& behavior = behaviors_[id];
    if (node.kind == Node::Kind::CallModule || !has_plain_constants(node)) return assume_the_worst(id);
    if (is_mode_setter(node.target)) {
      behavior.effects.sets_mode = modes_.follow(node);
      return behavior.effects.sets_mode ? nullptr : assume_the_worst(id);
    }
    if (const Outcome* item = picked_item(node)) {
      behavior.aliased = {node.args[0].node};
      behavior.may_return_operand = item->same_as >= 0;
      return item;
    }
    const Outcome* outcome = infer_call(id);
    const Traits traits = traits_of(node);
    behavior.is_opaque |= traits.is_custom_operator;
    behavior.depends_on_context |= traits.addresses_storage;
    return outcome;
  }

  const Outcome* assume_the_worst(NodeId id) {
    Behavior& behavior = behaviors_[id];
    behavior = {.is_opaque = true, .leaks_operands = true, .may_return_operand = true};
    for_each_use(graph_[id], [&](NodeId used) {
      if (behaviors_[used].value.kind != Kind::Integer) behavior.written.push_back(used);
    });
    behavior.aliased = behavior.written;
    return nullptr;
  }

  const Outcome* picked_item(const Node& node) const {
    if (node.target.get() != getitem_ || node.args.size() != 2 || node.args[0].kind != Argument::Kind::Node)
      return nullptr;
    const Outcome* sequence = examples_[node.args[0].node].sequence;
    const Argument& key = node.args[1];
    if (sequence == nullptr || key.kind != Argument::Kind::Constant || !PyLong_CheckExact(key.constant))
      return nullptr;
    const Py_ssize_t index = PyNumber_AsSsize_t(key.constant, nullptr);
    return index >= 0 && index < std::ssize(sequence->items) ? &sequence->items[index] : nullptr;
  }

  // Writes out the examples of numbers, and lists the tensors. False if some operand has no example.
  bool resolve(Argument& argument, std::vector<NodeId>& tensors) const {
    if (argument.kind != Argument::Kind::Node) {
      return std::ranges::all_of(argument.items, [&](Argument& item) { return resolve(item, tensors); });
    }
    const Example& example = examples_[argument.node];
    if (example.tensor != nullptr) tensors.push_back(argument.node);
    if (example.constant) argument = Argument::of_constant(example.constant);
    return example.tensor != nullptr || example.constant;
  }

  std::shared_ptr<const Inference> try_to_infer(const Node& node, std::vector<NodeId>& tensors) const {
    Node call{.kind = node.kind, .target = node.target, .args = node.args, .kwargs = node.kwargs};
    const auto resolves = [&](Argument& argument) { return resolve(argument, tensors); };
    if (!std::ranges::all_of(call.args, resolves) ||
        !std::ranges::all_of(call.kwargs, resolves, &Keyword::value)) {
      return nullptr;
    }
    std::vector<Operand> operands;
    operands.reserve(tensors.size());
    for (const NodeId tensor : tensors) operands.push_back({.tensor = examples_[tensor].tensor});
    return infer_if_pytorch(call, operands);
  }

  const Outcome* infer_call(NodeId id) {
    std::vector<NodeId> tensors;
    const std::shared_ptr<const Inference> inference = try_to_infer(graph_[id], tensors);
    if (!inference || inference->refusal) return guess_call(id, inference != nullptr);

    Behavior& behavior = behaviors_[id];
    const Outcome& outcome = inferences_.emplace_back(inference)->outcome;
    behavior.effects = inference->effects;
    collect_aliases(outcome, tensors, behavior.aliased);
    behavior.may_return_operand =
        outcome.same_as >= 0 ||
        std::ranges::any_of(outcome.items, [](const Outcome& item) { return item.same_as >= 0; });
    if (outcome.same_as >= 0) examples_[id].tensor = examples_[tensors[outcome.same_as]].tensor;
    for (const int operand : inference->written) behavior.written.push_back(tensors[operand]);
    for (const auto& [operand, meta] : inference->changed) {
      behavior.written.push_back(tensors[operand]);
      behavior.changes_metadata = true;
      *examples_[tensors[operand]].tensor = meta;
    }
    // A new leaf would not be one outside the subgraph.
    behavior.depends_on_context = outcome.meta.requires_grad && outcome.meta.is_leaf &&
                                  (behavior.aliased.empty() || behavior.changes_metadata);
    return &outcome;
  }

  const Outcome* guess_call(NodeId id, bool was_refused) {
    std::optional<Behavior> guess = witness_.guess(id);
    if (!guess) return assume_the_worst(id);
    Behavior& behavior = behaviors_[id] = *std::move(guess);
    behavior.depends_on_context |= was_refused && !current_modes().intercepted;
    return nullptr;
  }

  Traits traits_of(const Node& node) {
    const auto [entry, is_new] = traits_.try_emplace(node.target.get());
    if (!is_new) return entry->second;
    const Ref name =
        node.kind == Node::Kind::CallMethod ? node.target : optional_attribute(node.target, "__name__");
    const Ref module = optional_attribute(node.target, "__module__");
    const std::string path = module ? str_of(module) : "";
    return entry->second = {.is_custom_operator = path.starts_with("torch._ops.") &&
                                                  path != "torch._ops.aten" && path != "torch._ops.prims",
                            .addresses_storage = name && str_of(name).starts_with("as_strided")};
  }

  // What was recorded wins over what is inferred: the modes may have been different then.
  void settle_value(NodeId id, const Outcome* outcome) {
    ValueFacts& value = behaviors_[id].value;
    Example& example = examples_[id];
    const auto set_tensor = [&](const TensorMeta& meta) {
      if (example.tensor == nullptr) example.tensor = &tensors_.emplace_back(meta);
    };
    if (outcome != nullptr && outcome->kind == Outcome::Kind::Sequence) example.sequence = outcome;
    if (outcome != nullptr && outcome->kind == Outcome::Kind::Constant) example.constant = outcome->object;

    if (std::optional<RecordedValue> recorded = witness_.recorded_value(id)) {
      const bool is_static = recorded->tensor && recorded->facts.description.empty();
      value = is_static ? facts_of(*recorded->tensor) : std::move(recorded->facts);
      if (recorded->tensor) set_tensor(*recorded->tensor);
      if (recorded->number) example.constant = recorded->number;
    } else if (graph_[id].meta || (outcome != nullptr && outcome->kind == Outcome::Kind::Tensor)) {
      const TensorMeta& meta = graph_[id].meta ? *graph_[id].meta : outcome->meta;
      value = facts_of(meta);
      set_tensor(meta);
    } else if (outcome != nullptr) {
      const bool is_integer = example.constant && PyLong_CheckExact(example.constant);
      value = {.kind = is_integer ? Kind::Integer : Kind::Other, .may_require_grad = requires_grad(*outcome)};
    } else if (!behaviors_[id].effects.sets_mode) {
      value = {.kind = witness_.is_surely_tensor(id) ? Kind::Tensor : Kind::Other, .may_require_grad = true};
    }
  }

  // What enters a context takes only constants, what leaves it takes what that returned, and neither returns
  // a tensor. If another unknown call changes the modes, that shows in the metadata of what follows.
  bool may_change_modes(NodeId id) const {
    const Node& node = graph_[id];
    if (!behaviors_[id].leaks_operands || behaviors_[id].value.kind == Kind::Tensor) return false;
    bool takes_only_contexts = node.kind != Node::Kind::CallModule;
    for_each_use(node, [&](NodeId used) { takes_only_contexts &= behaviors_[used].effects.sets_mode; });
    return takes_only_contexts || is_mode_setter(node.target);
  }

  void settle_mode(NodeId id) {
    Behavior& behavior = behaviors_[id];
    if (may_change_modes(id)) {
      behavior.effects.sets_mode = true;
      modes_.lose_track(graph_[id]);
    }
    behavior.mode = modes_.number();
    // PyTorch traces a subgraph again for its backward pass, when the graph has restored autocast's dtype.
    if (modes_.has_own_autocast_dtype()) {
      for_each_use(graph_[id], [&](NodeId used) {
        behavior.depends_on_context |=
            behaviors_[used].value.may_require_grad && current_modes().grad_enabled;
      });
    }
  }

  const Graph& graph_;
  Witness& witness_;
  Behaviors behaviors_;
  std::vector<Example> examples_;
  std::deque<TensorMeta> tensors_;
  std::vector<std::shared_ptr<const Inference>> inferences_;  // the examples point into them
  std::unordered_map<PyObject*, Traits> traits_;
  Ref getitem_ = imported("operator", "getitem");
  ModeFollower modes_;
};

}  // namespace

Behaviors survey(const Graph& graph, Witness& witness) { return Surveyor(graph, witness).run(); }

}  // namespace torchtrace
