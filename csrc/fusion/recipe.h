// Writes one ATen call as primitives. A rule describes the call with expressions, much as PyTorch code would.
#pragma once

#include <ATen/core/DimVector.h>

#include <initializer_list>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "fusion/dataflow.h"

namespace torchtrace::fusion {

class Recipe;

struct Expr : Term {
  Expr(Term term, Recipe* owner) : Term(std::move(term)), recipe(owner) {}
  Expr(double number) : Term{.constant = number, .dtype = c10::kDouble, .is_number = true} {}

  Recipe* recipe = nullptr;
};

// The operands broadcast. Apart from numbers and a condition, they must have one wide dtype, which is what it
// computes in. So a rule rounds to a half type only where it casts, as `give` does.
Expr apply(Op op, std::initializer_list<Expr> operands);

inline Expr operator-(const Expr& x) { return apply(Op::Neg, {x}); }
inline Expr operator+(const Expr& x, const Expr& y) { return apply(Op::Add, {x, y}); }
inline Expr operator-(const Expr& x, const Expr& y) { return apply(Op::Sub, {x, y}); }
inline Expr operator*(const Expr& x, const Expr& y) { return apply(Op::Mul, {x, y}); }
inline Expr operator/(const Expr& x, const Expr& y) { return apply(Op::Div, {x, y}); }
inline Expr operator<(const Expr& x, const Expr& y) { return apply(Op::Less, {x, y}); }
inline Expr operator<=(const Expr& x, const Expr& y) { return apply(Op::LessEqual, {x, y}); }
inline Expr where(const Expr& is_x, const Expr& x, const Expr& y) { return apply(Op::Where, {is_x, x, y}); }
inline Expr rsqrt(const Expr& x) { return 1.0 / apply(Op::Sqrt, {x}); }

// Its dimensions of size 1 take the shape's.
Expr expanded(Expr x, const Dims& shape);

template <typename View>
View narrowed(View view, std::size_t dim, const Size& start, const Size& length) {
  view.offset += start * view.strides[dim];
  view.sizes[dim] = length;
  return view;
}

// The value's bytes in that type. Throws as PyTorch does if it doesn't fit.
std::uint64_t bits_of(const c10::Scalar& value, Type type);

// A step that can't be taken marks the recipe as refused and returns something harmless, so rules need no
// checks.
class Recipe {
 public:
  Recipe(const LibraryCall& call, std::vector<Term> results, std::vector<Buffer>& buffers, bool is_on_gpu);

  // The call's arguments, by position.
  int argument_count() const { return static_cast<int>(parameters_.size()); }
  bool has(int position) const;
  Expr argument(int position);
  Expr input(int position) { return cast(argument(position), dtype()); }
  std::vector<Expr> list(int position);
  // Refuses an argument that varies from call to call.
  const c10::IValue& constant(int position);
  Size size(int position);
  Sizes sizes(int position) const;
  // An argument whose elements must lie from 0 up to the bound. The call raises if one doesn't.
  Expr indices(int position, const Size& bound);

  const Term& result(int position = 0) const { return results_[position]; }
  int result_count() const { return static_cast<int>(results_.size()); }
  c10::ScalarType dtype() const { return result().dtype; }

  // Temporaries are laid out like the first result, or like this.
  void iterate_like(const Term& term);
  Expr apply(Op op, std::initializer_list<Expr> operands);
  Expr cast(const Expr& x, c10::ScalarType dtype);
  // Keeps the dimensions, with size 1. They must be neighbours in the order of iteration.
  Expr reduce(Op op, const Expr& x, c10::IntArrayRef dims);
  Expr reshape(const Term& x, const Dims& sizes);
  Expr number(const Size& size);
  // How far into its buffer each element of the view lies.
  Expr offsets(const Term& view);
  // From the table's buffer. An offset that is broadcast along the innermost dimensions starts a row of them.
  Expr take(const Term& table, const Expr& offsets, const Dims& shape);

  // To a view of a result, broadcasting.
  void write(const Term& target, const Expr& x);
  // The whole of the next result.
  void give(const Expr& x);

  void refuse_unless(bool condition) { is_refused_ |= !condition; }
  bool is_refused() const { return is_refused_; }
  // How many of the results, from the first, the primitives compute.
  int results_given() const { return results_given_; }
  // The constant that the first result was given, if that is all there is to it.
  const std::optional<c10::Scalar>& filler() const { return filler_; }
  const std::optional<IndexCheck>& check() const { return check_; }
  std::vector<Primitive> finish();

  const bool is_on_gpu;        // whose kernels round in other steps than the CPU's
  bool beats_library = false;  // even alone, and on large tensors

 private:
  int operands_before(int position) const;
  Expr expr_for(const ir::Parameter& parameter, int operand);
  Type checked_type(c10::ScalarType dtype);
  Access access_of(const Term& term, const Dims& shape) const;
  Source source_of(const Term& term, const Dims& shape);
  Expr temporary(const Dims& shape, c10::ScalarType dtype);
  Expr emit(Primitive primitive, Expr result);

  const LibraryCall& call_;
  std::span<const ir::Parameter> parameters_;
  std::vector<Term> results_;
  std::vector<Buffer>& buffers_;
  BufferId first_temporary_;
  at::DimVector order_;  // innermost first; a dimension is counted from the last, which is 0
  std::vector<Primitive> primitives_;
  std::unordered_map<BufferId, Term> casts_;  // so that none is made twice
  std::optional<IndexCheck> check_;
  std::optional<c10::Scalar> filler_;
  int results_given_ = 0;
  bool is_refused_ = false;
};

// float32 for the half types, and int64 for the narrow integers.
c10::ScalarType wide_dtype(c10::ScalarType dtype);
inline bool is_half(c10::ScalarType dtype) { return dtype == c10::kHalf || dtype == c10::kBFloat16; }

// The dtype that PyTorch computes a binary operation in.
c10::ScalarType common_dtype(const Term& left, const Term& right);

// Registers a rule for operators, named as in "add.Tensor add.Scalar relu". In-place forms share the name.
struct Rule {
  using Write = void (*)(Recipe&);
  Rule(std::string_view operators, Write write);

  // Null if there is none.
  static Write find(const ir::Call& call);
};

}  // namespace torchtrace::fusion
