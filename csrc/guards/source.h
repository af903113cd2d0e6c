// Where a trace found each piece of outside state. The tracer and the guards fetch through the same function,
// so they can't disagree on what a source means.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "python/ref.h"

namespace torchtrace {

using SourceId = int;
constexpr SourceId kNoSource = -1;

struct Source {
  enum class Kind : std::uint8_t {
    Argument,          // the frame's index-th value
    Known,             // `object` itself
    HandledException,  // sys.exception()
    InstanceDict,      // base.__dict__; for a class, its namespace
    TypeAttribute,     // what the MRO of the class `base` holds under the name `object`
    Field,             // what the member or getset descriptor `object` reads from base
    DictItem,          // base[object], or base[operands[0]], as dict itself looks it up
    SequenceItem,      // base[index] of a list or tuple
    Elements,          // a tuple of the keys of a dict, or the items of a set or deque, in order
    Upcoming,          // the index-th item that an iterator will yield; base is its __reduce__()
    TensorSize,        // base.size(index)
    TensorStride,      // base.stride(index)
    Call,              // base(*operands), for a function without side effects
  };
  Kind kind = Kind::Known;
  SourceId base = kNoSource;
  int index = 0;
  PyObject* object = nullptr;  // kept alive, or watched, by the guard set
  std::vector<SourceId> operands{};
};

// The source's value, given those of earlier sources; null if there is none. Leaves no exception pending.
Ref fetch(const Source& source, std::span<const Ref> earlier, std::span<PyObject* const> arguments);

// sys.exception()
Ref handled_exception();

// The size of a built-in container, whatever its class overrides.
Py_ssize_t length_of(PyObject* container);

// Equal, and not to be told apart: 1 is not True, 0.0 is not -0.0, and a NaN is itself.
bool is_same_constant(PyObject* left, PyObject* right);

}  // namespace torchtrace
