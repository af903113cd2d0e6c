// Functions that the tracer knows rather than inlines. A file that models some has a table of rows.
#pragma once

#include <initializer_list>

#include "trace/protocols/protocols.h"

namespace torchtrace {

struct Invocation {
  Trace& trace;
  PyObject* callee;
  const Args& args;  // a method's first is self
  int datum;
  bool is_direct;

  std::size_t size() const { return args.positional.size(); }
  Value* operator[](std::size_t index) const { return args.positional[index]; }
  Value* optional(std::size_t index) const { return index < size() ? args.positional[index] : nullptr; }
  // Null if it was not given.
  Value* keyword(PyObject* name) const;
};

struct Builtin {
  static constexpr int kAnyArguments = -1;

  const char* module;
  const char* paths;  // separated by spaces; those that this Python or PyTorch lacks are skipped
  // Returns null to decline, which leaves the call to a stand-in, to inlining or to a break.
  Value* (*trace)(const Invocation&);
  int min_arity = 0;
  int max_arity = kAnyArguments;  // only kAnyArguments admits keywords
  int datum = 0;
};

// A file defines `const BuiltinTable NAME_table = {rows...};`.
struct BuiltinTable {
  BuiltinTable(std::initializer_list<Builtin> rows);
};

// Runs the row or stand-in for an outside callable. Null if there is none, or it declines.
Value* call_builtin(Trace& trace, Value* callee, const Args& args, bool is_direct);

// Handlers that many tables use.
Value* trace_pure(const Invocation& call);     // evaluated now, from plain arguments
Value* trace_reading(const Invocation& call);  // reads outside state: evaluated again by the guards

}  // namespace torchtrace
