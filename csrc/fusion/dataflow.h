// A stretch of the IR as work on buffers: views are resolved, and calls have recipes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "ir/function.h"
#include "sizes/conditions.h"
#include "targets/cpu/access.h"

namespace torchtrace::fusion {

using kernels::Access;
using kernels::Op;
using kernels::Type;

using BufferId = int;
using Dims = c10::SmallVector<Size, 4>;

// Keeping a buffer alive for longer than eager would matters from this size on.
constexpr std::int64_t kLargeBytes = 1 << 16;

struct Buffer {
  enum class Kind : std::uint8_t {
    Outside,  // a real tensor from before the stretch, from its first element on
    Number,   // `size`, or else `value`, converted to `dtype`
    Made,
  };
  Kind kind = Kind::Made;
  c10::ScalarType dtype{};
  Size extent = 1;
  ir::ValueId value = -1;                          // -1 for a recipe's temporary
  const TensorMeta* meta = nullptr;                // of that value, if it is a tensor
  std::shared_ptr<const TensorMeta> own_layout{};  // what that points to, if it is not eager's
  std::optional<Size> size{};
  std::optional<c10::Scalar> filler{};  // if every element is known to be this
  bool is_stored_to = false;            // by a Store instruction
  bool is_exported = false;             // it is made here, and outlives the stretch as a real tensor

  Size bytes() const { return extent * static_cast<std::int64_t>(c10::elementSize(dtype)); }
  bool is_seen_outside() const { return is_exported || kind == Kind::Outside; }
};

// An argument of a call: a view of a buffer, a number that varies, or a constant.
struct Term {
  BufferId buffer = -1;
  ir::ValueId value = -1;      // if that is real, and exactly this, when the stretch starts
  std::optional<Size> size{};  // an int that has symbols
  c10::Scalar constant{};
  c10::ScalarType dtype{};
  bool is_number = false;  // a Python number, which takes the dtype of the tensors beside it
  Size offset{};
  Dims sizes{};
  Dims strides{};

  static Term of(BufferId buffer, const TensorMeta& meta, const Size& offset = 0);
  Size count() const { return product_of(sizes); }
  bool is_contiguous() const { return row_major().is_contiguous(); }
  // Without gaps or overlaps, in some order of its dimensions.
  bool is_dense() const;
  bool is_constant() const { return buffer < 0 && value < 0 && !size; }
  // Its elements, with the last dimension innermost.
  Access row_major() const;
  // Of its first element, given that of each buffer.
  const void* address(SymbolValues symbols, void* const* buffers) const {
    return static_cast<const std::byte*>(buffers[buffer]) + offset.at(symbols) * c10::elementSize(dtype);
  }
};

struct Source {
  BufferId buffer = -1;  // -1 for a constant
  Access access{};
  std::uint64_t bits = 0;  // of the constant
};

// Computes `count` elements in the order of the accesses. A reduction makes one result of each `row_length`.
// An Iota's source is only an access, and a Take's are all of a table and its offsets, both in memory.
struct Primitive {
  Op op = Op::Copy;
  Type operand_type{};
  Size count{};
  Size row_length = 1;
  c10::SmallVector<Source, 2> sources{};
  BufferId result = -1;
  Access result_access{};
  bool fills_result = true;  // densely, from the first element to the last
  // If above 1, a reduction's elements lie this far apart: it runs down the columns of matrices this wide.
  Size columns = 1;
  int operation = -1;  // the position of the one that it is part of

  bool is_reduction() const { return row_length != 1; }
};

// That each element of an operand is from 0 up to, but not including, the bound.
struct IndexCheck {
  int operand;
  Size bound;
};

// What is left to LibTorch.
struct LibraryCall {
  const ir::Instruction* instruction = nullptr;
  std::vector<Term> operands{};
  std::vector<BufferId> results{};  // as the instruction's
  int earlier_stores = 0;           // how many of the epilogue's come before it
  // If set, kernels do the work, and the call is only made to raise its error when the check fails.
  std::optional<IndexCheck> unless{};
  // Some of its buffers have their channels last, unlike eager's. So its results' strides are not known.
  bool has_own_layouts = false;

  const ir::Call& call() const { return *instruction->call; }
  // The buffer that it stores to, or -1.
  BufferId target() const {
    return instruction->kind == ir::Instruction::Kind::Store ? operands[0].buffer : -1;
  }
};

// One ATen call, with the primitives that could stand in for it.
struct Operation {
  LibraryCall call;
  std::vector<Primitive> recipe{};
  std::optional<IndexCheck> check{};  // which the recipe relies on
  int recipe_results = 0;             // how many of the results, from the first, the recipe computes
  bool keeps_recipe = false;          // the call's own kernel is slow
  bool must_run = false;              // even if its results are unused, unless the recipe stands in
};

using Task = std::variant<Primitive, LibraryCall>;

// What is left to do once the buffers are filled, so that the real tensors are as in eager.
struct Epilogue {
  std::vector<BufferId> exported;
  // The views that are seen, which their own operators make so that they know their bases, and the Records.
  std::vector<const ir::Instruction*> calls;
  struct Store {
    const ir::Instruction* instruction;
    ir::ValueId value;
    bool is_outside;
  };
  std::vector<Store> stores;         // each counts in that tensor's version
  std::vector<ir::ValueId> dropped;  // values that were only made real on the way
};

struct Dataflow {
  c10::Device device = c10::kCPU;
  std::vector<Buffer> buffers;
  std::vector<Operation> operations;
  Epilogue epilogue;
};

enum class Recipes : std::uint8_t { Written, None };

// `escapes` is what find_escaping gives. It may assume conditions. The result points into the function.
Dataflow make_dataflow(const ir::Function& function, std::span<const ir::Instruction> stretch,
                       const std::vector<bool>& escapes, Recipes recipes);

// Nothing for a dtype that the kernels don't have.
std::optional<Type> type_of(c10::ScalarType dtype);

}  // namespace torchtrace::fusion
