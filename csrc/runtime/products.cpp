#include "runtime/products.h"

#include <algorithm>

namespace torchtrace {

kernels::Product ProductOperands::bind(SymbolValues symbols, void* const* buffers) const {
  const auto matrix = [&](const fusion::Term& term) {
    return kernels::Matrix{term.address(symbols, buffers), term.strides[0].at(symbols),
                           term.strides[1].at(symbols)};
  };
  return {.dtype = left.dtype,
          .rows = left.sizes[0].at(symbols),
          .depth = left.sizes[1].at(symbols),
          .columns = right.sizes[1].at(symbols),
          .left = matrix(left),
          .right = matrix(right),
          .bias = bias ? bias->address(symbols, buffers) : nullptr};
}

std::optional<ProductOperands> as_product(const fusion::LibraryCall& call,
                                          const std::vector<fusion::Buffer>& buffers) {
  const std::string& name = call.call().facts->name;
  const std::size_t first = name == "addmm" ? 1 : 0;
  if ((name != "addmm" && name != "mm" && name != "matmul") || call.target() >= 0 ||
      call.operands.size() != first + 2)
    return std::nullopt;
  const auto is_one = [](const ir::Parameter& factor) {
    return factor.constant.isScalar() && factor.constant.toScalar().equal(1);
  };
  const fusion::Term result = fusion::Term::of(call.results[0], *buffers[call.results[0]].meta);
  const auto has_its_dtype = [&](const fusion::Term& operand) { return operand.dtype == result.dtype; };
  ProductOperands product{call.operands[first], call.operands[first + 1]};
  if (!std::ranges::all_of(std::span(call.call().parameters).subspan(first + 2), is_one) ||
      !std::ranges::all_of(call.operands, has_its_dtype) || !result.is_contiguous() || result.count() == 0 ||
      product.left.sizes.empty() || product.right.sizes.size() != 2) {
    return std::nullopt;
  }
  // LibTorch reshapes a vector's product in place, which the program can see in `_version`.
  if (product.left.sizes.size() == 1 && buffers[call.results[0]].is_exported) return std::nullopt;
  if (first == 1) {
    product.bias = call.operands[0];
    const fusion::Term& bias = *product.bias;
    if (bias.sizes.empty() || bias.sizes.back() != result.sizes.back() ||
        bias.count() != result.sizes.back() || !bias.is_contiguous())
      return std::nullopt;
  }

  fusion::Term rows = product.left;
  rows.sizes.pop_back();
  rows.strides.pop_back();
  const fusion::Access starts = rows.row_major();
  if (starts.runs.size() > 1) return std::nullopt;
  fusion::Term& left = product.left;
  left.strides = {starts.runs.empty() ? left.sizes.back() : starts.runs[0].stride, left.strides.back()};
  left.sizes = {rows.count(), left.sizes.back()};
  return product;
}

}  // namespace torchtrace
