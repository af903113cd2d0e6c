// What the Python half of the pipeline needs in order to export, verify and instrument graphs.
#include "bindings/bindings.h"
#include "frame/graph_call.h"
#include "frame/stubs.h"
#include "frame/whole.h"
#include "fx/fx.h"
#include "python/native_function.h"

namespace torchtrace {
namespace {

Stub& compiled_stub(PyObject* object) {
  if (!Py_IS_TYPE(object, stub_type()) || stub_of(object).kind != Stub::Kind::Compiled)
    throw_python(PyExc_TypeError, "expected a compiled stub");
  return stub_of(object);
}

Ref as_tuple(PyObject* sequence) { return steal_or_throw(PySequence_Tuple(sequence)); }

// trace_whole((function, *parameters), scratch, owner, options, reads_data, has_free_sizes). With options,
// the stub is listed for as long as its owner lives.
Ref trace_whole_call(Positional args) {
  const Ref call = as_tuple(args[0]);
  const auto arguments = tuple_items(call);
  if (arguments.empty() || !PyFunction_Check(arguments[0]) ||
      decode(PyFunction_GET_CODE(arguments[0])).parameter_count() != std::ssize(arguments) - 1) {
    throw_python(PyExc_TypeError, "expected a function and a value for each of its parameters");
  }
  const Shared<Session> session = args[3] != Py_None ? Session::find(args[2], args[3]) : nullptr;
  return trace_whole(arguments, tuple_items(as_tuple(args[1])), session.get(), args[4] == Py_True,
                     args[5] == Py_True);
}

// traced_graph(stub, inputs): a new GraphModule, free of the edits made to the stub's own.
Ref traced_graph(Positional args) {
  return to_fx(compiled_stub(args[0]).graph, tuple_items(as_tuple(args[1])));
}

// set_graph(stub, gm)
Ref set_graph(Positional args) {
  compiled_stub(args[0]).graph_module = Ref::create(args[1]);
  return none();
}

Ref copy_tensor(Positional args) {
  if (!is_tensor_type(Py_TYPE(args[0])) && !Py_IS_TYPE(args[0], (global_type<"torch", "Generator">())))
    throw_python(PyExc_TypeError, "expected a tensor or a generator");
  return copy_of(args[0]);
}

Ref call_isolated(Positional args) {
  const Isolation isolation;
  return call_python(args[0]);
}

// call_holding(lock, fn). On Python 3.14, an interrupt can come between a `with` statement taking a lock and
// its block, and the lock is then never released. Here no bytecode runs in between.
Ref call_holding(Positional args) {
  const Ref release = steal_or_throw(PyObject_GetAttr(args[0], "release"_py));
  steal_or_throw(PyObject_CallMethodNoArgs(args[0], "acquire"_py));
  Ref result;
  try {
    result = call_python(args[1]);
  } catch (const PythonError&) {
    call_python(release);
    throw;
  }
  call_python(release);
  return result;
}

void bind_pipeline(PyObject* module) {
  add_function<trace_whole_call, 6>(module, "trace_whole");
  add_function<traced_graph, 2>(module, "traced_graph");
  add_function<set_graph, 2>(module, "set_graph");
  add_function<copy_tensor, 1>(module, "copy_of");
  add_function<call_isolated, 1>(module, "call_isolated");
  add_function<call_holding, 2>(module, "call_holding");
}

const Binding binding(bind_pipeline);

}  // namespace
}  // namespace torchtrace
