#include "frame/recheck.h"

#include "frame/stubs.h"
#include "python/introspection.h"

namespace torchtrace {
namespace {

thread_local Recheck* innermost = nullptr;

}  // namespace

Recheck::Recheck(const Entry& entry, std::span<PyObject* const> arguments, PyObject* inputs)
    : entry_(entry), arguments_(arguments), inputs_(inputs), outer_(std::exchange(innermost, this)) {}

Recheck::~Recheck() { innermost = outer_; }

bool Recheck::passes(PyObject* stub) {
  if (innermost == nullptr || innermost->entry_.compiled != stub || !has_other_threads()) return true;
  const Entry& entry = innermost->entry_;
  const FunctionModesSuspended suspended(entry.guards->modes);
  const Ref fresh = entry.checker->check(innermost->arguments_, entry.guards->modes);
  if (!fresh) return false;

  PyObject** used = PySequence_Fast_ITEMS(innermost->inputs_);
  PyObject** found = PySequence_Fast_ITEMS(fresh.get());
  const std::size_t graph_inputs = stub_of(stub).call->input_count();
  const auto is_same = [](PyObject* left, PyObject* right) {
    return left == right || (is_constant_type(Py_TYPE(left)) && is_same_constant(left, right));
  };
  // Only the rewritten code has this tuple, and it has not read past the graph's inputs yet.
  std::swap_ranges(used + graph_inputs, used + PyTuple_GET_SIZE(innermost->inputs_), found + graph_inputs);
  return std::equal(used, used + graph_inputs, found, is_same);
}

}  // namespace torchtrace
