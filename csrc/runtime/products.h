// Finds the library calls that are the product of a linear layer.
#pragma once

#include <optional>

#include "fusion/dataflow.h"
#include "targets/cpu/product.h"

namespace torchtrace {

struct ProductOperands {
  fusion::Term left;  // as a matrix
  fusion::Term right;
  std::optional<fusion::Term> bias;

  // Without its result. `buffers` has the address of each.
  kernels::Product bind(SymbolValues symbols, void* const* buffers) const;
};

std::optional<ProductOperands> as_product(const fusion::LibraryCall& call,
                                          const std::vector<fusion::Buffer>& buffers);

}  // namespace torchtrace
