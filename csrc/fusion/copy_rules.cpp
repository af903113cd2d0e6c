// Rules for the operators that only move, convert or fill elements.
#include <algorithm>

#include "fusion/recipe.h"

namespace torchtrace::fusion {
namespace {

template <int kPosition>
void copy(Recipe& r) {
  // PyTorch transposes a large matrix in blocks, where a tile would touch a new cache line for each element.
  constexpr std::int64_t kLargeMatrix = 1 << 16;
  const Expr x = r.argument(kPosition);
  r.refuse_unless(x.sizes.size() != 2 || x.count() < kLargeMatrix || x.strides[0] != 1 ||
                  r.result().strides.back() != 1);
  r.give(r.input(kPosition));
}

Term narrowed(Term view, std::size_t dim, std::int64_t start, std::int64_t length) {
  view.offset += start * view.strides[dim];
  view.sizes[dim] = length;
  return view;
}

void concatenate(Recipe& r) {
  const std::int64_t dim = c10::maybe_wrap_dim(r.constant(1).toInt(), std::ssize(r.result().sizes));
  std::int64_t start = 0;
  for (const Expr& part : r.list(0)) {
    if (part.count() == 0) continue;
    r.write(narrowed(r.result(), dim, start, part.sizes[dim]), part);
    start += part.sizes[dim];
  }
}

void pad(Recipe& r) {
  const std::vector<std::int64_t> widths = r.constant(1).toIntVector();
  r.refuse_unless(std::ranges::all_of(widths, [](std::int64_t width) { return width >= 0; }));
  const Expr x = r.argument(0);
  Term inside = r.result();
  for (std::size_t i = 0; i < widths.size(); i += 2) {
    const std::size_t dim = x.sizes.size() - 1 - i / 2;
    const std::int64_t end = widths[i] + x.sizes[dim];
    if (widths[i] > 0) r.write(narrowed(inside, dim, 0, widths[i]), r.input(2));
    if (widths[i + 1] > 0) r.write(narrowed(inside, dim, end, widths[i + 1]), r.input(2));
    inside = narrowed(inside, dim, widths[i], x.sizes[dim]);
  }
  r.write(inside, x);
}

const Rule kCopyRules[] = {
    {"clone _to_copy scalar_tensor", copy<0>},
    {"copy fill.Scalar full full_like", copy<1>},
    {"new_full", copy<2>},
    {"zero zeros zeros_like new_zeros", [](Recipe& r) { r.give(0.0); }},
    {"ones ones_like new_ones", [](Recipe& r) { r.give(1.0); }},
    {"cat", concatenate},
    {"constant_pad_nd", pad},
};

}  // namespace
}  // namespace torchtrace::fusion
