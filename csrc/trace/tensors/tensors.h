// Tensors in a trace. Every torch operation takes one path: infer what it would do, then record it.
#pragma once

#include "trace/protocols/protocols.h"

namespace torchtrace {

// Calls a torch function, method descriptor or operator. The answer to a question is a constant, and no node.
// Null if the callee is a Python function that is better inlined.
Value* call_torch(Trace& trace, PyObject* callee, const Args& args, bool is_question = false);

// Calls a function that changes one of the thread's modes, now and again in the graph.
Value* change_mode(Trace& trace, PyObject* setter, const Args& args);

// What a descriptor of torch.Tensor written in C gives or does.
Value* tensor_attribute(Trace& trace, Tensor* tensor, PyObject* name);
void set_tensor_attribute(Trace& trace, Tensor* tensor, PyObject* name, Value* value);

// A tensor that keeps the data that this one has now, for a call that is deferred until after the graph.
Tensor* snapshot(Trace& trace, Tensor* tensor);

// Guards an outside tensor's metadata.
const TensorMeta& meta_of(Trace& trace, Tensor* tensor);

bool overrides_torch_functions(Trace& trace, Value* value);
bool is_tensor_or_number(Value* value);
// Whether a tensor's operators give NotImplemented for it.
bool is_foreign_to_tensors(Trace& trace, Value* value);
// Whether all that one of PyTorch's functions looks up when it runs is still PyTorch's own, which this
// guards.
bool has_stock_callees(Trace& trace, PyObject* function);
// Whether the tensor's class has the method that PyTorch gave it, or none.
bool has_stock_method(Trace& trace, Value* tensor, PyObject* name);

}  // namespace torchtrace
