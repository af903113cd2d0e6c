// A C++ object as a Python callable that owns it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "python/members.h"
#include "python/native_function.h"

namespace torchtrace {

template <typename T>
struct Box {
  PyObject_HEAD vectorcallfunc vectorcall;
  T* owned;

  // Null once the collector has emptied the box.
  static T* contents_or_null(PyObject* box) { return reinterpret_cast<Box*>(box)->owned; }

  static T& contents(PyObject* box) {
    if (contents_or_null(box) == nullptr) throw_python(PyExc_ReferenceError, "it has been garbage collected");
    return *contents_or_null(box);
  }

  // With a Py_tp_traverse among the slots, the collector tracks the boxes, and may empty them.
  static PyTypeObject* make_type(const char* name, std::vector<PyType_Slot> slots) {
    static PyMemberDef members[] = {
        {"__vectorcalloffset__", T_PYSSIZET, offsetof(Box, vectorcall), READONLY, nullptr}, {}};
    unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                     Py_TPFLAGS_DISALLOW_INSTANTIATION;
    if (std::ranges::count(slots, Py_tp_traverse, &PyType_Slot::slot) > 0) {
      flags |= Py_TPFLAGS_HAVE_GC;
      slots.push_back({Py_tp_clear, reinterpret_cast<void*>(clear)});
    }
    slots.insert(slots.end(), {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                               {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                               {Py_tp_members, members},
                               {}});
    PyType_Spec spec = {name, sizeof(Box), 0, flags, slots.data()};
    return as_type(steal_or_throw(PyType_FromSpec(&spec)).release());
  }

  template <Ref (*Call)(PyObject* box, Positional)>
  static Ref make(PyTypeObject* type, T contents) {
    Ref object = steal_or_throw(PyType_GenericAlloc(type, 0));
    Box& box = *reinterpret_cast<Box*>(object.get());
    box.vectorcall = [](PyObject* self, PyObject* const* args, std::size_t count, PyObject* keywords) {
      return at_boundary([&] {
        if (keywords != nullptr && PyTuple_GET_SIZE(keywords) > 0)
          throw_python(PyExc_TypeError, "a " + type_name(Py_TYPE(self)) + " takes its inputs by position");
        return Call(self, {args, static_cast<std::size_t>(PyVectorcall_NARGS(count))});
      });
    };
    box.owned = new T(std::move(contents));
    return object;
  }

 private:
  static int clear(PyObject* box) {
    delete std::exchange(reinterpret_cast<Box*>(box)->owned, nullptr);
    return 0;
  }

  static void destroy(PyObject* box) {
    PyTypeObject* type = Py_TYPE(box);
    if (PyType_IS_GC(type)) PyObject_GC_UnTrack(box);
    clear(box);
    type->tp_free(box);
    Py_DECREF(type);
  }
};

}  // namespace torchtrace
