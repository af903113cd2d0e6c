// The inputs that a plan is made for.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "lower/script.h"
#include "sizes/symbols.h"
#include "torch/layout.h"

namespace torchtrace {

class Signature {
 public:
  // One that is neither a tensor nor a number is an object that only Python code is given.
  struct Input {
    std::optional<TensorMeta> tensor;
    Ref number;                // an example
    std::optional<Size> size;  // the symbol of an int
  };

  // Like the arguments, with the symbols that the tracer gave the graph's inputs, and one for each size that
  // has one in `earlier` or differs from it.
  Signature(const Script& script, std::span<PyObject* const> arguments, const Signature* earlier);

  // Like the arguments, which are tensors, with a symbol for each size that is open.
  Signature(std::span<PyObject* const> arguments, std::span<const Openings> openings);

  // Reads the value of each symbol from the arguments. False if they are not such inputs.
  bool bind(std::span<PyObject* const> arguments, std::span<std::int64_t> values) const;

  const std::vector<Input>& inputs() const { return inputs_; }
  const Symbols& symbols() const { return symbols_; }
  // Whether it has symbols that the metadata on the graph's nodes knows nothing of.
  bool is_generalised() const { return is_generalised_; }

 private:
  struct Binding {
    int symbol;
    int dim;
    bool is_stride;
  };

  void add_bindings(const Input& input);
  Input describe_input(const Node& node, PyObject* argument, const Input* earlier);

  std::vector<Input> inputs_;
  std::vector<std::vector<Binding>> bindings_;  // for each input
  Symbols symbols_;
  bool is_generalised_ = false;
};

}  // namespace torchtrace
