#include "frame/recheck.h"

#include "frame/stubs.h"
#include "python/introspection.h"
#include "python/native_function.h"

namespace torchtrace {
namespace {

thread_local Recheck* innermost = nullptr;

}  // namespace

Recheck::Recheck(const Entry& entry, std::span<PyObject* const> arguments, PyObject* inputs)
    : entry_(entry),
      arguments_(arguments),
      inputs_(inputs),
      had_other_threads_(has_other_threads()),
      outer_(std::exchange(innermost, this)) {}

Recheck::~Recheck() { innermost = outer_; }

PyObject* Recheck::begin_updates() { return native_function<begin, 0>("begin_updates"); }
PyObject* Recheck::end_updates() { return native_function<end, 0>("end_updates"); }

Ref Recheck::begin(Positional /*args*/) {
  if (innermost == nullptr || !(innermost->had_other_threads_ || has_other_threads()))
    return make_bool(false);
  innermost->pause_.emplace();
  if (!innermost->passes()) {
    PyObject* compiled = innermost->entry_.compiled;
    compiled != nullptr ? stub_of(compiled).call->discard_if_possible() : leave_frame_to_python();
  }
  return make_bool(true);
}

Ref Recheck::end(Positional /*args*/) {
  if (innermost != nullptr) innermost->pause_.reset();
  return none();
}

bool Recheck::passes() {
  const FunctionModesSuspended suspended(entry_.guards->modes);
  fresh_inputs_ = entry_.checker->check(arguments_, entry_.guards->modes);
  if (!fresh_inputs_) return false;

  PyObject** used = PySequence_Fast_ITEMS(inputs_);
  PyObject** found = PySequence_Fast_ITEMS(fresh_inputs_.get());
  const std::size_t graph_inputs = entry_.compiled ? stub_of(entry_.compiled).call->input_count() : 0;
  const auto is_same = [](PyObject* left, PyObject* right) {
    return left == right || (is_constant_type(Py_TYPE(left)) && is_same_constant(left, right));
  };
  // Only the rewritten code has this tuple, and it has not read past the graph's inputs yet.
  std::swap_ranges(used + graph_inputs, used + PyTuple_GET_SIZE(inputs_), found + graph_inputs);
  return std::equal(used, used + graph_inputs, found, is_same);
}

}  // namespace torchtrace
