// Numbers that are only known once the graph runs: those read from a tensor, sizes that depend on data, and
// what is computed from them. Each is a node. Its type is certain, and its example is only plausible.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

inline bool is_late(Value* value) { return as<Late>(value) != nullptr; }
// False for some backends, and in a subgraph, which is inferred without data.
bool may_be_late(const Trace& trace);
// Adds the operation that computes one.
Late* add_late(Trace& trace, Node node, Ref example, bool may_fail = false);

// For a number that must not be pinned, though the guards know it.
Late* as_late(Trace& trace, Value* variable);

// tensor.method(*args) for item, tolist, equal, __float__ and their like. Null if the graph can't hold it.
Value* read_data(Trace& trace, PyObject* method, const Args& args);
// function(*args), for a function of numbers. Null unless one is late and the result's type is certain.
Value* compute_late(Trace& trace, PyObject* function, const Args& args);
// bool(value) of a tensor or a late number: a constant or another late number. Null if neither can be had.
Value* truth_of(Trace& trace, Value* value);
// Whether truth_of is likely to give a constant.
bool has_known_truth(Trace& trace, Tensor* tensor);
// Notes a comparison that the range of a tensor's values decides, such as torch.rand(()) < 0.
void note_certain_comparison(Trace& trace, int op, Value* left, Value* right, Value* result);
// Whether two results of data_ptr() are equal. Nothing if these are not such.
std::optional<bool> compare_addresses(Trace& trace, Value* left, Value* right);

// Breaks the graph if one of the values is late, since `user` needs to know it.
void refuse_late(const Values& values, const std::string& user);

}  // namespace torchtrace
