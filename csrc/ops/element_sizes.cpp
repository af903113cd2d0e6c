// The size rules of operators that compute, move or pick single elements.
#include <algorithm>

#include "ops/size_rules.h"

namespace torchtrace {

bool broadcast(Sizes& sizes, std::span<const Size> other) {
  if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  auto size = sizes.end() - std::ssize(other);
  for (const Size& wanted : other) {
    if (*size == 1) *size = wanted;
    if (wanted != 1 && !is_equal(wanted, *size)) return false;
    ++size;
  }
  return true;
}

namespace size_rules {
namespace {

std::size_t dim_at(const OperatorCall& call, int position, std::size_t rank) {
  return c10::maybe_wrap_dim(call.args[position].toInt(), static_cast<std::int64_t>(rank));
}

}  // namespace

ResultSizes elementwise(const OperatorCall& call) {
  Sizes sizes;
  bool is_valid = true;
  for (std::size_t i = 0; i < call.args.size(); ++i) {
    if (call.op.schema().arguments()[i].is_out()) continue;
    for_each_tensor(call.args[i],
                    [&](const at::Tensor& input) { is_valid &= broadcast(sizes, sizes_of(input)); });
  }
  for (const int index : call.facts->written) {
    for_each_tensor(call.args[index], [&](const at::Tensor& target) {
      const bool is_resized = call.facts->form == OperatorFacts::Form::Out && target.sym_numel() == 0;
      is_valid &= is_resized || are_equal(sizes_of(target), sizes);
    });
  }
  return is_valid ? ResultSizes{sizes} : ResultSizes();
}

ResultSizes like_first(const OperatorCall& call) { return {sizes_of(call.tensor(0))}; }

ResultSizes like_second(const OperatorCall& call) {
  return call.args[1].isTensor() && call.tensor(0).dim() == 1 ? ResultSizes{sizes_of(call.tensor(1))}
                                                              : ResultSizes();
}

ResultSizes copy(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  const bool fits = broadcast(sizes, sizes_of(call.tensor(1))) && sizes == sizes_of(call.tensor(0));
  return fits ? ResultSizes{sizes} : ResultSizes();
}

ResultSizes as_given(const OperatorCall& call) {
  const c10::IValue* size = call.named("size");
  return {size != nullptr ? sizes_in(*size) : Sizes()};
}

// Only for whole numbers that a double holds exactly; the kernels round other ranges each in its own way.
ResultSizes arange(const OperatorCall& call) {
  constexpr std::int64_t kExactLimit = std::int64_t{1} << 52;
  Sizes bounds = {0, 0, 1};
  for (std::size_t i = 0; const char* name : {"start", "end", "step"}) {
    Size& bound = bounds[i++];
    const c10::IValue* given = call.named(name);
    if (given == nullptr) continue;
    if (!given->isInt() && !given->isSymInt()) return {};
    bound = size_in(*given);
    if (bound.hint() <= -kExactLimit || bound.hint() >= kExactLimit) return {};
  }
  const std::int64_t step = fixed(bounds[2]);
  const Size length = step > 0 ? bounds[1] - bounds[0] : bounds[0] - bounds[1];
  if (step == 0 || is_less(length, 0)) return {};
  return {{ceil_divide(length, std::abs(step))}};
}

ResultSizes eye(const OperatorCall& call) {
  const c10::IValue* columns = call.named("m");
  return {{size_in(call.args[0]), size_in(columns != nullptr ? *columns : call.args[0])}};
}

ResultSizes concatenate(const OperatorCall& call) {
  std::optional<Sizes> whole;
  for (const c10::IValue& part : call.args[0].toListRef()) {
    Sizes sizes = sizes_of(part.toTensor());
    if (sizes == Sizes{0}) continue;  // which may stand beside tensors of any rank
    if (sizes.empty() || (whole && whole->size() != sizes.size())) return {};
    if (whole) {
      const std::size_t dim = dim_at(call, 1, sizes.size());
      sizes[dim] = (*whole)[dim] += sizes[dim];
      if (!are_equal(sizes, *whole)) return {};
    }
    whole = std::move(sizes);
  }
  return {whole.value_or(Sizes{0})};
}

ResultSizes stack(const OperatorCall& call) {
  const auto parts = call.args[0].toListRef();
  if (parts.empty()) return {};
  Sizes sizes = sizes_of(parts[0].toTensor());
  for (const c10::IValue& part : parts) {
    if (!are_equal(sizes_of(part.toTensor()), sizes)) return {};
  }
  sizes.insert(sizes.begin() + dim_at(call, 1, sizes.size() + 1), std::ssize(parts));
  return {sizes};
}

ResultSizes repeat(const OperatorCall& call) {
  const Sizes input = sizes_of(call.tensor(0));
  Sizes sizes = sizes_in(call.args[1]);
  if (sizes.size() < input.size()) return {};
  for (Size& times : sizes) times = settled(times);
  std::transform(input.rbegin(), input.rend(), sizes.rbegin(), sizes.rbegin(), std::multiplies());
  return {sizes};
}

ResultSizes pad(const OperatorCall& call) {
  const Sizes input = sizes_of(call.tensor(0));
  const Sizes padding = sizes_in(call.args[1]);
  if (padding.size() > 2 * input.size()) return {};
  const bool reflects = call.facts->name.starts_with("reflection");
  Sizes sizes = input;
  for (std::size_t i = 0; i < padding.size(); ++i) {
    const std::size_t dim = input.size() - 1 - i / 2;
    if ((reflects && is_at_most(input[dim], padding[i])) || is_less(input[dim] + padding[i], 0)) return {};
    sizes[dim] += padding[i];
  }
  return {sizes};
}

ResultSizes pixel_shuffle(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  const std::int64_t factor = call.args[1].toInt();
  if (sizes.size() < 3 || factor <= 0) return {};
  const bool gathers = call.facts->name == "pixel_unshuffle";
  for (std::size_t i = 0; i < 3; ++i) {
    Size& size = sizes[sizes.size() - 3 + i];
    const std::int64_t scale = i == 0 ? factor * factor : factor;
    const bool grows = (i == 0) == gathers;
    if (!grows && !is_equal(size % scale, 0)) return {};
    size = grows ? size * scale : size / scale;
  }
  return {sizes};
}

ResultSizes embedding(const OperatorCall& call) {
  if (call.tensor(0).dim() != 2) return {};
  Sizes sizes = sizes_of(call.tensor(1));
  sizes.push_back(sizes_of(call.tensor(0))[1]);
  return {sizes};
}

ResultSizes index_select(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  if (sizes.empty()) return {};
  sizes[dim_at(call, 1, sizes.size())] = product_of(sizes_of(call.tensor(2)));
  return {sizes};
}

ResultSizes gather(const OperatorCall& call) {
  const Sizes input = sizes_of(call.tensor(0));
  const Sizes sizes = sizes_of(call.tensor(2));
  if (sizes.size() != input.size()) return {};
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (dim != dim_at(call, 1, sizes.size()) && is_less(input[dim], sizes[dim])) return {};
  }
  return {sizes};
}

// The indices' sizes take the place of the indexed dimensions if those are neighbours, and else come first.
ResultSizes index(const OperatorCall& call) {
  const Sizes input = sizes_of(call.tensor(0));
  const auto indices = call.args[1].toListRef();
  Sizes picked;
  Sizes sizes;
  std::optional<std::size_t> place;
  for (std::size_t dim = 0; dim < input.size(); ++dim) {
    if (dim >= indices.size() || !is_given(indices[dim])) {
      sizes.push_back(input[dim]);
      continue;
    }
    if (indices[dim].toTensor().itemsize() == 1 || !broadcast(picked, sizes_of(indices[dim].toTensor())))
      return {};
    place = !place || *place == sizes.size() ? sizes.size() : 0;
  }
  sizes.insert(sizes.begin() + place.value_or(0), picked.begin(), picked.end());
  return {sizes};
}

ResultSizes one_hot(const OperatorCall& call) {
  Sizes sizes = sizes_of(call.tensor(0));
  sizes.push_back(size_in(call.args[1]));
  return is_less(0, sizes.back()) ? ResultSizes{sizes} : ResultSizes();
}

ResultSizes repeat_interleave(const OperatorCall& call) {
  const bool has_size = call.args.size() == 2 && !call.args[1].isNone();
  return has_size ? ResultSizes{{size_in(call.args[1])}} : ResultSizes();
}

}  // namespace size_rules
}  // namespace torchtrace
