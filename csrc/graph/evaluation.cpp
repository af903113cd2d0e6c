#include "graph/evaluation.h"

#include "python/objects.h"

namespace torchtrace {
namespace {

int traverse_argument(const Argument& argument, visitproc visit, void* arg) {
  Py_VISIT(argument.constant.get());
  for (const Argument& item : argument.items) {
    if (const int status = traverse_argument(item, visit, arg)) return status;
  }
  return 0;
}

}  // namespace

Ref call_with_arguments(PyObject* callable, const Node& call, const ValueOf& value_of) {
  std::vector<Ref> values;
  std::vector<Ref> names;
  values.reserve(call.args.size() + call.kwargs.size());
  for (const Argument& argument : call.args) values.push_back(evaluate_argument(argument, value_of));
  for (const Keyword& keyword : call.kwargs) {
    names.push_back(keyword.name);
    values.push_back(evaluate_argument(keyword.value, value_of));
  }
  const std::vector<PyObject*> slots(values.begin(), values.end());
  const Ref keywords = names.empty() ? Ref() : torchtrace::make_tuple(names);
  if (callable != nullptr)
    return steal_or_throw(PyObject_Vectorcall(callable, slots.data(), call.args.size(), keywords));
  if (call.args.empty())
    throw_python(PyExc_TypeError, "the call of method " + repr_of(call.target) + " has no object");
  return steal_or_throw(PyObject_VectorcallMethod(call.target, slots.data(), call.args.size(), keywords));
}

Ref follow_path(PyObject* owner, PyObject* path) {
  const Ref names = steal_or_throw(PySequence_Tuple(steal_or_throw(PyUnicode_Split(path, "."_py, -1))));
  Ref object = Ref::create(owner);
  for (PyObject* name : tuple_items(names)) object = steal_or_throw(PyObject_GetAttr(object, name));
  return object;
}

int traverse_node(const Node& node, visitproc visit, void* arg) {
  Py_VISIT(node.target.get());
  for (const Argument& argument : node.args) {
    if (const int status = traverse_argument(argument, visit, arg)) return status;
  }
  for (const Keyword& keyword : node.kwargs) {
    if (const int status = traverse_argument(keyword.value, visit, arg)) return status;
  }
  return 0;
}

}  // namespace torchtrace
