// Rules for the operators that only move, pick, convert or fill elements.
#include <algorithm>

#include "fusion/recipe.h"

namespace torchtrace::fusion {
namespace {

template <int kPosition>
void copy(Recipe& r) {
  // PyTorch transposes a large matrix in blocks, where a tile would touch a new cache line for each element.
  constexpr std::int64_t kLargeMatrix = 1 << 16;
  const Expr x = r.argument(kPosition);
  r.refuse_unless(x.sizes.size() != 2 || x.count().hint() < kLargeMatrix || x.strides[0] != 1 ||
                  r.result().strides.back() != 1);
  // On the CPU, any byte but 0 becomes 1.
  const bool is_mask = x.dtype == c10::kBool && r.dtype() == c10::kBool && x.buffer >= 0;
  r.give(is_mask ? apply(Op::ToBool, {x}) : r.input(kPosition));
}

std::size_t dim_at(Recipe& r, int position, const Term& x) {
  r.refuse_unless(!x.sizes.empty());
  return c10::maybe_wrap_dim(r.constant(position).toInt(), std::ssize(x.sizes));
}

void concatenate(Recipe& r) {
  const std::size_t dim = dim_at(r, 1, r.result());
  Size start;
  for (const Expr& part : r.list(0)) {
    if (part.count() == 0) continue;
    r.write(narrowed(r.result(), dim, start, part.sizes[dim]), part);
    start += part.sizes[dim];
  }
}

void pad(Recipe& r) {
  Sizes widths = r.sizes(1);
  for (Size& width : widths) width = settled(width);
  r.refuse_unless(std::ranges::all_of(widths, [](const Size& width) { return width.hint() >= 0; }));
  const Expr x = r.argument(0);
  Term inside = r.result();
  for (std::size_t i = 0; i < widths.size(); i += 2) {
    const std::size_t dim = x.sizes.size() - 1 - i / 2;
    if (widths[i] != 0) r.write(narrowed(inside, dim, 0, widths[i]), r.input(2));
    if (widths[i + 1] != 0)
      r.write(narrowed(inside, dim, widths[i] + x.sizes[dim], widths[i + 1]), r.input(2));
    inside = narrowed(inside, dim, widths[i], x.sizes[dim]);
  }
  r.write(inside, x);
}

// Each dimension cuts the tensor in two, and the parts change places.
void write_rolled(Recipe& r, const Term& target, const Expr& x, std::span<const Size> shifts,
                  std::span<const Size> dims) {
  if (dims.empty()) return r.write(target, x);
  const std::size_t dim = c10::maybe_wrap_dim(dims[0].hint(), std::ssize(x.sizes));
  const Size& size = x.sizes[dim];
  // A remainder would hide that the shift is smaller than the size, as it usually is.
  const Size forward = is_less(shifts[0], 0) ? shifts[0] + size : shifts[0];
  const Size moved = settled(is_at_most(0, forward) && is_less(forward, size) ? forward : forward % size);
  const Size rest = settled(size - moved);
  write_rolled(r, narrowed(target, dim, moved, rest), narrowed(x, dim, 0, rest), shifts.subspan(1),
               dims.subspan(1));
  if (moved != 0)
    write_rolled(r, narrowed(target, dim, 0, moved), narrowed(x, dim, rest, moved), shifts.subspan(1),
                 dims.subspan(1));
}

void roll(Recipe& r) {
  constexpr std::size_t kMostCuts = 3;
  const Sizes shifts = r.sizes(1);
  const Sizes dims = r.sizes(2);
  const Dims flat = {r.result().count()};
  if (dims.empty())
    return write_rolled(r, r.reshape(r.result(), flat), r.reshape(r.argument(0), flat), shifts, Sizes{0});
  std::vector<bool> is_cut(r.result().sizes.size());
  for (const Size& dim : dims) {
    r.refuse_unless(!is_cut.empty() && !is_cut[c10::maybe_wrap_dim(dim.hint(), std::ssize(is_cut))] &&
                    dims.size() <= kMostCuts);
    if (r.is_refused()) return;
    is_cut[c10::maybe_wrap_dim(dim.hint(), std::ssize(is_cut))] = true;
  }
  write_rolled(r, r.result(), r.argument(0), shifts, dims);
}

// Each dimension of the result is two: which copy, and where in it.
void repeat(Recipe& r) {
  const Expr x = r.argument(0);
  const Term& result = r.result();
  Expr source = x;
  Term target = result;
  source.sizes = source.strides = target.sizes = target.strides = {};
  for (std::size_t dim = 0; dim < result.sizes.size(); ++dim) {
    const auto own = std::ssize(x.sizes) - std::ssize(result.sizes) + static_cast<std::int64_t>(dim);
    const Size size = own >= 0 ? x.sizes[own] : 1;
    source.sizes.append({1, size});
    source.strides.append({0, own >= 0 ? x.strides[own] : 0});
    target.sizes.append({result.sizes[dim] / size, size});
    target.strides.append({size * result.strides[dim], result.strides[dim]});
  }
  r.write(target, source);
}

// `table` is laid over the result, and `index` says how many times `step` further on each element lies.
void give_taken(Recipe& r, Term table, const Expr& index, const Size& step) {
  // The innermost dimensions that are copied in one piece need no offsets of their own.
  Term starts = table;
  starts.sizes = r.result().sizes;
  Size row = 1;
  for (std::size_t dim = starts.sizes.size(); dim-- > 0;) {
    if (index.sizes[dim] != 1 || (starts.sizes[dim] != 1 && table.strides[dim] != row)) break;
    row *= std::exchange(starts.sizes[dim], 1);
  }
  r.refuse_unless(r.result().is_contiguous());
  r.give(r.take(table, apply(Op::MultiplyAdd, {index, r.number(step), r.offsets(starts)}), r.result().sizes));
  r.beats_library = row != 1;
}

void embedding(Recipe& r) {
  Expr table = r.argument(0);
  Expr index = r.indices(1, table.sizes[0]);
  index.sizes.push_back(1);
  index.strides.push_back(0);
  const Size step = table.strides[0];
  table.strides.erase(table.strides.begin());
  table.strides.insert(table.strides.begin(), index.sizes.size() - 1, 0);
  give_taken(r, table, index, step);
}

void index_select(Recipe& r) {
  Expr table = r.argument(0);
  const std::size_t dim = dim_at(r, 1, table);
  if (r.is_refused()) return;
  Dims shape(table.sizes.size(), 1);
  shape[dim] = r.result().sizes[dim];
  const Expr index = r.reshape(r.indices(2, table.sizes[dim]), shape);
  const Size step = std::exchange(table.strides[dim], 0);
  give_taken(r, table, index, step);
}

void gather(Recipe& r) {
  Expr table = r.argument(0);
  const std::size_t dim = dim_at(r, 1, table);
  r.refuse_unless(table.sizes.size() == r.result().sizes.size());
  if (r.is_refused()) return;
  const Expr index = r.indices(2, table.sizes[dim]);
  const Size step = std::exchange(table.strides[dim], 0);
  give_taken(r, table, index, step);
}

// Floats are left out: their kernel counts in vectors, and rounds in its own way.
template <int kStart, int kStep>
void arange(Recipe& r) {
  r.refuse_unless(r.dtype() == c10::kLong);
  r.give(r.offsets({.offset = kStart >= 0 ? r.size(kStart) : 0,
                    .sizes = r.result().sizes,
                    .strides = {kStep >= 0 ? r.size(kStep) : 1}}));
}

template <bool kIsLower>
void triangle(Recipe& r) {
  const Dims& sizes = r.result().sizes;
  const Expr x = r.input(0);
  const Expr diagonal = r.offsets({.sizes = {sizes.end() - 2, sizes.end()}, .strides = {-1, 1}});
  const Expr last = r.number(r.size(1));
  r.give(where(kIsLower ? diagonal <= last : last <= diagonal, x, 0.0));
}

const Rule kCopyRules[] = {
    {"clone _to_copy scalar_tensor", copy<0>},
    {"copy fill.Scalar fill.Tensor full full_like", copy<1>},
    {"new_full", copy<2>},
    {"zero zeros zeros_like new_zeros", [](Recipe& r) { r.give(0.0); }},
    {"ones ones_like new_ones", [](Recipe& r) { r.give(1.0); }},
    {"cat", concatenate},
    {"constant_pad_nd", pad},
    {"roll", roll},
    {"repeat", repeat},
    {"embedding", embedding},
    {"index_select", index_select},
    {"gather", gather},
    {"arange", arange<-1, -1>},
    {"arange.start", arange<0, -1>},
    {"arange.start_step", arange<0, 2>},
    {"tril", triangle<true>},
    {"triu", triangle<false>},
};

}  // namespace
}  // namespace torchtrace::fusion
