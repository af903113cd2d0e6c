// One call of a native graph. Calls share nothing that they write, so any number may run at once.
#pragma once

#include <span>

#include "runtime/plan.h"

namespace torchtrace {

struct RunResult {
  Ref value;
  bool followed_plan = true;
};

// Whether the arguments have the types and metadata that the plan was made for.
bool fits(const Script& script, const Plan& plan, std::span<PyObject* const> arguments);

RunResult run_plan(const Script& script, const Plan& plan, std::span<PyObject* const> arguments);
// Calls every node through Python.
Ref interpret(const Script& script, std::span<PyObject* const> arguments);

}  // namespace torchtrace
