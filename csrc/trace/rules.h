// What torchtrace._tracing.rules says of code and callables. All knowledge of which module is which lives
// there.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

// In the order of torchtrace._tracing.rules.Role.
enum class Role : std::uint8_t {
  Ordinary,
  Operation,  // becomes a node
  Question,   // about tensor metadata, answered while tracing
  Reading,    // of one of PyTorch's global settings
  ReadsData,
  Disabled,
  KeptOut,  // disabled by PyTorch itself
  Break,
  Ignored,  // it returns None, and does nothing that a program can see
  Lookup,   // it has no effect that a program can see, so the guards call it again
  NumPy,    // see builtins/numpy.h
  NumPyDraw,
  AssumedConstant,
  SymbolQuestion,  // whether its argument has some kind of symbol, which eager's tensors and ints never do
  Compiled,        // a wrapper from torch.compile, without which its function loses nothing
};

// For an outside callable.
Role role_of(Trace& trace, PyObject* callable);

Owner owner_of(const Code& code);
// Whether it is what torch.compile or torch.compiler.disable wraps a function in. Takes (*args, **kwargs).
bool is_dynamo_wrapper(const Code& code);

}  // namespace torchtrace
