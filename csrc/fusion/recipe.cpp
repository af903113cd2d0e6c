#include "fusion/recipe.h"

#include <ATen/TensorUtils.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <unordered_map>

#include "targets/cpu/kernel.h"
#include "torch/cuda_driver.h"
#include "torch/symbolic.h"

namespace torchtrace::fusion {
namespace {

using ir::Parameter;

std::unordered_map<std::string_view, Rule::Write>& rules() {
  static std::unordered_map<std::string_view, Rule::Write> table;
  return table;
}

template <typename Use>
auto with_value_as(Type type, const c10::Scalar& value, Use use) {
  switch (type) {
    case Type::Bool: return use(value.toBool());
    case Type::Int64: return use(value.toLong());
    case Type::Float32: return use(value.toFloat());
    case Type::UInt8:
      // LibTorch lets a negative number wrap around here, which not every operator does.
      if (value.toDouble() < 0) throw std::range_error("a negative number can't be unsigned");
      return use(value.toByte());
    case Type::Int8: return use(value.toChar());
    case Type::Int16: return use(value.toShort());
    case Type::Int32: return use(value.toInt());
    case Type::Float16: return use(value.toHalf());
    case Type::BFloat16: return use(value.toBFloat16());
    default: return use(value.toDouble());
  }
}

c10::Scalar converted(const c10::Scalar& value, Type type) {
  return with_value_as(type, value, [](auto number) { return c10::Scalar(number); });
}

c10::ScalarType result_dtype(Op op, c10::ScalarType operands) {
  if (op >= Op::Equal && op <= Op::LessEqual) return c10::kBool;
  if (op == Op::MeanOf || op == Op::VarianceOf) return c10::kFloat;
  return gives_moments(op) ? c10::kLong : operands;
}

void widen_to_cover(Dims& shape, const Dims& other) {
  if (other.size() > shape.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  for (std::size_t dim = 0; dim < other.size(); ++dim) {
    if (shape.rbegin()[dim] == 1) shape.rbegin()[dim] = other.rbegin()[dim];
  }
}

// On a GPU, casting an element again for each use costs less than a kernel that casts it once.
Expr broadcast_to(Expr x, const Dims& shape) {
  if (x.buffer < 0 || !cuda::is_preview_on()) return x;
  x.strides.insert(x.strides.begin(), shape.size() - x.sizes.size(), 0);
  x.sizes.insert(x.sizes.begin(), shape.size() - x.sizes.size(), 1);
  return expanded(std::move(x), shape);
}

}  // namespace

Expr expanded(Expr x, const Dims& shape) {
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (x.sizes[dim] != 1) continue;
    x.sizes[dim] = shape[dim];
    x.strides[dim] = 0;
  }
  return x;
}

Rule::Rule(std::string_view operators, Write write) {
  while (!operators.empty()) {
    const std::size_t end = std::min(operators.find(' '), operators.size());
    rules().emplace(operators.substr(0, end), write);
    operators.remove_prefix(std::min(end + 1, operators.size()));
  }
}

Rule::Write Rule::find(const ir::Call& call) {
  const std::string& overload = call.op.schema().overload_name();
  const auto found = rules().find(call.facts->name + (overload.empty() ? "" : "." + overload));
  return found != rules().end() ? found->second : nullptr;
}

std::uint64_t bits_of(const c10::Scalar& value, Type type) {
  return with_value_as(type, value, [](auto number) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &number, sizeof number);
    return bits;
  });
}

c10::ScalarType wide_dtype(c10::ScalarType dtype) {
  if (!type_of(dtype) || *type_of(dtype) <= Type::Float64) return dtype;
  return c10::isFloatingType(dtype) ? c10::kFloat : c10::kLong;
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

Recipe::Recipe(const LibraryCall& call, std::vector<Term> results, std::vector<Buffer>& buffers,
               bool is_on_gpu)
    : is_on_gpu(is_on_gpu),
      call_(call),
      parameters_(call.call().parameters),
      results_(std::move(results)),
      buffers_(buffers),
      first_temporary_(buffers.size()) {
  iterate_like(result());
}

bool Recipe::has(int position) const {
  const c10::IValue& value = parameters_[position].constant;
  return parameters_[position].kind != Parameter::Kind::Constant ||
         !(value.isNone() || (value.isTensor() && !value.toTensor().defined()));
}

int Recipe::operands_before(int position) const {
  int count = 0;
  for (const Parameter& parameter : parameters_.first(position)) count += parameter.operand_count();
  return count;
}

Expr Recipe::argument(int position) { return expr_for(parameters_[position], operands_before(position)); }

std::vector<Expr> Recipe::list(int position) {
  std::vector<Expr> items;
  int operand = operands_before(position);
  refuse_unless(parameters_[position].kind == Parameter::Kind::List);
  for (const Parameter& item : parameters_[position].items)
    items.push_back(expr_for(item, std::exchange(operand, operand + item.operand_count())));
  return items;
}

const c10::IValue& Recipe::constant(int position) {
  static const c10::IValue kHarmless = 1;
  const Parameter& parameter = parameters_[position];
  refuse_unless(parameter.kind == Parameter::Kind::Constant);
  return parameter.kind == Parameter::Kind::Constant ? parameter.constant : kHarmless;
}

Size Recipe::size(int position) {
  const Parameter& parameter = parameters_[position];
  if (parameter.kind == Parameter::Kind::Size) return parameter.size;
  refuse_unless(parameter.constant.isInt());
  return parameter.constant.isInt() ? parameter.constant.toInt() : 1;
}

Sizes Recipe::sizes(int position) const {
  const Parameter& list = parameters_[position];
  if (list.kind == Parameter::Kind::Constant) return sizes_in(list.constant);
  Sizes all;
  for (const Parameter& item : list.items)
    all.push_back(item.kind == Parameter::Kind::Size ? item.size : item.constant.toInt());
  return all;
}

Expr Recipe::number(const Size& size) {
  return {{.size = size.is_constant() ? std::nullopt : std::optional(size),
           .constant = size.hint(),
           .dtype = c10::kLong,
           .is_number = true},
          this};
}

Expr Recipe::expr_for(const Parameter& parameter, int operand) {
  if (parameter.kind == Parameter::Kind::Size) return number(parameter.size);
  if (parameter.operand_count() > 0) {
    Term term = call_.operands[operand];
    if (term.buffer >= 0 && buffers_[term.buffer].filler) {
      term.constant = *buffers_[term.buffer].filler;
      term.buffer = -1;
    }
    return {std::move(term), this};
  }
  const c10::IValue& value = parameter.constant;
  const bool is_tensor = is_given(value) && value.toTensor().dim() == 0;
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
  std::ranges::sort(order_, {},
                    [&](std::int64_t dim) { return std::pair(term.strides.rbegin()[dim].hint(), dim); });
}

Type Recipe::checked_type(c10::ScalarType dtype) {
  refuse_unless(type_of(dtype).has_value());
  return type_of(dtype).value_or(Type::Float64);
}

Access Recipe::access_of(const Term& term, const Dims& shape) const {
  Access access{term.offset};
  for (const std::int64_t dim : order_) {
    if (dim >= std::ssize(shape)) continue;
    const bool is_broadcast = dim >= std::ssize(term.sizes) || term.sizes.rbegin()[dim] == 1;
    access.add_outer({shape.rbegin()[dim], is_broadcast ? 0 : term.strides.rbegin()[dim]});
  }
  return access;
}

Source Recipe::source_of(const Term& term, const Dims& shape) {
  const auto fits = [](const Size& size, const Size& wanted) { return size == 1 || is_equal(size, wanted); };
  refuse_unless(shape.size() <= order_.size() && term.sizes.size() <= shape.size() &&
                std::equal(term.sizes.rbegin(), term.sizes.rend(), shape.rbegin(), fits));
  if (term.buffer >= 0) return {term.buffer, access_of(term, shape)};
  return {.bits = bits_of(term.constant, checked_type(term.dtype))};
}

Expr Recipe::temporary(const Dims& shape, c10::ScalarType dtype) {
  Term term{.buffer = static_cast<BufferId>(buffers_.size()), .dtype = dtype, .sizes = shape};
  term.strides.resize(shape.size());
  Size extent = 1;
  for (const std::int64_t dim : order_) {
    if (dim >= std::ssize(shape)) continue;
    term.strides.rbegin()[dim] = extent;
    extent *= shape.rbegin()[dim];
  }
  buffers_.push_back({.dtype = dtype, .extent = extent});
  return {std::move(term), this};
}

Expr Recipe::emit(Primitive primitive, Expr result) {
  refuse_unless(primitive.count != 0 && kernels::find_loop(primitive.op, primitive.operand_type) != nullptr);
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
  const c10::ScalarType common = wide_dtype(typed != operands.end() ? typed->dtype : dtype());
  Dims shape;
  for (const Expr& operand : operands) widen_to_cover(shape, operand.sizes);
  // On a GPU, arithmetic on numbers costs less in each thread than in a kernel of its own.
  const auto is_on_host = [&](const Expr& x) {
    return x.buffer < 0 || buffers_[x.buffer].kind == Buffer::Kind::Number;
  };
  if (is_on_gpu && cuda::is_preview_on() && call_.call().facts->has(OperatorFacts::kElementwise) &&
      std::ranges::all_of(operands, is_on_host))
    shape = result().sizes;

  Primitive primitive{.op = op, .operand_type = checked_type(common), .count = product_of(shape)};
  for (const Expr& operand : operands) {
    const c10::ScalarType wanted = &operand < first_value ? c10::kBool : common;
    refuse_unless(operand.is_number || wide_dtype(operand.dtype) == wanted);
    primitive.sources.push_back(
        operand.dtype == wanted && !operand.is_number
            ? source_of(operand, shape)
            : source_of(cast(is_on_gpu ? broadcast_to(operand, shape) : operand, wanted), shape));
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
    buffers_.push_back({.kind = Buffer::Kind::Number, .dtype = dtype, .value = x.value, .size = x.size});
    return {{.buffer = static_cast<BufferId>(buffers_.size()) - 1, .dtype = dtype}, this};
  }
  if (x.dtype == dtype) return x;
  // Out of its range, a float becomes whatever the processor's instruction for that width gives.
  refuse_unless(!c10::isFloatingType(x.dtype) || wide_dtype(dtype) != c10::kLong || dtype == c10::kLong ||
                dtype == c10::kByte);
  const c10::ScalarType step = wide_dtype(x.dtype) != x.dtype ? wide_dtype(x.dtype)
                               : wide_dtype(dtype) != x.dtype ? wide_dtype(dtype)
                                                              : dtype;
  const auto op = static_cast<Op>(static_cast<int>(Op::ToBool) + static_cast<int>(checked_type(step)));
  const Source source = source_of(x, x.sizes);
  for (const Primitive& earlier : primitives_) {
    const bool is_same = earlier.op == op && earlier.sources[0].buffer == x.buffer &&
                         earlier.sources[0].access == source.access;
    if (const auto made = casts_.find(earlier.result); is_same && made->second.sizes == x.sizes)
      return cast({made->second, this}, dtype);
  }
  const Expr result = emit({op, checked_type(x.dtype), x.count(), 1, {source}}, temporary(x.sizes, step));
  casts_.emplace(result.buffer, result);
  return cast(result, dtype);
}

Expr Recipe::reduce(Op op, const Expr& narrow, c10::IntArrayRef dims) {
  const Expr x = cast(narrow, wide_dtype(narrow.dtype));
  Dims shape = x.sizes;
  Size row_length = 1;
  for (const std::int64_t dim : dims) row_length *= std::exchange(shape[dim], 1);
  Expr result = temporary(shape, result_dtype(op, x.dtype));
  const Access spread = access_of(result, x.sizes);
  const Size columns = !spread.runs.empty() && spread.runs[0].stride == 1 ? spread.runs[0].size : 1;
  refuse_unless(row_length.hint() > 1 && x.count() != 0 && columns.is_constant());
  if (is_refused()) return result;
  refuse_unless(
      spread ==
      Access::dense(columns).add_outer({row_length, 0}).add_outer({product_of(shape) / columns, columns}));
  refuse_unless(columns == 1 ||
                (columns % kernels::kCarryStep == 0 && !gives_moments(op) && x.dtype != c10::kBool));
  // A few long rows or columns would leave most of a GPU idle. In very long ones, each thread's sum drifts.
  constexpr std::int64_t kEnoughRows = 128;
  constexpr std::int64_t kLongestRow = 1 << 18;
  refuse_unless(!is_on_gpu ||
                (columns == 1 && (is_at_most(row_length, kernels::kLongestWholeRow) ||
                                  (cuda::is_preview_on() && is_at_most(kEnoughRows, product_of(shape)) &&
                                   is_at_most(row_length, kLongestRow)))));
  const bool needs_whole_rows = !is_on_gpu && (gives_moments(op) || op == Op::RunningSum);
  refuse_unless(columns != 1 || !needs_whole_rows || is_at_most(row_length, kernels::kLongestWholeRow));
  // Beyond this many steps, PyTorch's sum moves its partial results up less often than ours.
  constexpr std::int64_t kLongestCascade = 1 << 19;
  const std::int64_t step = columns != 1 ? 1 : 128 / static_cast<std::int64_t>(c10::elementSize(x.dtype));
  refuse_unless(op != Op::Sum || is_less(row_length, (kLongestCascade + 1) * step));
  Primitive primitive{op, checked_type(x.dtype), x.count(), row_length, {source_of(x, x.sizes)}};
  primitive.columns = columns;
  return emit(std::move(primitive), result);
}

Expr Recipe::reshape(const Term& x, const Dims& sizes) {
  if (x.sizes == sizes) return {x, this};
  Term view = x;
  view.sizes = sizes;
  const auto strides = at::detail::computeStride(to_symints(x.sizes), to_symints(x.strides),
                                                 c10::SymDimVector(c10::SymIntArrayRef(to_symints(sizes))));
  refuse_unless(strides.has_value());
  view.strides.assign(sizes.size(), 0);
  if (strides) std::ranges::transform(*strides, view.strides.begin(), to_size);
  return {std::move(view), this};
}

Expr Recipe::offsets(const Term& view) {
  const Source source{.access = access_of(view, view.sizes)};
  return emit({Op::Iota, Type::Int64, view.count(), 1, {source}}, temporary(view.sizes, c10::kLong));
}

Expr Recipe::take(const Term& table, const Expr& offsets, const Dims& shape) {
  refuse_unless(table.buffer >= 0 && offsets.buffer >= 0);
  if (is_refused()) return temporary(shape, table.dtype);
  const Source whole{table.buffer, Access::dense(buffers_[table.buffer].extent)};
  return emit({Op::Take, checked_type(table.dtype), product_of(shape), 1, {whole, source_of(offsets, shape)}},
              temporary(shape, table.dtype));
}

Expr Recipe::indices(int position, const Size& bound) {
  // On a GPU the host can't check them, and the library's kernel asserts.
  refuse_unless(!is_on_gpu && parameters_[position].kind == Parameter::Kind::Operand && bound != 0);
  check_ = {operands_before(position), bound};
  const Expr given = argument(position);
  refuse_unless(given.dtype == c10::kLong || given.dtype == c10::kInt);
  return given;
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
  const bool is_reshaped = x.sizes != target.sizes && is_equal(x.count(), target.count());
  write(is_reshaped ? Term(reshape(target, x.sizes)) : target, x);
  if (position == 0 && x.is_constant()) filler_ = cast(x, target.dtype).constant;
  results_given_ = position + 1;
}

// A temporary that is only copied into a result becomes that result.
std::vector<Primitive> Recipe::finish() {
  for (auto copy = primitives_.begin(); copy != primitives_.end();) {
    const Source source = copy->sources[0];
    const BufferId target = copy->result;
    const bool is_whole_copy = copy->op == Op::Copy && copy->fills_result;
    // A store's target is an operand too, and may change only once it has been read.
    if (!is_whole_copy || source.buffer < first_temporary_ || source.access != copy->result_access ||
        buffers_[source.buffer].kind != Buffer::Kind::Made ||
        (target == call_.target() && copy[-1].result != source.buffer)) {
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
