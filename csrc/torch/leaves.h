// What autograd's engine does with the tensors at which a backward pass ends.
#pragma once

#include "python/ref.h"
#include "torch/tensor_meta.h"

namespace torchtrace {

// Whether it is a parameter, or another leaf that requires grad.
bool is_trainable(PyObject* tensor);

// Whether the engine just stores or adds the gradient, in the tensor's own dtype, and calls no hook.
bool is_plain_leaf(PyObject* tensor);

// Its `.grad`, without the warning that the attribute gives if it is no leaf.
Ref stored_gradient(PyObject* tensor);

// Of the `.grad` that a backward pass gives the leaf. It may assume conditions.
TensorMeta meta_of_gradient(const TensorMeta& leaf);

// Whether backward passes on the tensor's device are captured.
bool is_trained_natively(const TensorMeta& meta);

}  // namespace torchtrace
