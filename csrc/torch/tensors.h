// Real tensors and PyTorch's per-thread state, behind an interface that needs none of LibTorch's headers.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "python/ref.h"
#include "torch/layout.h"

namespace torchtrace {

bool is_tensor_type(PyTypeObject* type);
// A torch.Tensor or nn.Parameter, and no subclass that could override operations.
bool is_plain_tensor(PyObject* object);

// Nothing for what TensorMeta can't describe: a tensor that is sparse, nested, quantized, named, wrapped by
// torch.func, dual, or of a class with __torch_dispatch__. Runs no Python code.
std::optional<TensorMeta> describe(PyObject* tensor);
// Takes a few nanoseconds: guards call it for each tensor on each call.
bool matches(PyObject* tensor, const TensorPattern& pattern);
// Of a tensor that is known to have that dimension.
std::int64_t size_of(PyObject* tensor, int dim);
std::int64_t stride_of(PyObject* tensor, int dim);
// Of a tensor of float32 or float64 on the CPU that has no dimensions. No mode or subclass sees the read.
double only_element_of(PyObject* tensor);

// Everything besides the arguments that decides what a torch call returns or which kernels it runs.
struct Modes {
  bool grad_enabled = true;
  bool inference = false;
  // A torch function or dispatch mode, a torch.func transform or the JIT tracer sees every operation.
  bool intercepted = false;
  std::int8_t cuda_device = 0;  // the current one
  // Autocast, default dtype, determinism, attention and convolution back ends, packed by modes.cpp.
  std::array<std::uint64_t, 3> settings{};

  bool operator==(const Modes&) const = default;
};

// Takes a few tens of nanoseconds.
Modes current_modes();
// Until this has seen that CUDA is in use, current_modes takes its device to be the first. Needs the GIL.
void watch_current_device();
// Puts back the modes that a graph can change: grad, inference and autocast.
void restore_modes(const Modes& modes);
// From now on that includes the choice of attention kernels.
void restore_switches_too();
// As in "grad on, autocast cpu bfloat16, default dtype float32".
std::string to_string(const Modes& modes);
bool is_autocasting(const Modes& modes);
// Whether it is one of the C functions that torch.no_grad, torch.autocast and sdpa_kernel are made of.
bool is_mode_setter(PyObject* callable);

// Puts them back when it goes.
class ModesKept {
 public:
  ModesKept() = default;
  ModesKept(const ModesKept&) = delete;
  ModesKept& operator=(const ModesKept&) = delete;
  ~ModesKept() { restore_modes(modes_); }

 private:
  Modes modes_ = current_modes();
};

// The default generators of the CPU and of initialized accelerators, as they were when this was made.
class RandomState {
 public:
  RandomState();
  void restore() const;
  bool has_moved() const;

 private:
  struct Saved;
  std::shared_ptr<Saved> saved_;
};

// A copy with its own memory and the same metadata, made outside autograd and all modes. It also takes a
// torch.Generator.
Ref copy_of(PyObject* tensor);

}  // namespace torchtrace
