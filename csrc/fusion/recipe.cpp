#include "fusion/recipe.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorUtils.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <unordered_map>

#include "targets/cpu/kernel.h"

namespace torchtrace::fusion {
namespace {

std::unordered_map<std::string_view, Rule::Write>& rules() {
  static std::unordered_map<std::string_view, Rule::Write> table;
  return table;
}

template <typename T>
std::uint64_t raw_bits(T value) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

template <typename Use>
auto with_value_as(Type type, const c10::Scalar& value, Use use) {
  switch (type) {
    case Type::Bool: return use(value.toBool());
    case Type::Int64: return use(value.toLong());
    case Type::Float32: return use(value.toFloat());
    default: return use(value.toDouble());
  }
}

c10::Scalar converted(const c10::Scalar& value, Type type) {
  return with_value_as(type, value, [](auto number) { return c10::Scalar(number); });
}

c10::ScalarType result_dtype(Op op, c10::ScalarType operands) {
  if (op >= Op::Equal && op <= Op::LessEqual) return c10::kBool;
  if (op == Op::MeanOf || op == Op::VarianceOf) return c10::kFloat;
  return op == Op::Moments ? c10::kLong : operands;
}

}  // namespace

Rule::Rule(std::string_view operators, Write write) {
  while (!operators.empty()) {
    const std::size_t end = std::min(operators.find(' '), operators.size());
    rules().emplace(operators.substr(0, end), write);
    operators.remove_prefix(std::min(end + 1, operators.size()));
  }
}

Rule::Write Rule::find(const c10::OperatorHandle& op) {
  const std::string& overload = op.schema().overload_name();
  const auto found = rules().find(facts_of(op)->name + (overload.empty() ? "" : "." + overload));
  return found != rules().end() ? found->second : nullptr;
}

std::uint64_t bits_of(const c10::Scalar& value, Type type) {
  return with_value_as(type, value, [](auto number) { return raw_bits(number); });
}

// Tensors with dimensions outrank those without, which outrank numbers. A lower rank counts only if its kind
// of dtype (bool, integer, float) is higher.
c10::ScalarType common_dtype(const Term& left, const Term& right) {
  const auto rank = [](const Term& term) { return term.is_number ? 0 : term.sizes.empty() ? 1 : 2; };
  const auto dtype = [](const Term& term) {
    return term.is_number && c10::isFloatingType(term.dtype) ? c10::get_default_dtype_as_scalartype()
                                                             : term.dtype;
  };
  const auto kind = [](const Term& term) {
    return c10::isFloatingType(term.dtype) ? 2 : term.dtype != c10::kBool;
  };
  if (rank(left) == rank(right)) return c10::promoteTypes(dtype(left), dtype(right));
  const auto& [lower, higher] = rank(left) < rank(right) ? std::tie(left, right) : std::tie(right, left);
  return kind(lower) > kind(higher) ? dtype(lower) : dtype(higher);
}

Expr apply(Op op, std::initializer_list<Expr> operands) {
  return std::ranges::find_if(operands, &Expr::recipe)->recipe->apply(op, operands);
}

Recipe::Recipe(const LibraryCall& call, std::vector<Term> results, std::vector<Buffer>& buffers)
    : call_(call), results_(std::move(results)), buffers_(buffers), first_temporary_(buffers.size()) {
  for (const Term& operand : call.operands) operands_[operand.slot] = &operand;
  iterate_like(result());
}

bool Recipe::has(int position) const {
  const Parameter& parameter = call_.call->parameters[position];
  const c10::IValue& value = parameter.constant;
  return parameter.kind != Parameter::Kind::Constant ||
         !(value.isNone() || (value.isTensor() && !value.toTensor().defined()));
}

Expr Recipe::argument(int position) { return expr_for(call_.call->parameters[position]); }

std::vector<Expr> Recipe::list(int position) {
  std::vector<Expr> items;
  for (const Parameter& item : call_.call->parameters[position].items) items.push_back(expr_for(item));
  return items;
}

const c10::IValue& Recipe::constant(int position) {
  static const c10::IValue kHarmless = 1;
  const Parameter& parameter = call_.call->parameters[position];
  refuse_unless(parameter.kind == Parameter::Kind::Constant);
  return parameter.kind == Parameter::Kind::Constant ? parameter.constant : kHarmless;
}

Expr Recipe::expr_for(const Parameter& parameter) {
  if (parameter.slot >= 0) {
    Term term = *operands_.at(parameter.slot);
    if (term.buffer >= 0 && buffers_[term.buffer].filler) {
      term.constant = *buffers_[term.buffer].filler;
      term.buffer = -1;
    }
    return {std::move(term), this};
  }
  const c10::IValue& value = parameter.constant;
  const bool is_tensor = value.isTensor() && value.toTensor().defined() && value.toTensor().dim() == 0;
  refuse_unless(is_tensor || value.isScalar());
  const c10::Scalar number = is_tensor ? value.toTensor().item() : value.isScalar() ? value.toScalar() : 0;
  const bool is_number = parameter.kind == Parameter::Kind::Constant;
  return {{.constant = number,
           .dtype = is_tensor ? value.toTensor().scalar_type() : number.type(),
           .is_number = is_number},
          this};
}

void Recipe::iterate_like(const Term& term) {
  order_.resize(term.sizes.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](std::int64_t dim) { return term.strides.rbegin()[dim]; });
}

Type Recipe::checked_type(c10::ScalarType dtype) {
  refuse_unless(type_of(dtype).has_value());
  return type_of(dtype).value_or(Type::Float64);
}

Access Recipe::access_of(const Term& term, c10::IntArrayRef shape) const {
  Access access{term.offset};
  for (const std::int64_t dim : order_) {
    if (dim >= std::ssize(shape)) continue;
    const bool is_broadcast = dim >= std::ssize(term.sizes) || term.sizes.rbegin()[dim] == 1;
    access.add_outer({shape.rbegin()[dim], is_broadcast ? 0 : term.strides.rbegin()[dim]});
  }
  return access;
}

Source Recipe::source_of(const Term& term, c10::IntArrayRef shape) {
  refuse_unless(shape.size() <= order_.size() && at::is_expandable_to(term.sizes, shape));
  if (term.buffer >= 0) return {term.buffer, access_of(term, shape)};
  return {.bits = bits_of(term.constant, checked_type(term.dtype))};
}

Expr Recipe::temporary(c10::IntArrayRef shape, c10::ScalarType dtype) {
  Term term{.buffer = static_cast<BufferId>(buffers_.size()), .dtype = dtype, .sizes = at::DimVector(shape)};
  term.strides.resize(shape.size());
  std::int64_t extent = 1;
  for (const std::int64_t dim : order_) {
    if (dim >= std::ssize(shape)) continue;
    term.strides.rbegin()[dim] = extent;
    extent *= shape.rbegin()[dim];
  }
  buffers_.push_back({.dtype = dtype, .extent = extent});
  return {std::move(term), this};
}

Expr Recipe::emit(Primitive primitive, Expr result) {
  refuse_unless(primitive.count > 0 && kernels::find_loop(primitive.op, primitive.operand_type) != nullptr);
  primitive.result = result.buffer;
  primitive.result_access = access_of(result, result.sizes);
  primitive.fills_result = primitive.result_access == Access::dense(buffers_[result.buffer].extent);
  primitives_.push_back(std::move(primitive));
  return result;
}

Expr Recipe::apply(Op op, std::initializer_list<Expr> operands) {
  const Expr* const first_value = operands.begin() + (op == Op::Where ? 1 : 0);
  const Expr* const typed =
      std::find_if(first_value, operands.end(), [](const Expr& x) { return !x.is_number; });
  const c10::ScalarType common = typed != operands.end() ? typed->dtype : dtype();
  at::DimVector shape;
  for (const Expr& operand : operands) shape = at::infer_size_dimvector(shape, operand.sizes);

  Primitive primitive{.op = op, .operand_type = checked_type(common), .count = c10::multiply_integers(shape)};
  for (const Expr& operand : operands) {
    const c10::ScalarType wanted = &operand < first_value ? c10::kBool : common;
    refuse_unless(operand.is_number || operand.dtype == wanted);
    primitive.sources.push_back(source_of(cast(operand, wanted), shape));
  }
  return emit(std::move(primitive), temporary(shape, result_dtype(op, common)));
}

Expr Recipe::cast(const Expr& x, c10::ScalarType dtype) {
  const Type type = checked_type(dtype);
  if (x.is_constant()) {
    refuse_unless(type_of(x.dtype).has_value());
    return {{.constant = converted(x.constant, type), .dtype = dtype, .sizes = x.sizes, .strides = x.strides},
            this};
  }
  if (x.is_number) {
    buffers_.push_back({.kind = Buffer::Kind::Number, .dtype = dtype, .reg = x.reg});
    return {{.buffer = static_cast<BufferId>(buffers_.size()) - 1, .dtype = dtype}, this};
  }
  if (x.dtype == dtype) return x;
  const auto op = static_cast<Op>(static_cast<int>(Op::ToBool) + static_cast<int>(type));
  return emit({op, checked_type(x.dtype), x.count(), 1, {source_of(x, x.sizes)}}, temporary(x.sizes, dtype));
}

Expr Recipe::reduce(Op op, const Expr& x, c10::IntArrayRef dims) {
  at::DimVector shape = x.sizes;
  for (const std::int64_t dim : dims) shape[dim] = 1;
  const std::int64_t rows = c10::multiply_integers(shape);
  const std::int64_t row_length = rows > 0 ? x.count() / rows : 0;
  const Expr result = temporary(shape, result_dtype(op, x.dtype));
  const Access spread = access_of(result, x.sizes);
  const std::int64_t columns = !spread.runs.empty() && spread.runs[0].stride == 1 ? spread.runs[0].size : 1;
  refuse_unless(row_length > 1 &&
                spread ==
                    Access::dense(columns).add_outer({row_length, 0}).add_outer({rows / columns, columns}));
  refuse_unless(columns == 1 ||
                (columns % kernels::kCarryStep == 0 && op != Op::Moments && x.dtype != c10::kBool));
  const bool needs_whole_rows = op == Op::Moments || op == Op::RunningSum;
  refuse_unless(columns > 1 || !needs_whole_rows || row_length <= kernels::kLongestWholeRow);
  // Beyond this many steps, PyTorch's sum moves its partial results up less often than ours.
  constexpr std::int64_t kLongestCascade = 1 << 19;
  const std::int64_t step = columns > 1 ? 1 : 128 / static_cast<std::int64_t>(c10::elementSize(x.dtype));
  refuse_unless(op != Op::Sum || row_length / step <= kLongestCascade);
  Primitive primitive{op, checked_type(x.dtype), x.count(), row_length, {source_of(x, x.sizes)}};
  primitive.columns = columns;
  return emit(std::move(primitive), result);
}

Expr Recipe::reshape(const Term& x, c10::IntArrayRef sizes) {
  Term view = x;
  view.sizes = at::DimVector(sizes);
  const std::optional<at::DimVector> strides = at::detail::computeStride(x.sizes, x.strides, view.sizes);
  refuse_unless(strides.has_value());
  view.strides = strides.value_or(at::DimVector(sizes.size()));
  return {std::move(view), this};
}

void Recipe::write(const Term& target, const Expr& x) {
  iterate_like(target);
  const Source source = source_of(cast(x, target.dtype), target.sizes);
  emit({Op::Copy, checked_type(target.dtype), target.count(), 1, {source}}, {target, this});
  results_given_ = std::max(results_given_, 1);
}

void Recipe::give(const Expr& x) {
  const int position = results_given_;
  const Term& target = result(position);
  write(x.count() == target.count() ? Term(reshape(target, x.sizes)) : target, x);
  if (position == 0 && x.is_constant()) filler_ = cast(x, target.dtype).constant;
  results_given_ = position + 1;
}

// A temporary that is only copied into a result becomes that result.
std::vector<Primitive> Recipe::finish() {
  for (auto copy = primitives_.begin(); copy != primitives_.end();) {
    const Source source = copy->sources[0];
    const BufferId target = copy->result;
    const bool is_whole_copy = copy->op == Op::Copy && copy->fills_result;
    if (!is_whole_copy || source.buffer < first_temporary_ || source.access != copy->result_access ||
        buffers_[source.buffer].kind != Buffer::Kind::Made) {
      ++copy;
      continue;
    }
    copy = primitives_.erase(copy);
    for (Primitive& primitive : primitives_) {
      if (primitive.result == source.buffer) primitive.result = target;
      for (Source& other : primitive.sources) {
        if (other.buffer == source.buffer) other.buffer = target;
      }
    }
  }
  return std::move(primitives_);
}

}  // namespace torchtrace::fusion
