// ATen calls as pure work on buffers: views are resolved, and nothing is written twice.
#pragma once

#include <ATen/TensorUtils.h>
#include <ATen/core/DimVector.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "infer/lowering.h"
#include "targets/cpu/access.h"

namespace torchtrace::fusion {

using kernels::Access;
using kernels::Op;
using kernels::Type;

using BufferId = int;

// Keeping a buffer alive for longer than eager would matters from this size on.
constexpr std::int64_t kLargeBytes = 1 << 16;

struct Buffer {
  enum class Kind : std::uint8_t {
    Input,   // the tensor in a register, from its first element on
    Number,  // the number in a register, converted to `dtype`
    Made,
  };
  Kind kind = Kind::Made;
  c10::ScalarType dtype{};
  std::int64_t extent = 1;
  int reg = -1;
  const TensorMeta* meta = nullptr;     // of the tensor that it is in eager; null for a recipe's temporary
  std::optional<c10::Scalar> filler{};  // if every element is known to be this
  bool is_exported = false;             // it outlives the work, as a real tensor

  std::int64_t bytes() const { return extent * static_cast<std::int64_t>(c10::elementSize(dtype)); }
};

// An argument of a call: a view of a buffer, a number in a register, or a constant.
struct Term {
  BufferId buffer = -1;
  int slot = -1;  // in the call's program
  int reg = -1;   // if the register holds exactly this when the work starts
  c10::Scalar constant{};
  c10::ScalarType dtype{};
  bool is_number = false;  // a Python number, which takes the dtype of the tensors beside it
  std::int64_t offset = 0;
  at::DimVector sizes{};
  at::DimVector strides{};

  static Term of(BufferId buffer, const TensorMeta& meta, std::int64_t offset = 0) {
    return {.buffer = buffer,
            .dtype = dtype_of(meta),
            .offset = offset,
            .sizes = at::DimVector(meta.sizes),
            .strides = at::DimVector(meta.strides)};
  }
  std::int64_t count() const { return c10::multiply_integers(sizes); }
  bool is_contiguous() const { return at::geometry_is_contiguous(sizes, strides); }
  // Without gaps or overlaps, in some order of its dimensions.
  bool is_dense() const {
    std::vector<kernels::Run> runs;
    runs.reserve(sizes.size());
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) runs.push_back({sizes[dim], strides[dim]});
    std::ranges::sort(runs, {}, &kernels::Run::stride);
    Access access;
    for (const kernels::Run& run : runs) access.add_outer(run);
    return access.is_contiguous();
  }
  bool is_constant() const { return buffer < 0 && reg < 0; }
};

struct Source {
  BufferId buffer = -1;  // -1 for a constant
  Access access{};
  std::uint64_t bits = 0;  // of the constant
};

// Computes `count` elements in the order of the accesses. A reduction makes one result of each `row_length`.
struct Primitive {
  Op op = Op::Copy;
  Type operand_type{};
  std::int64_t count = 0;
  std::int64_t row_length = 1;
  c10::SmallVector<Source, 2> sources{};
  BufferId result = -1;
  Access result_access{};
  bool fills_result = true;  // densely, from the first element to the last
  // If above 1, a reduction's elements lie this far apart: it runs down the columns of matrices this wide.
  std::int64_t columns = 1;
  int operation = -1;  // the position of the one that it is part of

  bool is_reduction() const { return row_length > 1; }
};

// What is left to LibTorch.
struct LibraryCall {
  const AtenCall* call = nullptr;
  std::vector<Term> operands{};     // one for each use of a slot
  std::vector<BufferId> results{};  // as AtenCall::results
};

// One ATen call, with the primitives that could stand in for it.
struct Operation {
  LibraryCall call;
  std::vector<Primitive> recipe{};
  int recipe_results = 0;     // how many of the results, from the first, the recipe computes
  bool keeps_recipe = false;  // the call writes in place, or its own kernel is slow
  bool may_fail = false;      // so it runs even if its results are unused
};

using Task = std::variant<Primitive, LibraryCall>;

// Nothing for a dtype that the kernels don't have.
inline std::optional<Type> type_of(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kBool: return Type::Bool;
    case c10::kLong: return Type::Int64;
    case c10::kFloat: return Type::Float32;
    case c10::kDouble: return Type::Float64;
    default: return std::nullopt;
  }
}

}  // namespace torchtrace::fusion
