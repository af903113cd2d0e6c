#include "frame/reach.h"

#include "python/frame_hook.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"

namespace torchtrace {
namespace {

// A decorator that takes only *args has no `self` to tell by, but the function under it has.
bool runs_module(PyObject* function, std::span<PyObject* const> parameters) {
  if (parameters.empty() || parameters[0] == nullptr ||
      !PyObject_TypeCheck(parameters[0], (global_type<"torch.nn", "Module">()))) {
    return false;
  }
  return function == global<"torch.nn", "Module._wrapped_call_impl">() ||
         function == find_in_mro(Py_TYPE(parameters[0]), "forward"_py) ||
         reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function))->co_name == "forward"_py;
}

}  // namespace

const Reach::Target* Reach::target_of(PyObject* function, std::span<PyObject* const> parameters) {
  if (!runs_module(function, parameters)) return nullptr;
  PyObject* module = parameters[0];
  const auto found = targets_.find(module);
  if (found != targets_.end() && !found->second.session->is_retired()) return &found->second;

  const HookScope unhooked(nullptr);
  if (module != root_) {
    if (!parts_) parts_ = call_python(package::parts_of(), root_);
    if (PyDict_GetItem(parts_, steal_or_throw(PyLong_FromVoidPtr(module))) == nullptr) return nullptr;
  }
  Ref shown = call_python(package::note_reached(), root_, module);
  return &(targets_[module] = {Session::find(module, options_), std::move(shown)});
}

}  // namespace torchtrace
