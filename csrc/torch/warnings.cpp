#include "torch/warnings.h"

#include <utility>

#include "python/objects.h"

namespace torchtrace {
namespace {

thread_local WarningTrap* active_trap = nullptr;

Ref current_filters() {
  static PyObject* const warnings = imported("warnings").release();
  // From Python 3.14 the list may belong to the current context.
  static PyObject* const getter = optional_attribute(warnings, "_get_filters").release();
  return getter != nullptr ? call_python(getter) : attribute(warnings, "filters");
}

}  // namespace

PyObject* WarningTrap::match(PyObject* /*self*/, PyObject* /*message*/) {
  if (active_trap != nullptr) active_trap->caught_any_ = true;
  return make_bool(active_trap != nullptr).release();
}

// An "ignore" filter. In place of a regular expression it has an object whose match() asks which thread
// warns.
PyObject* WarningTrap::filter() {
  static PyMethodDef definition = {"match", match, METH_O, nullptr};
  static PyObject* const entry = [] {
    const Ref pattern = call_python(imported("types", "SimpleNamespace"));
    check(PyObject_SetAttrString(pattern, "match", steal_or_throw(PyCFunction_New(&definition, nullptr))));
    return make_tuple({make_str("ignore"), pattern, Ref::create(PyExc_Warning), none(), make_int(0)})
        .release();
  }();
  return entry;
}

WarningTrap::WarningTrap() : filters_(current_filters()) {
  check(PyList_Insert(filters_, 0, filter()));
  outer_ = std::exchange(active_trap, this);
}

WarningTrap::~WarningTrap() {
  active_trap = outer_;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(filters_.get()); ++i) {
    if (PyList_GET_ITEM(filters_.get(), i) != filter()) continue;
    if (PyList_SetSlice(filters_, i, i + 1, nullptr) < 0) PyErr_Clear();
    return;
  }
}

}  // namespace torchtrace
