#include "runtime/run.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "graph/evaluation.h"
#include "infer/lowering.h"
#include "infer/targets.h"
#include "python/objects.h"
#include "runtime/shortcut.h"

namespace torchtrace {
namespace {

using Kind = Place::Kind;

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(thread_); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* thread_;
};

bool is_number_like(PyObject* object, const Place& place) {
  return Py_TYPE(object) == Py_TYPE(place.object.get()) && to_scalar(object).has_value();
}

Ref call_node(const Script& script, const Node& node, const ValueOf& value_of) {
  switch (node.kind) {
    case Node::Kind::GetAttr: return script.look_up(node);
    case Node::Kind::CallModule: return call_with_arguments(script.look_up(node), node, value_of);
    case Node::Kind::CallMethod: return call_with_arguments(nullptr, node, value_of);
    default: return call_with_arguments(node.target, node, value_of);
  }
}

// Calls the nodes from `first` on. `values` has those of the earlier nodes that are still needed.
Ref interpret_from(const Script& script, NodeId first, std::vector<Ref> values) {
  const ValueOf value_of = [&](NodeId id) { return values[id]; };
  for (NodeId id = first; id < script.output; ++id) {
    const Node& node = script.graph[id];
    if (node.kind == Node::Kind::Input) continue;
    values[id] = call_node(script, node, value_of);
    const auto release_if_dead = [&](NodeId used) {
      if (script.last_use[used] == id) values[used] = {};
    };
    for_each_use(node, release_if_dead);
    release_if_dead(id);
  }
  return evaluate_argument(script.graph[script.output].args[0], value_of);
}

std::vector<Ref> input_values(const Script& script, std::span<PyObject* const> arguments) {
  std::vector<Ref> values(script.graph.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) values[script.inputs[i]] = Ref::create(arguments[i]);
  return values;
}

class Run {
 public:
  Run(const Script& script, const Plan& plan, std::span<PyObject* const> arguments)
      : script_(script),
        plan_(plan),
        arguments_(arguments),
        registers_(plan.register_count),
        cells_(plan.cell_count) {}

  RunResult run() {
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      if (!store(plan_.places[script_.inputs[i]], arguments_[i]))
        return {interpret(script_, arguments_), false};
    }
    const ValueOf value_of = [this](NodeId id) { return load(plan_.places[id]); };
    const Step* const end = plan_.steps.data() + plan_.steps.size();
    for (const Step* step = plan_.steps.data(); step != end;) {
      const Step* const first = step;
      if (step->program != nullptr) {
        bool is_on_course = true;
        run_as_binding([&] {
          const WithoutGil released;
          while (is_on_course && step != end && step->program != nullptr) {
            if (const Step* const after = try_shortcut(step); after != step) {
              step = after;
            } else if (is_on_course = run_natively(*step); is_on_course) {
              ++step;
            }
          }
        });
        if (!is_on_course) return abandon_after(step->node, value_of(step->node));
      } else {
        Ref result = call_node(script_, script_.graph[step->node], value_of);
        if (!store(plan_.places[step->node], result) || !finish(*step))
          return abandon_after(step->node, std::move(result));
        ++step;
      }
      for (const Step& done : std::span(first, step)) {
        for (const int cell : done.released_cells) cells_[cell] = {};
      }
    }
    return {evaluate_argument(script_.graph[script_.output].args[0], value_of)};
  }

 private:
  // False if the object is not what the place was planned for.
  bool store(const Place& place, PyObject* object) {
    if (place.cell >= 0) cells_[place.cell] = Ref::create(object);
    switch (place.kind) {
      case Kind::Constant: return object == place.object.get();
      case Kind::Object: return true;
      case Kind::Number:
        if (!is_number_like(object, place)) return false;
        registers_[place.reg] = *to_scalar(object);
        return true;
      case Kind::Tensor:
        if (!is_plain_tensor(object)) return false;
        // The register is in use if the call was to return its own argument.
        if (registers_[place.reg].isTensor()) return registers_[place.reg].toTensor().is_same(unwrap(object));
        registers_[place.reg] = unwrap(object);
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
    if (place.kind == Kind::Tensor) return wrap(registers_[place.reg].toTensor());
    Ref& cell = cells_[place.cell];
    if (place.kind == Kind::Sequence && !cell) {
      std::vector<Ref> items;
      items.reserve(place.items.size());
      for (const Place& item : place.items) items.push_back(load(item));
      cell = call_python(place.object, torchtrace::make_tuple(items));
    }
    return cell;
  }

  // Returns the step after those that the shortcut did. Needs no GIL.
  const Step* try_shortcut(const Step* first) {
    if (!first->shortcut || !first->shortcut->run(registers_.data())) return first;
    const std::span done(first, first->shortcut->step_count());
    for (const Step& step : done) {
      for (const int reg : step.released_registers) registers_[reg] = {};
    }
    return first + done.size();
  }

  // Needs no GIL.
  bool run_natively(const Step& step) {
    const int* slots = step.registers.data();
    for (const AtenCall& call : step.program->calls) {
      replay(call, slots, registers_.data(), stack_);
      for (const int slot : call.released) registers_[slots[slot]] = {};
    }
    return finish(step);
  }

  // False if the step's results are not as planned. Then nothing is released.
  bool finish(const Step& step) {
    for (const auto& [reg, meta] : step.expected) {
      if (registers_[reg].isTensor() && !matches(registers_[reg].toTensor(), *meta)) return false;
    }
    if (step.expected_modes && current_modes() != *step.expected_modes) return false;
    for (const int reg : step.released_registers) registers_[reg] = {};
    return true;
  }

  RunResult abandon_after(NodeId done, Ref result) {
    std::vector<Ref> values = input_values(script_, arguments_);
    for (NodeId id = 0; id < done; ++id) {
      if (!values[id] && script_.last_use[id] > done) values[id] = load(plan_.places[id]);
    }
    values[done] = std::move(result);
    registers_.clear();
    cells_.clear();
    return {interpret_from(script_, done + 1, std::move(values)), false};
  }

  const Script& script_;
  const Plan& plan_;
  std::span<PyObject* const> arguments_;
  std::vector<c10::IValue> registers_;
  std::vector<Ref> cells_;
  Stack stack_;
};

}  // namespace

bool fits(const Script& script, const Plan& plan, std::span<PyObject* const> arguments) {
  const Expectation* expectation = plan.expected_inputs.data();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Place& place = plan.places[script.inputs[i]];
    if (place.kind == Kind::Number && !is_number_like(arguments[i], place)) return false;
    // The plan would be right, but slower than one of its own.
    if (place.kind == Kind::Object && is_plain_tensor(arguments[i]) && describe(arguments[i])) return false;
    if (place.kind == Kind::Tensor &&
        !(is_plain_tensor(arguments[i]) && matches(arguments[i], *expectation++->meta))) {
      return false;
    }
  }
  return true;
}

RunResult run_plan(const Script& script, const Plan& plan, std::span<PyObject* const> arguments) {
  return Run(script, plan, arguments).run();
}

Ref interpret(const Script& script, std::span<PyObject* const> arguments) {
  return interpret_from(script, 0, input_values(script, arguments));
}

}  // namespace torchtrace
