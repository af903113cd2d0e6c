#include "runtime/callable.h"

#include <structmember.h>

#include <algorithm>
#include <cstddef>
#include <utility>

#include "python/objects.h"

namespace torchtrace {
namespace {

struct NativeCallable {
  PyObject_HEAD vectorcallfunc vectorcall;
  Executor* executor;
};

NativeCallable& as_callable(PyObject* self) { return *reinterpret_cast<NativeCallable*>(self); }

Executor& executor_in(PyObject* self) {
  Executor* executor = as_callable(self).executor;
  if (executor == nullptr) throw_python(PyExc_ReferenceError, "the graph has been garbage collected");
  return *executor;
}

PyObject* call(PyObject* self, PyObject* const* args, std::size_t count, PyObject* keywords) {
  return at_boundary([&] {
    if (keywords != nullptr && PyTuple_GET_SIZE(keywords) > 0) {
      throw_python(PyExc_TypeError, "the graph takes its inputs by position");
    }
    return executor_in(self).run({args, static_cast<std::size_t>(PyVectorcall_NARGS(count))});
  });
}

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
  const Executor* executor = as_callable(self).executor;
  return executor != nullptr ? executor->traverse(visit, arg) : 0;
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
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(NativeCallable, vectorcall), READONLY, nullptr}, {}};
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
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_members, members},
                                {Py_tp_getset, getters},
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

Ref make_callable(Executor executor) {
  Ref callable = steal_or_throw(PyType_GenericAlloc(callable_type(), 0));
  as_callable(callable).vectorcall = call;
  as_callable(callable).executor = new Executor(std::move(executor));
  return callable;
}

const Executor* executor_of(PyObject* object) {
  return object != nullptr && Py_IS_TYPE(object, callable_type()) ? as_callable(object).executor : nullptr;
}

}  // namespace torchtrace
