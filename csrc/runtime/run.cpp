#include "runtime/run.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "graph/evaluation.h"
#include "graph/stoppage.h"
#include "ops/cached_cast.h"
#include "python/objects.h"
#include "python/without_gil.h"
#include "runtime/stretch.h"
#include "torch/autocast.h"

namespace torchtrace {
namespace {

bool is_number_like(PyObject* object, const Place& place) {
  return Py_TYPE(object) == Py_TYPE(place.object.get()) && to_scalar(object).has_value();
}

// As in "torch.sort at model.py:12".
std::string mention(const Node& node) {
  const Ref name = optional_attribute(node.target, "__name__");
  const std::string place =
      node.origin ? " at " + str_of(node.origin->filename) + ":" + std::to_string(node.origin->line) : "";
  return str_of(name ? name : node.target) + place;
}

class Run {
  using Kind = Place::Kind;

 public:
  Run(const Script& script, const Plan& plan, std::span<PyObject* const> arguments, SymbolValues symbols,
      FrozenWeights* frozen)
      : script_(script),
        plan_(plan),
        places_(plan.lowered.places),
        arguments_(arguments),
        symbols_(symbols),
        frozen_(frozen),
        values_(plan.lowered.function.values.size()),
        cells_(plan.lowered.last_use_of_cell.size()) {}

  RunResult run() {
    for (std::size_t i = 0; i < arguments_.size(); ++i) store(places_[script_.inputs[i]], arguments_[i]);
    try {
      if (follow_plan()) {
        return {evaluate_argument(script_.graph[script_.output].args[0], value_of_), std::move(fallback_),
                kernels_run_, replays_};
      }
    } catch (...) {
      if (running_ >= 0)
        StoppageListener::report(script_.graph, running_, [&](NodeId id) { return salvage(id); });
      throw;
    }
    return leave_plan();
  }

 private:
  struct Restart {};

  // False if the graph must go on in Python after `last_node_`.
  bool follow_plan() {
    const Step* const end = plan_.steps.data() + plan_.steps.size();
    for (const Step* step = plan_.steps.data(); step != end;) {
      const Step* const first = step;
      if (step->instruction->kind == ir::Instruction::Kind::Python) {
        const NodeId node = running_ = step->instruction->node;
        Ref result = script_.call(node, value_of_, script_.owner);
        has_had_effect_ |= script_.graph[node].kind != Node::Kind::GetAttr;
        last_node_ = node;
        if (!store(places_[node], result)) {
          misfit_ = std::move(result);
          return false;
        }
        release(step++->released);
        // Its exit, which must not give up the GIL for nothing.
        while (step != end && is_only_a_check(*step)) {
          if (!run_check(*step++)) return false;
        }
      } else if (step->takes_signals) {
        if (!run_check(*step++)) return false;
      } else if (!run_without_python(step, end)) {
        return false;
      }
      for (const Step& done : std::span(first, step)) {
        for (const int cell : done.released_cells) cells_[cell] = {};
      }
    }
    return true;
  }

  bool run_check(const Step& step) {
    if (step.takes_signals) {
      running_ = step.instruction->node;
      check(PyErr_CheckSignals());
    }
    return run_step(step);
  }

  // Null unless it is a real tensor that nothing has been free to overwrite.
  Ref salvage(NodeId id) const {
    const Place& place = places_[id];
    const bool is_there = place.kind == Kind::Tensor && values_[place.value].isTensor();
    if (script_.last_use[id] < running_) return {};
    if (place.kind == Kind::Size) return make_int(place.size.at(symbols_));
    if (place.kind == Kind::Constant) return place.object;
    return is_there ? wrap(values_[place.value].toTensor()) : place.cell >= 0 ? cells_[place.cell] : Ref();
  }

  static bool is_only_a_check(const Step& step) {
    return step.instruction->kind == ir::Instruction::Kind::Exit ||
           step.instruction->kind == ir::Instruction::Kind::Retype;
  }

  // False if the object is not what the place was planned for.
  bool store(const Place& place, PyObject* object) {
    if (place.cell >= 0) cells_[place.cell] = Ref::create(object);
    switch (place.kind) {
      case Kind::Constant: return object == place.object.get();
      case Kind::Size:
        return is_number_like(object, place) && to_scalar(object)->toLong() == place.size.at(symbols_);
      case Kind::Object: return true;
      case Kind::Number:
        if (!is_number_like(object, place)) return false;
        values_[place.value] = *to_scalar(object);
        return true;
      case Kind::Tensor:
        if (!is_plain_tensor(object)) return false;
        // It is there already if the call was to return its own argument.
        if (values_[place.value].isTensor()) return values_[place.value].toTensor().is_same(unwrap(object));
        values_[place.value] = unwrap(object);
        return true;
      case Kind::Sequence: break;
    }
    if (as_object(Py_TYPE(object)) != place.object.get() ||
        PySequence_Fast_GET_SIZE(object) != std::ssize(place.items)) {
      return false;
    }
    PyObject** item = PySequence_Fast_ITEMS(object);
    return std::ranges::all_of(place.items,
                               [&](const Place& item_place) { return store(item_place, *item++); });
  }

  Ref load(const Place& place) {
    if (place.kind == Kind::Constant) return place.object;
    if (place.kind == Kind::Size) return make_int(place.size.at(symbols_));
    if (place.kind == Kind::Tensor) return wrap(values_[place.value].toTensor());
    Ref& cell = cells_[place.cell];
    if (place.kind == Kind::Sequence && !cell) {
      std::vector<Ref> items;
      items.reserve(place.items.size());
      for (const Place& item : place.items) items.push_back(load(item));
      cell = call_python(place.object, torchtrace::make_tuple(items));
    }
    return cell;
  }

  void release(std::span<const ir::ValueId> dead) {
    for (const ir::ValueId id : dead) values_[id] = {};
  }

  // Up to the next step that needs Python. False if the rest of the graph does.
  bool run_without_python(const Step*& step, const Step* end) {
    bool is_on_course = true;
    run_as_binding([&] {
      std::optional<WithoutGil> released;
      while (is_on_course && step != end && step->instruction->kind != ir::Instruction::Kind::Python &&
             !step->takes_signals) {
        if (!released && !step->is_brief) released.emplace();
        is_on_course = run_step(*step++);
      }
    });
    return is_on_course;
  }

  // Needs no GIL. False, with nothing released, if the graph must go on in Python after `last_node_`.
  bool run_step(const Step& step) {
    const ir::Function& function = plan_.lowered.function;
    const ir::Instruction& instruction = *step.instruction;
    switch (instruction.kind) {
      case ir::Instruction::Kind::Size:
        values_[instruction.results[0]] = function.values[instruction.results[0]].size->at(symbols_);
        break;
      case ir::Instruction::Kind::Retype:
        values_[instruction.results[0]] = values_[instruction.operands[0]];
        break;
      case ir::Instruction::Kind::Eager:
        has_had_effect_ = true;
        running_ = instruction.node;
        call_operator(instruction, {values_.data(), symbols_, frozen_, &running_}, stack_);
        if (instruction.call->facts->name == kCachedCast &&
            !values_[instruction.results[0]].toTensor().defined()) {
          fallback_ = {Fallback::Cause::Program, "autocast has cached a cast that passes no gradient on"};
          return false;
        }
        break;
      case ir::Instruction::Kind::Exit:
        last_node_ = instruction.node;
        if (step.mode_change != nullptr) {
          restore_modes(step.mode_change->modes);
          if (step.mode_change->clears_casts) at::autocast::clear_cache();
          has_had_effect_ = true;
        }
        for (const ir::ValueId id : instruction.checked) {
          if (!matches(values_[id].toTensor(), function.meta(id), symbols_)) return false;
        }
        if (step.modes != nullptr && current_modes() != *step.modes) return false;
        break;
      default:
        running_ = instruction.node;
        if (!run_fused(step)) return false;
    }
    release(step.released);
    return true;
  }

  bool run_fused(const Step& step) {
    using Cause = Fallback::Cause;
    const auto on_start = [&] { release(step.released_at_start); };
    const auto on_misprediction = [&](const std::string& what, bool has_had_effect) {
      fallback_ = {Cause::Fault, what};
      if (!has_had_effect && !has_had_effect_) throw Restart();
    };
    try {
      const StretchResult result =
          step.stretch->run({values_.data(), symbols_, frozen_, &running_}, {on_start, on_misprediction});
      kernels_run_ += result.kernels;
      replays_ += result.replays;
      switch (result.obstacle) {
        case Obstacle::Layout:
          fallback_ = {Cause::Program, "a tensor lacks some of its memory"};
          return false;
        case Obstacle::Overlap:
          fallback_ = {Cause::Overlap, "a tensor that is written overlaps another"};
          return false;
        case Obstacle::Number:
          fallback_ = {Cause::Program, "a number doesn't fit its tensor's dtype"};
          return false;
        case Obstacle::None: break;
      }
    } catch (const Restart&) {
      last_node_ = -1;
      return false;
    }
    has_had_effect_ = true;
    return true;
  }

  RunResult leave_plan() {
    std::vector<Ref> values = script_.input_values(arguments_);
    if (last_node_ >= 0) values[last_node_] = std::move(misfit_);
    for (NodeId id = 0; id <= last_node_; ++id) {
      if (!values[id] && script_.last_use[id] > last_node_) values[id] = load(places_[id]);
    }
    values_.clear();
    cells_.clear();
    if (!fallback_)
      fallback_ = {Fallback::Cause::Program, mention(script_.graph[last_node_]) + " did not do as planned"};
    return {script_.run_from(last_node_ + 1, std::move(values), script_.owner), std::move(fallback_),
            kernels_run_, replays_};
  }

  const Script& script_;
  const Plan& plan_;
  const std::vector<Place>& places_;
  std::span<PyObject* const> arguments_;
  SymbolValues symbols_;
  FrozenWeights* frozen_;
  std::vector<c10::IValue> values_;
  std::vector<Ref> cells_;
  Stack stack_;
  NodeId last_node_ = -1;  // whose exit was reached last
  Ref misfit_;             // its value, if that didn't fit its place
  NodeId running_ = -1;
  const ValueOf value_of_ = [this](NodeId id) { return load(places_[id]); };
  bool has_had_effect_ = false;
  int kernels_run_ = 0;
  int replays_ = 0;
  std::optional<Fallback> fallback_;
};

}  // namespace

RunResult run_plan(const Script& script, const Plan& plan, std::span<PyObject* const> arguments,
                   SymbolValues symbols, FrozenWeights* frozen) {
  return Run(script, plan, arguments, symbols, frozen).run();
}

}  // namespace torchtrace
