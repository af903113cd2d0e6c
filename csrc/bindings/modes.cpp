// The mode setter that PyTorch lacks.
#include "bindings/bindings.h"
#include "python/native_function.h"
#include "torch/inference_mode.h"

namespace torchtrace {
namespace {

Ref set_inference(Positional args) {
  const auto flag = [&](std::size_t index) { return check(PyObject_IsTrue(args[index])) != 0; };
  set_inference_mode(flag(0), flag(1), flag(2));
  return none();
}

void bind_modes(PyObject* module) { add_function<set_inference, 3>(module, "set_inference_mode"); }

const Binding binding(bind_modes);

}  // namespace
}  // namespace torchtrace
