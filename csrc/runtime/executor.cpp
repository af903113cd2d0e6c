// The Python callable that holds a graph and its plans.
#include "runtime/executor.h"

#include <structmember.h>

#include <cstddef>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/evaluation.h"
#include "python/objects.h"
#include "runtime/plan.h"
#include "runtime/run.h"

namespace torchtrace {
namespace {

// Inputs of yet other kinds are interpreted, which costs less than a plan that is used once.
constexpr std::size_t kPlanLimit = 64;
// Planning takes as long as a plan saves in several calls, so other sizes are interpreted until they recur.
constexpr int kSightingsForPlan = 8;
constexpr std::size_t kSightingLimit = 4096;

void check_count(const Script& script, std::size_t given) {
  if (given == script.inputs.size()) return;
  throw_python(PyExc_TypeError, "the graph takes " + std::to_string(script.inputs.size()) + " inputs but " +
                                    std::to_string(given) + " were given");
}

struct Executor {
  Script script;
  bool is_guarded;
  // Only ever appended to, under the GIL, so a running call's plan stays where it is.
  std::vector<std::unique_ptr<const Plan>> plans{};
  std::unordered_map<std::string, int> sightings{};  // of inputs that have no plan

  bool is_recurring(std::span<PyObject* const> arguments) {
    // The first plan tells which inputs differ from its own, so that weights need no description.
    std::string key;
    const Plan& first = *plans.front();
    const Expectation* expectation = first.expected_inputs.data();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (first.places[script.inputs[i]].kind != Place::Kind::Tensor ||
          matches(arguments[i], *expectation++->meta))
        continue;
      const TensorMeta meta = describe(arguments[i]).value_or(TensorMeta());
      for (const std::int64_t size : meta.sizes) key += std::to_string(size) + ",";
    }
    if (sightings.size() >= kSightingLimit) sightings.clear();
    return key.empty() || ++sightings[key] >= kSightingsForPlan;
  }

  // Null if the call must be interpreted.
  const Plan* plan_for(std::span<PyObject* const> arguments) {
    if (is_guarded && !plans.empty()) return plans.front().get();
    const Modes modes = current_modes();
    if (modes.intercepted) return nullptr;
    for (const auto& plan : plans) {
      if (plan->modes == modes && fits(script, *plan, arguments)) return plan.get();
    }
    if (plans.size() >= kPlanLimit || (!plans.empty() && !is_recurring(arguments))) return nullptr;
    auto plan = std::make_unique<const Plan>(make_plan(script, arguments));
    return plans.emplace_back(std::move(plan)).get();
  }
};

struct NativeCallable {
  PyObject_HEAD vectorcallfunc vectorcall;
  Executor* executor;
  int operations;
  int python_operations;
  int fused_operations;
  int kernels;
  Py_ssize_t unplanned_calls;
};

NativeCallable& as_callable(PyObject* self) { return *reinterpret_cast<NativeCallable*>(self); }

PyObject* call(PyObject* self, PyObject* const* args, std::size_t count, PyObject* keywords) {
  return at_boundary([&] {
    NativeCallable& callable = as_callable(self);
    if (callable.executor == nullptr)
      throw_python(PyExc_ReferenceError, "the graph has been garbage collected");
    if (keywords != nullptr && PyTuple_GET_SIZE(keywords) > 0) {
      throw_python(PyExc_TypeError, "the graph takes its inputs by position");
    }
    const std::span arguments(args, static_cast<std::size_t>(PyVectorcall_NARGS(count)));
    const Script& script = callable.executor->script;
    check_count(script, arguments.size());
    const Plan* plan = callable.executor->plan_for(arguments);
    RunResult result =
        plan != nullptr ? run_plan(script, *plan, arguments) : RunResult{interpret(script, arguments), false};
    if (!result.followed_plan) ++callable.unplanned_calls;
    return std::move(result.value);
  });
}

// The module, and functions that the graph calls, may well refer back to this callable.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  const Executor* executor = as_callable(self).executor;
  if (executor == nullptr) return 0;
  Py_VISIT(executor->script.owner.get());
  for (const Node& node : executor->script.graph.nodes()) {
    if (const int status = traverse_node(node, visit, arg)) return status;
  }
  return 0;
}

int clear(PyObject* self) {
  delete std::exchange(as_callable(self).executor, nullptr);
  return 0;
}

void deallocate(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyTypeObject* callable_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(NativeCallable, vectorcall), READONLY, nullptr},
      {"operations", T_INT, offsetof(NativeCallable, operations), READONLY, "The graph's calls."},
      {"python_operations", T_INT, offsetof(NativeCallable, python_operations), READONLY,
       "Those that go through Python, for inputs like the examples."},
      {"fused_operations", T_INT, offsetof(NativeCallable, fused_operations), READONLY,
       "The ATen calls that fused kernels replace, for such inputs."},
      {"kernels", T_INT, offsetof(NativeCallable, kernels), READONLY, "How many kernels those are."},
      {"unplanned_calls", T_PYSSIZET, offsetof(NativeCallable, unplanned_calls), READONLY,
       "How many calls had no plan or left it, and finished through Python."},
      {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {.name = "torchtrace._C.NativeGraph",
                             .basicsize = sizeof(NativeCallable),
                             .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                                      Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             .slots = slots};
  static PyTypeObject* type = nullptr;  // an initializer's lock could deadlock with the GIL
  if (type == nullptr) type = as_type(steal_or_throw(PyType_FromSpec(&spec)).release());
  return type;
}

}  // namespace

NativeGraph compile_native(const Graph& graph, PyObject* owner, std::span<PyObject* const> examples,
                           bool guarded) {
  auto executor = std::make_unique<Executor>(Executor{Script(graph, owner), guarded});
  check_count(executor->script, examples.size());
  const Plan* plan = executor->plan_for(examples);

  NativeGraph native{steal_or_throw(PyType_GenericAlloc(callable_type(), 0)), graph.operation_count()};
  NativeCallable& callable = as_callable(native.callable);
  callable.vectorcall = call;
  callable.executor = executor.release();
  callable.operations = native.operations;
  callable.python_operations = native.python_operations =
      plan != nullptr ? plan->python_operations : native.operations;
  callable.fused_operations = plan != nullptr ? plan->fused_operations : 0;
  callable.kernels = plan != nullptr ? plan->kernels : 0;
  return native;
}

}  // namespace torchtrace
