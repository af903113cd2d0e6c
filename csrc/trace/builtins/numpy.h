// NumPy on constants, sizes and small arrays. The guards make each call again, so its result is outside state
// like any other: new on each run, and only guarded as far as it is used.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

// An array or a scalar.
bool is_numpy_value(Value* value);
bool is_numpy_array(Value* value);
// For a function without effects. Null if an argument is not fit for it, or it raises or warns.
Value* call_numpy(Trace& trace, PyObject* function, const Args& args);
// Whether the array or tensor is over memory that the guards have just made.
bool is_made_by_numpy(const Trace& trace, const Value* value);
// torch.tensor(array) and torch.as_tensor(array). Null for any other call.
Value* convert_array(Trace& trace, PyObject* callee, const Args& args);
// The arguments of x[key] or x[key] = y, with tensors for the key's arrays. Nothing if it has none.
std::optional<Args> with_arrays_as_indices(Trace& trace, PyObject* callee, const Args& args);

}  // namespace torchtrace
