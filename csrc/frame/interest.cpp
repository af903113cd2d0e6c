#include "frame/interest.h"

#include <algorithm>

#include "python/frame_hook.h"
#include "python/native_function.h"
#include "trace/rules.h"

namespace torchtrace {
namespace {

using Interest = Site::Interest;

// A shallow search for a tensor or module among what an object refers to.
class Search {
 public:
  bool finds_in(PyObject* object) {
    if (!PyObject_IS_GC(object) || PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object))
      return false;
    if (is_tensor_type(Py_TYPE(object)) || PyObject_TypeCheck(object, (global_type<"torch.nn", "Module">())))
      return found_ = true;
    if (depth_ < kDeepest) {
      ++depth_;
      Py_TYPE(object)->tp_traverse(object, visit, this);
      --depth_;
    }
    return found_;
  }

 private:
  static constexpr int kDeepest = 3;

  static int visit(PyObject* object, void* self) {
    auto& search = *static_cast<Search*>(self);
    return search.budget_-- <= 0 || search.finds_in(object) ? 1 : 0;
  }

  int budget_ = 48;
  int depth_ = 0;
  bool found_ = false;
};

// A debugger must not step into the Python that decides, nor a profiler find it in a program without tensors.
class Unobserved {
 public:
  Unobserved() { PyThreadState_EnterTracing(thread_); }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved() { PyThreadState_LeaveTracing(thread_); }

 private:
  PyThreadState* thread_ = PyThreadState_Get();
};

Interest interest_in(PyObject* function) {
  const HookScope unhooked(nullptr);
  const Unobserved unobserved;
  const Code& code = decode(PyFunction_GET_CODE(function));
  if (owner_of(code) != Owner::User)
    return is_dynamo_wrapper(code) ? Interest::NorInItsCallees : Interest::Never;
  // It is called for one operation at a time, and would be compiled again for each.
  if (code.object->co_name == "__torch_function__"_py) return Interest::Never;
  const bool names_torch = std::ranges::any_of(code.instructions, [&](const Instruction& instruction) {
    PyObject* named = instruction.op == Op::LoadGlobal
                          ? PyDict_GetItem(PyFunction_GET_GLOBALS(function), instruction.object)
                          : nullptr;
    return named != nullptr && (named == global<"torch">() || Search().finds_in(named));
  });
  return names_torch ? Interest::Always : Interest::IfGivenTensors;
}

}  // namespace

bool is_interesting(Site& site, PyObject* function, std::span<PyObject* const> parameters) {
  if (site.interest == Interest::Unknown) site.interest = interest_in(function);
  if (site.is_closed && site.entries.empty()) return false;
  if (site.interest != Interest::IfGivenTensors) return site.interest == Interest::Always;
  const auto holds_tensors = [](PyObject* object) { return object != nullptr && Search().finds_in(object); };
  return std::ranges::any_of(parameters, holds_tensors) || holds_tensors(PyFunction_GET_CLOSURE(function));
}

}  // namespace torchtrace
