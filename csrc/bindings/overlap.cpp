// The check that torchtrace/_backends/aot_limits.py makes on each call of a graph that writes to its inputs.
#include "torch/overlap.h"

#include <vector>

#include "bindings/bindings.h"
#include "python/native_function.h"

namespace torchtrace {
namespace {

// writes_to_shared_memory(inputs, written)
Ref check_overlap(Positional args) {
  if (!PyTuple_Check(args[0]) || !PyTuple_Check(args[1]))
    throw_python(PyExc_TypeError, "expected two tuples");
  std::vector<std::size_t> written;
  for (PyObject* position : tuple_items(args[1])) {
    written.push_back(PyLong_AsSize_t(position));
    if (PyErr_Occurred() != nullptr) throw PythonError();
  }
  return make_bool(writes_to_shared_memory(tuple_items(args[0]), written));
}

void bind_overlap(PyObject* module) { add_function<check_overlap, 2>(module, "writes_to_shared_memory"); }

const Binding binding(bind_overlap);

}  // namespace
}  // namespace torchtrace
