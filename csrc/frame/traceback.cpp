#include "frame/traceback.h"

#include <frameobject.h>

#include <algorithm>

#include "frame/graph_call.h"
#include "fx/fx.h"
#include "python/native_function.h"

namespace torchtrace {
namespace {

// The inputs may have been written to since the failure, so the second one has to be recognisably the same.
const Node* find_failed_operation(const PythonError& error, const Graph& graph,
                                  std::span<PyObject* const> inputs, std::span<const int> written) {
  const Isolation isolation;
  std::vector<Ref> own(inputs.size());
  std::ranges::transform(inputs, own.begin(), Ref::create<PyObject>);
  for (const int position : written) own[position] = copy_of(inputs[position]);
  const Ref failure =
      call_python(global<"torchtrace._fx.failure", "first_failure">(), to_fx(graph), make_list(own));
  if (failure.get() == Py_None) return nullptr;

  const Node& node = graph.nodes().at(PyLong_AsSize_t(tuple_items(failure)[0]));
  const auto can_fail = [](const Node& each) { return each.effects.can_fail_on_data; };
  const bool is_only_suspect = can_fail(node) && std::ranges::count_if(graph.nodes(), can_fail) == 1;
  return is_only_suspect || str_of(tuple_items(failure)[1]) == str_of(error.exception()) ? &node : nullptr;
}

}  // namespace

void add_to_traceback(const PythonError& error, const std::string& function, PyObject* filename, int line) {
  const Ref path = steal_or_throw(PyUnicode_EncodeFSDefault(filename));
  const Ref code = steal_or_throw(as_object(PyCode_NewEmpty(PyBytes_AsString(path), function.c_str(), line)));
  const Ref frame =
      steal_or_throw(as_object(PyFrame_New(PyThreadState_Get(), reinterpret_cast<PyCodeObject*>(code.get()),
                                           steal_or_throw(PyDict_New()), nullptr)));
  const Ref entry = call_python(as_object(&PyTraceBack_Type), attribute(error.exception(), "__traceback__"),
                                frame, make_int(0), make_int(line));
  check(PyException_SetTraceback(error.exception(), entry));
}

void add_failed_operation(const PythonError& error, const Graph& graph, std::span<PyObject* const> inputs,
                          std::span<const int> written) {
  const Node* node = nullptr;
  try {
    node = find_failed_operation(error, graph, inputs, written);
  } catch (const PythonError& other) {
    // The program's error matters more than one in looking for its place, such as no memory for the copies.
    if (!other.matches(PyExc_Exception)) throw;
  } catch (const std::exception&) {
    return;
  }
  for (const Origin* at = node != nullptr ? node->origin.get() : nullptr; at != nullptr;
       at = at->caller.get())
    add_to_traceback(error, str_of(at->function), at->filename, at->line);
}

}  // namespace torchtrace
