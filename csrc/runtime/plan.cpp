#include "runtime/plan.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "fusion/recipe.h"
#include "graph/evaluation.h"
#include "infer/lowering.h"
#include "infer/targets.h"
#include "python/objects.h"
#include "runtime/shortcut.h"

namespace torchtrace {
namespace {

using Kind = Place::Kind;

template <typename Visit>
void for_each_place(const Place& place, Visit&& visit) {
  visit(place);
  for (const Place& item : place.items) for_each_place(item, visit);
}

// A node as infer() takes it: known constants are written out, and registers stand for nodes.
struct ResolvedCall {
  Node node;
  std::vector<Operand> operands;
  std::vector<int> registers;  // of the operands
  bool is_known = true;        // false if some argument is just an Object
};

constexpr std::int64_t kMostDeadBytes = 1 << 19;

bool calls_library(const Program& program) {
  return std::ranges::any_of(program.calls, [](const AtenCall& call) {
    return facts_of(call.op)->form == OperatorFacts::Form::Functional &&
           fusion::Rule::find(call.op) == nullptr;
  });
}

// Gives one to the first step of each stretch that can have it.
void add_shortcuts(Plan& plan) {
  for (auto first = plan.steps.begin(); first != plan.steps.end();) {
    fusion::Flattener flattener;
    std::unordered_set<int> released;
    std::int64_t dead_input_bytes = 0;
    bool is_refused = false;
    auto end = first;
    for (; end != plan.steps.end(); ++end) {
      // A shortcut keeps its inputs in case it fails, so it stops where that costs memory and no fusion.
      if (dead_input_bytes > kMostDeadBytes && end->stage_effects && calls_library(*end->program)) break;
      is_refused = !end->stage_effects || !flattener.add({end->program, end->registers, *end->stage_effects});
      if (is_refused) break;
      for (const int reg : end->released_registers) {
        released.insert(reg);
        dead_input_bytes += flattener.input_bytes(reg);
      }
    }
    if (end > first) {
      fusion::Schedule schedule = make_schedule(flattener.finish(released));
      plan.fused_operations += schedule.fused_calls;
      plan.kernels += schedule.kernel_count;
      first->shortcut = std::make_shared<const Shortcut>(std::move(schedule), end - first);
    }
    first = is_refused ? end + 1 : end;
  }
}

class Planner {
 public:
  explicit Planner(const Script& script) : script_(script), graph_(script.graph) {
    plan_.modes = current_modes();
    plan_.places.resize(graph_.size());
    plan_.steps.reserve(graph_.size());
  }
  // Planning follows the graph's changes of mode.
  ~Planner() { restore_modes(plan_.modes); }
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  Plan run(std::span<PyObject* const> examples) {
    for (std::size_t i = 0; i < examples.size(); ++i) {
      plan_.places[script_.inputs[i]] = place_like(examples[i], plan_.expected_inputs);
    }
    const int input_registers = static_cast<int>(metas_.size());
    for (NodeId id = 0; id < script_.output; ++id) {
      if (graph_[id].kind != Node::Kind::Input) plan_.places[id] = plan_node(id);
    }
    plan_.register_count = static_cast<int>(metas_.size());
    schedule_releases(input_registers);
    add_shortcuts(plan_);
    return std::move(plan_);
  }

 private:
  int new_register(const TensorMeta* meta) {
    roots_.push_back(static_cast<int>(metas_.size()));
    metas_.push_back(meta);
    return static_cast<int>(metas_.size()) - 1;
  }

  Place new_object() { return {.kind = Kind::Object, .cell = plan_.cell_count++}; }

  Place new_number(PyObject* example) {
    return {.kind = Kind::Number,
            .reg = new_register(nullptr),
            .cell = plan_.cell_count++,
            .object = Ref::create(example)};
  }

  // For a tensor that comes from outside the plan's own operations.
  Place new_outside_tensor(TensorMeta meta, std::vector<Expectation>& expected) {
    const int reg = new_register(&plan_.metas.emplace_back(std::move(meta)));
    expected.push_back({reg, metas_[reg]});
    outside_.push_back(reg);
    return {.kind = Kind::Tensor, .reg = reg};
  }

  Place place_like(PyObject* example, std::vector<Expectation>& expected) {
    if (to_scalar(example)) return new_number(example);
    std::optional<TensorMeta> meta = is_plain_tensor(example) ? describe(example) : std::nullopt;
    return meta ? new_outside_tensor(*std::move(meta), expected) : new_object();
  }

  Argument resolve(const Place& place, ResolvedCall& call) const {
    switch (place.kind) {
      case Kind::Constant: return Argument::of_constant(place.object);
      case Kind::Object: call.is_known = false; return {};
      case Kind::Sequence: call.is_known &= !exposed_lists_.contains(place.cell); break;
      case Kind::Tensor:
      case Kind::Number:
        call.operands.push_back({.tensor = metas_[place.reg], .number = place.object});
        call.registers.push_back(place.reg);
        return Argument::of_node(place.reg);
    }
    Argument sequence{.kind = is_list(place) ? Argument::Kind::List : Argument::Kind::Tuple};
    for (const Place& item : place.items) sequence.items.push_back(resolve(item, call));
    return sequence;
  }

  Argument resolve(const Argument& argument, ResolvedCall& call) const {
    if (argument.kind == Argument::Kind::Node) return resolve(plan_.places[argument.node], call);
    Argument resolved{.kind = argument.kind, .constant = argument.constant};
    resolved.items.reserve(argument.items.size());
    for (const Argument& item : argument.items) resolved.items.push_back(resolve(item, call));
    return resolved;
  }

  ResolvedCall resolve(const Node& node) const {
    ResolvedCall call{.node = {.kind = node.kind, .target = node.target}};
    call.node.args.reserve(node.args.size());
    for (const Argument& argument : node.args) call.node.args.push_back(resolve(argument, call));
    for (const Keyword& keyword : node.kwargs)
      call.node.kwargs.push_back({keyword.name, resolve(keyword.value, call)});
    return call;
  }

  static bool is_list(const Place& place) {
    return place.kind == Kind::Sequence && place.object.get() == as_object(&PyList_Type);
  }

  Place plan_node(NodeId id) {
    const Node& node = graph_[id];
    if (node.kind == Node::Kind::GetAttr) {
      Step& step = plan_.steps.emplace_back(Step{.node = id});
      return place_like(script_.look_up(node), step.expected);
    }
    if (const Place* item = picked_item(node)) return *item;
    const ResolvedCall call = resolve(node);
    if (node.kind == Node::Kind::CallModule || !call.is_known) return plan_opaque(id, call);
    if (is_mode_setter(node.target) && call.operands.empty()) return plan_mode_change(id, call);

    std::shared_ptr<const Inference> inference =
        writes_to_list(node) ? nullptr : infer_if_pytorch(call.node, call.operands);
    if (!inference || inference->refusal) return plan_opaque(id, call);
    return plan_inferred(id, call, *plan_.inferences.emplace_back(std::move(inference)));
  }

  // For result[0] or result.values, where the result is a known sequence.
  const Place* picked_item(const Node& node) const {
    static PyObject* const getitem = imported("operator", "getitem").release();
    static PyObject* const getattr = imported("builtins", "getattr").release();
    if ((node.target.get() != getitem && node.target.get() != getattr) || node.args.size() != 2 ||
        node.args[0].kind != Argument::Kind::Node || node.args[1].kind != Argument::Kind::Constant) {
      return nullptr;
    }
    const Place& sequence = plan_.places[node.args[0].node];
    if (sequence.kind != Kind::Sequence || exposed_lists_.contains(sequence.cell)) return nullptr;
    PyObject* key = node.args[1].constant;
    Py_ssize_t index = -1;
    if (node.target.get() == getitem && PyLong_CheckExact(key)) {
      index = PyNumber_AsSsize_t(key, nullptr);
      if (index < 0) index += std::ssize(sequence.items);
    } else if (const Ref fields = optional_attribute(sequence.object, "__match_args__");
               fields && node.target.get() == getattr) {
      index = PySequence_Index(fields, key);
      if (index < 0) PyErr_Clear();
    }
    return index >= 0 && index < std::ssize(sequence.items) ? &sequence.items[index] : nullptr;
  }

  // As operator.setitem or operator.iadd would. No tensor function takes a list in order to change it.
  bool writes_to_list(const Node& node) const {
    if (node.args.empty() || node.args[0].kind != Argument::Kind::Node) return false;
    if (!is_list(plan_.places[node.args[0].node])) return false;
    const Ref module = optional_attribute(node.target, "__module__");
    return module && str_of(module) == "_operator";
  }

  Place plan_mode_change(NodeId id, const ResolvedCall& call) {
    static PyObject* const clear_cache = imported("torch._C", "clear_autocast_cache").release();
    try {
      if (call.node.target.get() != clear_cache) call_with_arguments(call.node.target, call.node, nullptr);
    } catch (const PythonError& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return plan_opaque(id, call);
    }
    plan_.steps.push_back({.node = id});
    return new_object();
  }

  // It may do anything, so check what it could reach. The tracer may have left a hint of its result.
  Place plan_opaque(NodeId id, const ResolvedCall& call) {
    const Node& node = graph_[id];
    ++plan_.python_operations;
    Step step{.node = id, .expected_modes = current_modes()};
    for (const int reg : call.registers) {
      if (metas_[reg] == nullptr) continue;
      step.expected.push_back({reg, metas_[reg]});
      outside_.push_back(reg);
    }
    const bool is_in_place = node.kind == Node::Kind::CallMethod && str_of(node.target).ends_with('_');
    if (is_in_place) expect_outside_tensors(step);
    for_each_use(node, [&](NodeId used) {
      if (is_list(plan_.places[used])) exposed_lists_.insert(plan_.places[used].cell);
    });
    Place result = node.meta ? new_outside_tensor(*node.meta, step.expected) : new_object();
    plan_.steps.push_back(std::move(step));
    return result;
  }

  // Two of these may be one tensor, unknown to the plan, so a change to one can show in another.
  void expect_outside_tensors(Step& step) {
    std::ranges::sort(outside_);
    outside_.erase(std::ranges::unique(outside_).begin(), outside_.end());
    for (const int reg : outside_) step.expected.push_back({reg, metas_[reg]});
  }

  // Whether a tensor requires grad shows in its base and its views too. If any of them is still in use, the
  // run leaves the plan, which would go on without recording gradients for it.
  void expect_views_of(int changed, Step& step) const {
    const auto is_outside = [&](int reg) { return std::ranges::binary_search(outside_, roots_[reg]); };
    const bool may_share_with_outside = is_outside(changed);
    for (int reg = 0; reg < std::ssize(metas_); ++reg) {
      if (metas_[reg] == nullptr || metas_[reg]->requires_grad == metas_[changed]->requires_grad) continue;
      if (roots_[reg] == roots_[changed] || (may_share_with_outside && is_outside(reg)))
        step.expected.push_back({reg, metas_[reg]});
    }
  }

  Place plan_inferred(NodeId id, const ResolvedCall& call, const Inference& inference) {
    Step step{.node = id, .registers = call.registers};
    std::vector<int> regraded;
    for (const auto& [operand, meta] : inference.changed) {
      const int reg = call.registers[operand];
      if (meta.requires_grad != metas_[reg]->requires_grad) regraded.push_back(reg);
      metas_[reg] = &meta;
      step.expected.push_back({reg, &meta});
    }
    if (!inference.changed.empty()) expect_outside_tensors(step);
    for (const int reg : regraded) expect_views_of(reg, step);

    if (const Lowering* lowering = inference.lowering.get()) {
      step.program = lowering->decomposed ? &*lowering->decomposed : &lowering->as_called;
      if (lowering->decomposed && inference.changed.empty()) step.stage_effects = inference.effects;
      while (step.registers.size() < step.program->slots.size())
        step.registers.push_back(new_register(nullptr));
    } else {
      ++plan_.python_operations;
    }
    std::size_t tensors_placed = 0;
    Place result = place_outcome(inference.outcome, step, tensors_placed);
    if (step.program == nullptr || !step.program->calls.empty()) plan_.steps.push_back(std::move(step));
    return result;
  }

  Place place_outcome(const Outcome& outcome, Step& step, std::size_t& tensors_placed) {
    if (outcome.kind == Outcome::Kind::Constant) {
      if (step.program != nullptr) return {.object = outcome.object};
      // It may have been computed from numbers that change.
      return to_scalar(outcome.object) ? new_number(outcome.object) : new_object();
    }
    if (outcome.kind == Outcome::Kind::Sequence) {
      Place sequence{.kind = Kind::Sequence, .cell = plan_.cell_count++, .object = outcome.object};
      for (const Outcome& item : outcome.items)
        sequence.items.push_back(place_outcome(item, step, tensors_placed));
      return sequence;
    }
    const int slot = step.program != nullptr ? step.program->results[tensors_placed++] : outcome.same_as;
    const int reg = slot >= 0 ? step.registers[slot] : new_register(nullptr);
    metas_[reg] = &outcome.meta;
    if (outcome.view_of >= 0) roots_[reg] = roots_[step.registers[outcome.view_of]];
    step.expected.push_back({reg, &outcome.meta});
    return {.kind = Kind::Tensor, .reg = reg};
  }

  // A value is kept until its node's last use, even by a node that has no step, since that node is called
  // after all if the plan is abandoned. Inputs are kept to the end: the caller holds them anyway.
  void schedule_releases(int input_registers) {
    std::vector<NodeId> register_use(plan_.register_count, -1);
    std::vector<NodeId> cell_use(plan_.cell_count, -1);
    for (NodeId id = 0; id < script_.output; ++id) {
      for_each_place(plan_.places[id], [&](const Place& place) {
        if (place.reg >= 0) register_use[place.reg] = std::max(register_use[place.reg], script_.last_use[id]);
        if (place.cell >= 0) cell_use[place.cell] = std::max(cell_use[place.cell], script_.last_use[id]);
      });
    }
    std::vector<Step>& steps = plan_.steps;
    const auto is_released = [&](NodeId use) { return use >= 0 && use < script_.output; };
    for (int reg = input_registers; reg < plan_.register_count; ++reg) {
      const auto after = std::ranges::upper_bound(steps, register_use[reg], {}, &Step::node);
      if (is_released(register_use[reg]) && after != steps.begin())
        std::prev(after)->released_registers.push_back(reg);
    }
    for (int cell = 0; cell < plan_.cell_count; ++cell) {
      const auto after = std::ranges::upper_bound(steps, cell_use[cell], {}, &Step::node);
      if (is_released(cell_use[cell]) && after != steps.begin())
        std::prev(after)->released_cells.push_back(cell);
    }
  }

  const Script& script_;
  const Graph& graph_;
  Plan plan_;
  std::vector<const TensorMeta*> metas_;  // of each register, at the node being planned; null if not a tensor
  std::vector<int> roots_;                // for each register, the first that is known to have its memory
  std::vector<int> outside_;              // the registers whose tensors other code has seen
  std::set<int> exposed_lists_;           // the cells of the lists that other code may have changed
};

// invoke_subgraph(body, identifier, *operands) can only be differentiated under AOTAutograd.
void call_subgraph_directly(Node& node) {
  static PyObject* const higher_order = imported("torch._ops", "HigherOrderOperator").release();
  if (node.kind != Node::Kind::CallFunction ||
      !PyObject_TypeCheck(node.target.get(), as_type(higher_order)) || node.args.size() < 2 ||
      str_of(attribute(node.target, "__name__")) != "invoke_subgraph") {
    return;
  }
  node.target = imported("operator", "call");
  node.args.erase(node.args.begin() + 1);
}

}  // namespace

Script::Script(Graph source, PyObject* module)
    : graph(std::move(source)), owner(Ref::create(module)), last_use(graph.size()) {
  std::iota(last_use.begin(), last_use.end(), 0);
  for (NodeId id = 0; id < graph.size() && output < 0; ++id) {
    Node& node = graph[id];
    call_subgraph_directly(node);
    for_each_use(node, [&](NodeId used) {
      if (used < 0 || used >= id)
        throw_python(PyExc_ValueError, "a node of the graph is used before it is defined");
      last_use[used] = id;
    });
    if (node.kind == Node::Kind::Input) inputs.push_back(id);
    if (node.kind == Node::Kind::Output && node.args.size() == 1) output = id;
    if (!owner && (node.kind == Node::Kind::GetAttr || node.kind == Node::Kind::CallModule)) {
      throw_python(PyExc_ValueError, "the graph refers to " + repr_of(node.target) + " but has no module");
    }
  }
  if (output < 0) throw_python(PyExc_ValueError, "the graph has no output");
}

Plan make_plan(const Script& script, std::span<PyObject* const> examples) {
  return Planner(script).run(examples);
}

}  // namespace torchtrace
