#include "infer/trial.h"

#include <ATen/Context.h>
#include <ATen/ops/full_ops.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "infer/dataless.h"
#include "infer/probe_keys.h"
#include "ops/replacement.h"

namespace torchtrace {
namespace {

// Puts a generator back as it was, for the operators that can't be handed a private one.
class GeneratorGuard {
 public:
  explicit GeneratorGuard(at::Generator generator) : generator_(std::move(generator)) {
    const std::scoped_lock lock(generator_.mutex());
    snapshot_ = generator_.clone();
  }
  ~GeneratorGuard() {
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(snapshot_.get_state());
  }
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;

 private:
  at::Generator generator_;
  at::Generator snapshot_;
};

// One run of the real kernel, on tensors that stand in for the call's own.
class Trial {
 public:
  using Layout = c10::function_ref<TensorMeta(const at::Tensor&)>;

  // Ones are valid probabilities and divisors, and zeros valid indices. Integer divisors need a second try,
  // which only the CPU gets: elsewhere a bad index would take the device down.
  Trial(const OperatorCall& call, Layout layout_of) {
    const c10::impl::ExcludeDispatchKeyGuard real_kernels(kProbeKeys);
    try {
      run(call, layout_of, 0);
    } catch (const c10::Error&) {
      if (!has_integers_ || !call.device().is_cpu()) throw;
      run(call, layout_of, 1);
    }
  }

  const Stack& results() const { return results_; }

  // The argument that this tensor stood in for, or null.
  const at::Tensor* original_of(const at::Tensor& tensor) const {
    for (const auto& [original, stand_in] : pairs_) {
      if (stand_in.is_same(tensor)) return &original;
    }
    return nullptr;
  }

  bool shares_memory_with_argument(const at::Tensor& tensor) const {
    return std::ranges::any_of(pairs_, [&](const auto& pair) { return pair.second.is_alias_of(tensor); });
  }

  const auto& pairs() const { return pairs_; }

 private:
  void run(const OperatorCall& call, Layout layout_of, int integer_value) {
    pairs_.clear();
    results_ = map_tensors(call.args, [&](const at::Tensor& tensor) {
      return is_wrapped_number(tensor) ? tensor : stand_in_for(tensor, layout_of, integer_value);
    });
    std::optional<GeneratorGuard> guard;
    if (call.facts->is_random && !call.device().is_meta()) {
      const at::Generator& shared = at::globalContext().defaultGenerator(call.device());
      if (const std::optional<int> index = call.op.schema().argumentIndexWithName("generator")) {
        results_[*index] = shared.clone();
      } else {
        guard.emplace(shared);
      }
    }
    call.op.callBoxed(results_);
  }

  at::Tensor stand_in_for(const at::Tensor& tensor, Layout layout_of, int integer_value) {
    for (const auto& [original, stand_in] : pairs_) {
      if (original.is_same(tensor)) return stand_in;
    }
    TensorMeta layout = layout_of(tensor);
    layout.is_conj = tensor.is_conj();
    layout.is_neg = tensor.is_neg();
    const bool is_integer = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
    has_integers_ |= is_integer;
    const at::Tensor memory =
        at::_ops::full::call({extent_of(layout)}, is_integer ? integer_value : 1, tensor.scalar_type(),
                             c10::kStrided, tensor.device(), false);
    return pairs_.emplace_back(tensor, make_tensor(layout, memory.storage())).second;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
  Stack results_;
  bool has_integers_ = false;
};

// Maps the strides of one tensor to those of a tensor with other sizes and the same order in memory.
using StrideMap = std::map<std::int64_t, std::int64_t>;

// The dimensions that take up memory, innermost first.
std::vector<std::size_t> memory_order(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  std::vector<std::size_t> dims;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] > 0) dims.push_back(dim);
  }
  std::ranges::stable_sort(dims, {}, [&](std::size_t dim) { return strides[dim]; });
  return dims;
}

// Keeps what kernels look at when they choose a layout: the order of strides, ties, and whether there are
// gaps. Gaps scale by 5 and stray strides of size-1 dimensions by 3, so neither can be mistaken for dense.
std::optional<TensorMeta> miniature_of(const at::Tensor& tensor, StrideMap& to_real) {
  TensorMeta layout = plain_meta(tensor);
  StrideMap to_small{{0, 0}, {1, 1}};
  std::int64_t small_end = 1;
  std::map<std::int64_t, std::int64_t> size_by_stride;
  for (const std::size_t dim : memory_order(tensor.sizes(), tensor.strides())) {
    // Sizes break a tie, as between overlapping windows.
    if (size_by_stride.try_emplace(tensor.stride(dim), tensor.size(dim)).first->second != tensor.size(dim))
      return std::nullopt;
    const std::int64_t small = to_small.try_emplace(tensor.stride(dim), small_end * 5).first->second;
    small_end = small * 2;
    to_small.try_emplace(tensor.stride(dim) * tensor.size(dim), small_end);
  }
  for (std::size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    const std::int64_t stride = layout.strides[dim];
    if (stride > to_small.rbegin()->first) to_small.emplace(stride, to_small.rbegin()->second * 3);
    if (!to_small.contains(stride)) return std::nullopt;
    layout.sizes[dim] = std::min<std::int64_t>(layout.sizes[dim], 2);
    layout.strides[dim] = to_small[stride];
    to_real.emplace(layout.strides[dim], stride);
  }
  return layout;
}

// A dataless tensor of the given shape that is laid out like the dense sample.
std::optional<at::Tensor> enlarge(const at::Tensor& sample, const Shape& shape, const StrideMap& inherited) {
  if (sample.numel() == 0) return make_dataless(plain_meta(sample));
  if (sample.dim() != std::ssize(shape) || !sample.is_non_overlapping_and_dense()) return std::nullopt;
  StrideMap to_real{{1, 1}};
  for (const std::size_t dim : memory_order(sample.sizes(), sample.strides())) {
    to_real[sample.stride(dim) * sample.size(dim)] = to_real[sample.stride(dim)] * shape[dim];
  }
  to_real.insert(inherited.begin(), inherited.end());
  Shape strides;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const bool has_no_place = sample.size(dim) == 1 && shape[dim] != 1;
    if (has_no_place || shape[dim] <= 0 || !to_real.contains(sample.stride(dim))) return std::nullopt;
    strides.push_back(to_real[sample.stride(dim)]);
  }
  return make_dataless(plain_meta(shape, strides, sample.scalar_type(), sample.device()));
}

}  // namespace

std::int64_t footprint(const OperatorCall& call) {
  std::int64_t total = 0;
  for_each_tensor(call.args, [&](const at::Tensor& tensor) {
    total += std::max(tensor.numel(), extent_of(plain_meta(tensor)));
  });
  return total;
}

void resize_out(const at::Tensor& out, const at::Tensor& result) {
  if (out.sizes() == result.sizes()) return;
  out.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
}

Stack run_on_scratch(const OperatorCall& call) {
  const Trial trial(call, [](const at::Tensor& tensor) { return plain_meta(tensor); });
  for (const auto& [original, stand_in] : trial.pairs()) {
    if (original.sizes() == stand_in.sizes() && original.strides() == stand_in.strides()) continue;
    original.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
  }
  return map_tensors(trial.results(), [&](const at::Tensor& result) {
    if (const at::Tensor* original = trial.original_of(result)) return *original;
    const std::optional<TensorMeta> meta = describe(result);
    if (!meta || trial.shares_memory_with_argument(result)) {
      throw Refused(Refusal::Kind::Unsupported, call.op.schema().name() + " returns an unusual tensor");
    }
    return make_dataless(*meta);
  });
}

std::optional<Stack> run_on_miniatures(const OperatorCall& call, const std::vector<Shape>& shapes) {
  StrideMap inherited;
  std::map<const c10::TensorImpl*, TensorMeta> layouts;
  bool can_shrink = true;
  for_each_tensor(call.args, [&](const at::Tensor& tensor) {
    std::optional<TensorMeta> layout = miniature_of(tensor, inherited);
    can_shrink &= layout.has_value();
    if (layout) layouts[tensor.unsafeGetTensorImpl()] = *std::move(layout);
  });
  const auto is_empty = [](const Shape& shape) { return std::ranges::count(shape, 0) > 0; };
  if (!can_shrink || std::ranges::any_of(shapes, is_empty)) return std::nullopt;

  std::optional<Trial> trial;
  try {
    trial.emplace(call, [&](const at::Tensor& tensor) { return layouts.at(tensor.unsafeGetTensorImpl()); });
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  Stack results = trial->results();
  std::size_t count = 0;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].isTensor()) return std::nullopt;
    const at::Tensor sample = results[i].toTensor();
    if (!sample.defined()) continue;
    const Shape& shape = shapes[std::min(count++, shapes.size() - 1)];
    const at::Tensor* original = trial->original_of(sample);
    const bool is_right_already = original != nullptr && original->sizes() == c10::IntArrayRef(shape);
    std::optional<at::Tensor> result = is_right_already ? *original : enlarge(sample, shape, inherited);
    if (!result) return std::nullopt;
    if (original != nullptr) resize_out(*original, *result);
    results[i] = original != nullptr ? *original : *result;
  }
  return results;
}

bool runs_on_single_elements(const OperatorCall& call, const Stack& results) {
  OperatorCall tried = call;
  // A kernel in Python might compile another for these sizes, as PyTorch's own for bmm on a GPU does.
  if (const auto plain =
          is_written_in_python(call.op, call.device().type()) ? out_overload(call.op) : std::nullopt) {
    tried = {*plain, facts_of(*plain), call.args};
    tried.args.insert(tried.args.end(), results.begin(), results.end());
  }
  try {
    const Trial trial(tried, [](const at::Tensor& tensor) {
      TensorMeta layout = plain_meta(tensor);
      for (std::int64_t& size : layout.sizes) size = std::min<std::int64_t>(size, 1);
      return layout;
    });
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace torchtrace
