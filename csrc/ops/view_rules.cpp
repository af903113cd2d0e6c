#include "ops/view_rules.h"

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>

#include <algorithm>

#include "ops/size_rules.h"

namespace torchtrace::view_rules {
namespace {

View whole(const OperatorCall& call) {
  const at::Tensor& tensor = call.tensor(0);
  return {sizes_of(tensor), to_sizes(tensor.sym_strides()), to_size(tensor.sym_storage_offset())};
}

std::size_t dim_in(const View& view, const c10::IValue& dim) {
  return c10::maybe_wrap_dim(dim.toInt(), std::ssize(view.sizes));
}

View narrowed(View view, std::size_t dim, const Size& start, const Size& length) {
  view.offset += start * view.strides[dim];
  view.sizes[dim] = length;
  return view;
}

View without(View view, std::size_t dim) {
  view.sizes.erase(view.sizes.begin() + dim);
  view.strides.erase(view.strides.begin() + dim);
  return view;
}

}  // namespace

Views alias(const OperatorCall& call) { return {whole(call)}; }

Views reshape(const OperatorCall& call) {
  if (!call.args[1].isList()) return {};  // a view as another dtype
  const at::Tensor& tensor = call.tensor(0);
  Sizes wanted = sizes_in(call.args[1]);
  for (Size& size : wanted) size = settled(size);
  const c10::SymDimVector sizes = at::infer_size_dv(to_symints(wanted), tensor.sym_numel());
  const auto strides = at::detail::computeStride(tensor.sym_sizes(), tensor.sym_strides(), sizes);
  if (!strides) return {};
  return {{to_sizes(sizes), to_sizes(*strides), whole(call).offset}};
}

Views as_strided(const OperatorCall& call) {
  const bool has_offset = call.args.size() > 3 && !call.args[3].isNone();
  return {{sizes_in(call.args[1]), sizes_in(call.args[2]),
           has_offset ? size_in(call.args[3]) : whole(call).offset}};
}

Views expand(const OperatorCall& call) {
  const View input = whole(call);
  View view{sizes_in(call.args[1]), Sizes(call.args[1].toListRef().size()), input.offset};
  const auto added = std::ssize(view.sizes) - std::ssize(input.sizes);
  for (auto dim = std::ssize(view.sizes) - 1; dim >= 0 && !input.sizes.empty(); --dim) {
    const Size size = dim >= added ? input.sizes[dim - added] : 1;
    Size& wanted = view.sizes[dim];
    wanted = settled(wanted) == -1 ? size : settled(wanted);
    if (size == 1 && wanted != 1) continue;
    if (!is_equal(size, wanted)) return {};
    view.strides[dim] =
        dim >= added ? input.strides[dim - added] : view.sizes[dim + 1] * view.strides[dim + 1];
  }
  return {view};
}

Views permute(const OperatorCall& call) {
  const View input = whole(call);
  View view{.offset = input.offset};
  for (const c10::IValue& dim : call.args[1].toListRef()) {
    view.sizes.push_back(input.sizes.at(dim_in(input, dim)));
    view.strides.push_back(input.strides.at(dim_in(input, dim)));
  }
  return {view};
}

Views transpose(const OperatorCall& call) {
  View view = whole(call);
  if (view.sizes.size() < 2) return {view};
  const std::size_t first = call.args.size() > 1 ? dim_in(view, call.args[1]) : 0;
  const std::size_t second = call.args.size() > 1 ? dim_in(view, call.args[2]) : 1;
  std::swap(view.sizes[first], view.sizes[second]);
  std::swap(view.strides[first], view.strides[second]);
  return {view};
}

Views slice(const OperatorCall& call) {
  const View input = whole(call);
  const std::size_t dim = dim_in(input, call.args[1]);
  const Size size = input.sizes[dim];
  const auto clamped = [&](const c10::IValue& given, const Size& lowest, const Size& otherwise) {
    if (given.isNone()) return otherwise;
    const Size bound = is_less(size_in(given), 0) ? size_in(given) + size : size_in(given);
    return is_less(bound, lowest) ? lowest : is_at_most(bound, size) ? bound : size;
  };
  const Size start = clamped(call.args[2], 0, 0);
  const std::int64_t step = fixed(size_in(call.args[4]));
  View view = narrowed(input, dim, start, ceil_divide(clamped(call.args[3], start, size) - start, step));
  view.strides[dim] *= step;
  return {view};
}

Views select(const OperatorCall& call) {
  const View input = whole(call);
  const std::size_t dim = dim_in(input, call.args[1]);
  Size index = size_in(call.args[2]);
  if (is_less(index, 0)) index += input.sizes[dim];
  if (is_less(index, 0) || !is_less(index, input.sizes[dim])) return {};
  return {without(narrowed(input, dim, index, 1), dim)};
}

Views squeeze(const OperatorCall& call) {
  const View input = whole(call);
  View view = input;
  for (std::size_t dim = input.sizes.size(); dim-- > 0;) {
    const auto is_this = [&](const c10::IValue& given) { return dim_in(input, given) == dim; };
    const c10::IValue& dims = call.args.back();
    const bool is_named =
        dims.isTensor() || (dims.isInt() ? is_this(dims) : std::ranges::any_of(dims.toListRef(), is_this));
    if (is_named && input.sizes[dim] == 1) view = without(std::move(view), dim);
  }
  return {view};
}

Views unsqueeze(const OperatorCall& call) {
  View view = whole(call);
  const std::size_t dim = c10::maybe_wrap_dim(call.args[1].toInt(), std::ssize(view.sizes) + 1);
  view.strides.insert(view.strides.begin() + dim,
                      dim < view.sizes.size() ? view.sizes[dim] * view.strides[dim] : 1);
  view.sizes.insert(view.sizes.begin() + dim, 1);
  return {view};
}

Views split(const OperatorCall& call) {
  const View input = whole(call);
  const std::size_t dim = dim_in(input, call.args[2]);
  const Size size = input.sizes[dim];
  Sizes lengths;
  if (call.args[1].isList()) {
    lengths = sizes_in(call.args[1]);
  } else {
    const Size length = size_in(call.args[1]);
    if (length.hint() <= 0 || size == 0) return {};
    lengths.assign((size.hint() - 1) / length.hint(), length);
    lengths.push_back(size - length * std::ssize(lengths));
    if (is_less(lengths.back(), 1) || is_less(length, lengths.back())) return {};
  }
  Views views;
  Size start;
  for (const Size& length : lengths)
    views.push_back(narrowed(input, dim, std::exchange(start, start + length), length));
  return is_equal(start, size) ? views : Views();
}

Views unbind(const OperatorCall& call) {
  const View input = whole(call);
  const std::size_t dim = dim_in(input, call.args[1]);
  Views views(fixed(input.sizes[dim]));
  for (std::int64_t index = 0; View& view : views) view = without(narrowed(input, dim, index++, 1), dim);
  return views;
}

Views unfold(const OperatorCall& call) {
  View view = whole(call);
  if (view.sizes.empty()) return {};
  const std::size_t dim = dim_in(view, call.args[1]);
  view.sizes.push_back(size_in(call.args[2]));
  view.strides.push_back(view.strides[dim]);
  view.sizes[dim] = (view.sizes[dim] - view.sizes.back()) / size_in(call.args[3]) + 1;
  view.strides[dim] *= size_in(call.args[3]);
  return {view};
}

Views diagonal(const OperatorCall& call) {
  const View input = whole(call);
  const std::int64_t shift = call.args[1].toInt();
  const std::size_t rows = dim_in(input, call.args[shift >= 0 ? 2 : 3]);
  const std::size_t columns = dim_in(input, call.args[shift >= 0 ? 3 : 2]);
  const Size width = input.sizes[columns] - std::abs(shift);
  if (is_less(width, 1)) return {};
  View view = without(narrowed(input, columns, std::abs(shift), 1), std::max(rows, columns));
  view = without(std::move(view), std::min(rows, columns));
  view.sizes.push_back(combine(SizeOp::Min, input.sizes[rows], width));
  view.strides.push_back(input.strides[rows] + input.strides[columns]);
  return {view};
}

}  // namespace torchtrace::view_rules
