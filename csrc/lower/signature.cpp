#include "lower/signature.h"

#include <algorithm>

#include "torch/aten.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

std::optional<std::int64_t> modest_int(PyObject* object) {
  const std::optional<c10::Scalar> number = PyLong_CheckExact(object) ? to_scalar(object) : std::nullopt;
  const bool is_modest = number && number->toLong() >= -kLargestNumber && number->toLong() <= kLargestNumber;
  return is_modest ? std::optional(number->toLong()) : std::nullopt;
}

// So that no new symbol is mistaken for one of the tracer's.
int count_symbols(const Graph& graph) {
  int count = 0;
  const auto include = [&](const Size& size) {
    for (const int symbol : symbols_in(size)) count = std::max(count, symbol + 1);
  };
  for (const Node& node : graph.nodes()) {
    include(node.size.value_or(0));
    if (!node.meta) continue;
    for (const Polynomial* form : node.meta->forms) include({0, form});
  }
  return count;
}

}  // namespace

Signature::Signature(const Script& script, std::span<PyObject* const> arguments, const Signature* earlier)
    : symbols_(count_symbols(script.graph)) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    add_bindings(inputs_.emplace_back(describe_input(script.graph[script.inputs[i]], arguments[i],
                                                     earlier != nullptr ? &earlier->inputs_[i] : nullptr)));
  }
}

Signature::Signature(std::span<PyObject* const> arguments, std::span<const Openings> openings) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    std::optional<TensorMeta> meta = is_plain_tensor(arguments[i]) ? describe(arguments[i]) : std::nullopt;
    if (meta && std::ranges::count(openings[i].sizes, true) > 0)
      meta = with_symbols(*meta, openings[i], symbols_);
    add_bindings(inputs_.emplace_back(Input{.tensor = std::move(meta)}));
  }
}

void Signature::add_bindings(const Input& input) {
  std::vector<Binding>& bindings = bindings_.emplace_back();
  if (input.size) symbols_.adopt(*input.size);
  for (int dim = 0; input.tensor && input.tensor->has_symbols() && dim < input.tensor->rank(); ++dim) {
    for (const bool is_stride : {false, true}) {
      const Size size = is_stride ? input.tensor->stride(dim) : input.tensor->size(dim);
      if (size.symbol() < 0) continue;
      bindings.push_back({size.symbol(), dim, is_stride});
      symbols_.adopt(size);
    }
  }
}

Signature::Input Signature::describe_input(const Node& node, PyObject* argument, const Input* earlier) {
  if (to_scalar(argument)) {
    const std::optional<std::int64_t> value = modest_int(argument);
    if (!value) return {.number = Ref::create(argument)};
    const bool has_symbol = node.size && node.size->symbol() >= 0 && node.size->form()->range.lowest < 0;
    return {.number = Ref::create(argument),
            .size = has_symbol ? Size(*value, node.size->form()) : symbols_.make(*value, /*is_size=*/false)};
  }
  std::optional<TensorMeta> meta = is_plain_tensor(argument) ? describe(argument) : std::nullopt;
  if (!meta) return {};
  if (node.meta && node.meta->has_symbols() && matches(argument, TensorPattern(*node.meta))) {
    meta->forms = node.meta->forms;
  } else if (earlier != nullptr && earlier->tensor && earlier->tensor->rank() == meta->rank()) {
    meta = with_symbols(*meta, changes_between(*earlier->tensor, *meta), symbols_);
    is_generalised_ |= meta->has_symbols();
  }
  return {.tensor = std::move(meta)};
}

bool Signature::bind(std::span<PyObject* const> arguments, std::span<std::int64_t> values) const {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Input& input = inputs_[i];
    PyObject* argument = arguments[i];
    if (input.size) {
      const std::optional<std::int64_t> value = modest_int(argument);
      if (!value) return false;
      values[input.size->symbol()] = *value;
    } else if (input.number) {
      if (Py_TYPE(argument) != Py_TYPE(input.number.get()) || !to_scalar(argument)) return false;
    } else if (!input.tensor) {
      // The plan would be right, but slower than one of its own.
      if (is_plain_tensor(argument) && describe(argument)) return false;
    } else {
      if (!is_plain_tensor(argument)) return false;
      const at::Tensor& tensor = unwrap(argument);
      for (const auto& [symbol, dim, is_stride] : bindings_[i]) {
        if (!holds_such_elements(tensor, *input.tensor) || tensor.dim() != input.tensor->rank()) return false;
        values[symbol] = is_stride ? tensor.strides()[dim] : tensor.sizes()[dim];
        if (values[symbol] < 2) return false;
      }
      if (!matches_exactly(tensor, *input.tensor, values)) return false;
    }
  }
  return true;
}

}  // namespace torchtrace
