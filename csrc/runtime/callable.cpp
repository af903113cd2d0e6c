#include "runtime/callable.h"

#include <algorithm>
#include <utility>

#include "python/box.h"

namespace torchtrace {
namespace {

Executor& executor_in(PyObject* self) { return Box<Executor>::contents(self); }

Ref call(PyObject* self, Positional inputs) { return executor_in(self).run(inputs); }

template <auto kCount>
PyObject* get_count(PyObject* self, void* /*closure*/) {
  return at_boundary([&] { return make_int(executor_in(self).account().*kCount); });
}

PyObject* get_operations(PyObject* self, void* /*closure*/) {
  return at_boundary([&] { return make_int(executor_in(self).script().graph.operation_count()); });
}

PyObject* get_fallbacks(PyObject* self, void* /*closure*/) {
  return at_boundary([&] {
    Ref counts = steal_or_throw(PyDict_New());
    for (const auto& [reason, count] : executor_in(self).account().fallbacks)
      check(PyDict_SetItem(counts, make_str(reason), make_int(count)));
    return counts;
  });
}

PyObject* get_text(PyObject* self, void* /*closure*/) {
  return at_boundary([&] { return make_str(executor_in(self).text()); });
}

PyObject* get_launches(PyObject* self, void* /*closure*/) {
  return at_boundary([&] {
    std::vector<Ref> rows;
    for (const Launch& launch : executor_in(self).launches()) {
      std::vector<Ref> turns(launch.turns.size());
      std::ranges::transform(launch.turns, turns.begin(), [](int turn) { return make_int(turn); });
      rows.push_back(make_tuple({make_int(static_cast<int>(launch.kind)), make_str(launch.name),
                                 make_list(turns), make_bool(launch.is_backward)}));
    }
    return make_list(rows);
  });
}

// The module, and functions that the graph calls, may well refer back to this callable.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  const Executor* executor = Box<Executor>::contents_or_null(self);
  return executor != nullptr ? executor->traverse(visit, arg) : 0;
}

PyTypeObject* callable_type() {
  using Account = Executor::Account;
  static PyGetSetDef getters[] = {
      {"operations", get_operations, nullptr, "The graph's calls."},
      {"python_operations", get_count<&Account::python_operations>, nullptr,
       "Those that go through Python, for inputs like the examples."},
      {"fused_operations", get_count<&Account::fused_operations>, nullptr,
       "The ATen calls that fused kernels replace, for such inputs."},
      {"kernels", get_count<&Account::kernels>, nullptr, "How many kernels those are."},
      {"plans", get_count<&Account::plans>, nullptr, "How many plans have been made."},
      {"kernels_run", get_count<&Account::kernels_run>, nullptr,
       "How many fused kernels all calls have run."},
      {"replays", get_count<&Account::replays>, nullptr, "How many CUDA graphs all calls have replayed."},
      {"fallbacks", get_fallbacks, nullptr, "How many calls finished through Python, by reason."},
      {"launches", get_launches, nullptr, "What the plan that was used last runs; see runtime/launches.h."},
      {"ir", get_text, nullptr, "The ATen IR of the plan that was used last."},
      {}};
  static PyTypeObject* type = nullptr;  // an initializer's lock could deadlock with the GIL
  if (type == nullptr) {
    type = Box<Executor>::make_type(
        "torchtrace._C.NativeGraph",
        {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {Py_tp_getset, getters}});
  }
  return type;
}

}  // namespace

Ref make_callable(Executor executor) {
  return Box<Executor>::make<call>(callable_type(), std::move(executor));
}

const Executor* executor_of(PyObject* object) {
  return object != nullptr && Py_IS_TYPE(object, callable_type()) ? Box<Executor>::contents_or_null(object)
                                                                  : nullptr;
}

}  // namespace torchtrace
