#include "python/frame_hook.h"

#include <stdexcept>

#include "catch.h"

namespace torchtrace {
namespace {

std::optional<Ref> count_arguments(PyObject* /*function*/, std::span<PyObject* const> arguments) {
  return make_int(std::ssize(arguments));
}

std::optional<Ref> fail(PyObject* /*function*/, std::span<PyObject* const> /*arguments*/) {
  throw std::runtime_error("from the handler");
}

TEST_CASE("the innermost scope's handler answers calls") {
  const Ref function = evaluate("lambda a=0, b=0: 'ran'");
  const HookScope outer(count_arguments);
  CHECK(str_of(call_python(function)) == "2");
  {
    const HookScope inner(nullptr);
    CHECK(str_of(call_python(function)) == "ran");
  }
  CHECK(str_of(call_unhooked(function, nullptr, 0, nullptr)) == "ran");
  CHECK(str_of(call_python(function)) == "2");
}

TEST_CASE("a handler's C++ exception becomes the call's Python exception") {
  const Ref function = evaluate("lambda: None");
  const HookScope scope(fail);
  CHECK_THROWS_AS(call_python(function), PythonError);
}

}  // namespace
}  // namespace torchtrace
