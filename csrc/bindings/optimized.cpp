// The callable that optimize() returns. Cache hits are served from its vectorcall, with no hook installed.
#include <new>

#include "bindings/bindings.h"
#include "frame/dispatch.h"
#include "frame/stance.h"
#include "python/argument_list.h"
#include "python/finalization.h"
#include "python/frame_hook.h"
#include "python/members.h"
#include "python/objects.h"
#include "python/package.h"

namespace torchtrace {
namespace {

struct Optimized {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* func;  // a Python function
  PyObject* args;  // passed before the caller's own
  PyObject* shown;
  PyObject* owner;
  PyObject* options;
  PyObject* binds;  // whether it becomes a method when it is a class attribute
  PyObject* dict;
  PyObject* weak_references;
  Shared<Session>* session;

  std::array<PyObject**, 7> references() { return {&func, &args, &shown, &owner, &options, &binds, &dict}; }
};

Optimized& self_of(PyObject* object) { return *reinterpret_cast<Optimized*>(object); }

PyObject* call(PyObject* object, PyObject* const* args, std::size_t nargsf, PyObject* keywords) {
  return at_boundary([&] {
    const Optimized& self = self_of(object);
    if (self.func == nullptr)
      throw_python(PyExc_ReferenceError, "this optimized function has been collected");
    if (is_finalizing()) {  // the modules that capture needs may be gone
      Ref bound = Ref::create(self.func);
      for (PyObject* item : tuple_items(self.args)) bound = steal_or_throw(PyMethod_New(bound, item));
      return steal_or_throw(PyObject_Vectorcall(bound, args, nargsf, keywords));
    }
    if (!*self.session || (*self.session)->is_retired())
      *self.session = Session::find(self.owner, self.options);
    Shared<Session> session = *self.session;
    if (current_stance().forces_backend) {
      const HookScope unhooked(nullptr);
      session = Session::find(self.owner, call_python(package::forced_options(), self.options));
    }
    const std::span given(
        args, PyVectorcall_NARGS(nargsf) + (keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0));
    const auto prefix = tuple_items(self.args);
    if (prefix.empty()) return call_optimized(session, self.func, self.shown, given, keywords);
    return call_optimized(session, self.func, self.shown, ArgumentList(prefix, given).items(), keywords);
  });
}

// Optimized(func, args, shown, owner, options, binds)
PyObject* create(PyTypeObject* type, PyObject* args, PyObject* /*keywords*/) {
  return at_boundary([&] {
    std::array<PyObject*, 6> parts{};
    if (PyArg_ParseTuple(args, "O!O!O!OOO!", &PyFunction_Type, parts.data(), &PyTuple_Type, &parts[1],
                         &PyFunction_Type, &parts[2], &parts[3], &parts[4], &PyBool_Type, &parts[5]) == 0) {
      throw PythonError();
    }
    Ref object = steal_or_throw(type->tp_alloc(type, 0));
    Optimized& self = self_of(object);
    self.vectorcall = call;
    self.session = new Shared<Session>();
    for (std::size_t index = 0; index < parts.size(); ++index)
      *self.references()[index] = Py_NewRef(parts[index]);
    return object;
  });
}

int traverse(PyObject* object, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(object));
  for (PyObject** reference : self_of(object).references()) Py_VISIT(*reference);
  return 0;
}

int clear(PyObject* object) {
  for (PyObject** reference : self_of(object).references()) Py_XDECREF(std::exchange(*reference, nullptr));
  return 0;
}

void destroy(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  if (self_of(object).weak_references != nullptr) PyObject_ClearWeakRefs(object);
  clear(object);
  delete self_of(object).session;
  type->tp_free(object);
  Py_DECREF(type);
}

PyObject* bind_to_instance(PyObject* object, PyObject* instance, PyObject* /*type*/) {
  const bool binds = instance != nullptr && instance != Py_None && self_of(object).binds == Py_True;
  return binds ? PyMethod_New(object, instance) : Py_NewRef(object);
}

PyObject* represent(PyObject* object) {
  return PyUnicode_FromFormat("<optimized %R>", self_of(object).shown);
}

PyObject* reduce(PyObject* object, PyObject* /*unused*/) {
  return at_boundary([&] { return call_python(package::reduce_optimized(), object); });
}

PyObject* get_function(PyObject* object, void* /*closure*/) {
  return at_boundary([&] { return call_python(package::unbound(), object); });
}

// torch.export asks a `forward` for it.
PyObject* get_code(PyObject* object, void* /*closure*/) {
  return at_boundary([&] { return attribute(attribute(object, "_shown"), "__code__"); });
}

PyMemberDef members[] = {
    {"_func", T_OBJECT_EX, offsetof(Optimized, func), READONLY, nullptr},
    {"_args", T_OBJECT_EX, offsetof(Optimized, args), READONLY, nullptr},
    {"_shown", T_OBJECT_EX, offsetof(Optimized, shown), READONLY, nullptr},
    {"_owner", T_OBJECT_EX, offsetof(Optimized, owner), READONLY, nullptr},
    {"_options", T_OBJECT_EX, offsetof(Optimized, options), READONLY, nullptr},
    {"_binds", T_OBJECT_EX, offsetof(Optimized, binds), READONLY, nullptr},
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Optimized, vectorcall), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Optimized, dict), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Optimized, weak_references), READONLY, nullptr},
    {},
};
PyGetSetDef getsets[] = {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, nullptr, nullptr},
                         {"__func__", get_function, nullptr, nullptr, nullptr},
                         {"__code__", get_code, nullptr, nullptr, nullptr},
                         {}};
PyMethodDef methods[] = {{"__reduce__", reduce, METH_NOARGS, nullptr}, {}};

void bind_optimized(PyObject* module) {
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                         {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                         {Py_tp_clear, reinterpret_cast<void*>(clear)},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)},
                         {Py_tp_repr, reinterpret_cast<void*>(represent)},
                         {Py_tp_members, members},
                         {Py_tp_getset, getsets},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec = {
      "torchtrace._C.Optimized", sizeof(Optimized), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE, slots};
  check(PyModule_AddType(module, as_type(steal_or_throw(PyType_FromSpec(&spec)))));
}

const Binding binding(bind_optimized);

}  // namespace
}  // namespace torchtrace
