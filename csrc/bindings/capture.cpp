// The functions behind `with optimize(...)`, an optimized module's methods, and the switches.
#include <algorithm>

#include "bindings/bindings.h"
#include "frame/hook.h"
#include "frame/stubs.h"
#include "log/log.h"
#include "python/frame_hook.h"
#include "python/native_function.h"
#include "torch/profiler.h"

namespace torchtrace {
namespace {

Ref begin(Positional args) {
  begin_capture(args[0]);
  return none();
}

Ref end(Positional args) {
  end_capture(args[0]);
  return none();
}

// call_disabled(function, args, kwargs)
Ref call_disabled(Positional args) {
  if (!PyTuple_Check(args[1]) || !PyDict_Check(args[2]))
    throw_python(PyExc_TypeError, "expected a tuple and a dict");
  const HookScope unhooked(nullptr);
  return steal_or_throw(PyObject_Call(args[0], args[1], args[2]));
}

// call_skipping(skipped, function, args, kwargs)
Ref skip(Positional args) {
  if (!PyTuple_Check(args[0]) || !PyTuple_Check(args[2]) || !PyDict_Check(args[3]))
    throw_python(PyExc_TypeError, "expected two tuples and a dict");
  return call_skipping(args[0], args[1], args[2], args[3]);
}

// call_reaching(module, options, function, /, *args, **kwargs). Python in its place would be a frame more.
PyObject* reach(PyObject* /*self*/, PyObject* args, PyObject* keywords) {
  return at_boundary([&] {
    const auto given = tuple_items(args);
    if (given.size() < 3) throw_python(PyExc_TypeError, "too few arguments");
    return call_reaching(given[0], given[1], given[2], tuple_of(given.subspan(3)), keywords);
  });
}

// The tracer answers True.
Ref is_traced(Positional /*args*/) { return make_bool(false); }

Ref set_timing(Positional args) {
  GraphTimer::is_on = args[0] == Py_True;
  return none();
}

Ref spare_sessions(Positional args) {
  Session::spared = static_cast<int>(PyLong_AsLong(args[0]));
  return none();
}

Ref reset(Positional /*args*/) {
  Session::reset_all();
  return none();
}

// stubs() lists all. stubs(owner, code) lists the owner's, and those made for the code under `with`.
Ref stubs(Positional args) {
  std::vector<Ref> found;
  for (const auto& session : Session::all()) {
    std::ranges::copy_if(session->stubs, std::back_inserter(found), [&](const Ref& stub) {
      return args.size() < 2 || session->belongs_to(args[0]) ||
             (session->is_ambient() && stub_of(stub).subject.code.get() == args[1]);
    });
  }
  std::ranges::sort(found, {}, [](const Ref& stub) { return stub_of(stub).number; });
  return make_list(found);
}

Ref set_logs(Positional args) {
  log::set_topics(str_of(args[0]));
  return none();
}

void bind_capture(PyObject* module) {
  check(PyModule_AddType(module, stub_type()));
  add_function<begin, 1>(module, "begin_capture");
  add_function<end, 1>(module, "end_capture");
  add_function<call_disabled, 3>(module, "call_disabled");
  add_function<skip, 4>(module, "call_skipping");
  static PyMethodDef with_keywords[] = {
      {"call_reaching", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(reach)),
       METH_VARARGS | METH_KEYWORDS, nullptr},
      {}};
  check(PyModule_AddFunctions(module, with_keywords));
  add_function<is_traced, 0>(module, "is_traced");
  add_function<set_timing, 1>(module, "set_timing");
  add_function<spare_sessions, 1>(module, "spare_sessions");
  add_function<reset, 0>(module, "reset");
  add_function<stubs, 0>(module, "stubs");
  add_function<set_logs, 1>(module, "set_logs");
}

const Binding binding(bind_capture);

}  // namespace
}  // namespace torchtrace
