#include "infer/lifting.h"

#include <algorithm>
#include <numeric>

#include "infer/dataless.h"
#include "ops/size_rules.h"
#include "torch/layout.h"

namespace torchtrace {
namespace {

// Calls visit(const Size&) for each size, stride and int in the value that may have symbols.
template <typename Visit>
void for_each_size(const c10::IValue& value, const Visit& visit) {
  if (value.isSymInt()) {
    visit(size_in(value));
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_size(item, visit);
  } else if (is_given(value) && has_symbols(value.toTensor())) {
    for (const c10::SymInt& size : value.toTensor().sym_sizes()) visit(to_size(size));
    for (const c10::SymInt& stride : value.toTensor().sym_strides()) visit(to_size(stride));
    visit(0);  // its offset alone may have them
  }
}

// Kernels lay their results out by comparing their operands' strides, and where those are equal their sizes.
void assume_order_of_strides(const TensorMeta& meta) {
  std::vector<int> dims;
  for (int dim = 0; dim < meta.rank(); ++dim) {
    if (meta.sizes[dim] > 1) dims.push_back(dim);
  }
  std::ranges::sort(dims, {}, [&](int dim) { return meta.strides[dim]; });
  const auto are_tied = [](const Size& left, const Size& right) {
    return !is_less(left, right) && is_equal(left, right);
  };
  for (std::size_t i = 1; i < dims.size(); ++i) {
    if (are_tied(meta.stride(dims[i - 1]), meta.stride(dims[i])) && meta.strides[dims[i]] != 0)
      are_tied(meta.size(dims[i - 1]), meta.size(dims[i]));
  }
}

class Lifting {
 public:
  explicit Lifting(const OperatorCall& call) : call_(call), example_{call.op, call.facts, {}} {
    for (const c10::IValue& value : call.args) example_.args.push_back(at_hints(value));
  }

  Stack run(c10::function_ref<Stack(const OperatorCall&)> simulate) {
    if (call_.op.hasTag(at::Tag::inplace_view) && !has_symbols(call_.tensor(0)))
      refuse("reshapes a tensor by symbols");
    const Stack results = simulate(example_);
    if (call_.op.hasTag(at::Tag::inplace_view)) {
      const at::Tensor view = lift_views({example_.args[0]})[0].toTensor();
      call_.tensor(0).unsafeGetTensorImpl()->set_sizes_and_strides(view.sym_sizes(), view.sym_strides(),
                                                                   view.sym_storage_offset());
      return {call_.args[0]};
    }
    for (const Pair& pair : pairs_) {
      if (pair.example.sizes() != c10::IntArrayRef(pair.meta.sizes) ||
          pair.example.strides() != c10::IntArrayRef(pair.meta.strides))
        refuse("resizes an argument");
    }
    if (call_.facts->form == OperatorFacts::Form::View) return lift_views(results);
    if (std::optional<Stack> lifted = lift_by_rule(results)) return *std::move(lifted);
    for (const c10::IValue& value : call_.args) for_each_size(value, fixed);
    return map_tensors(results,
                       [&](const at::Tensor& result) { return original_of(result).value_or(result); });
  }

 private:
  struct Pair {
    at::Tensor original;
    TensorMeta meta;
    at::Tensor example;
  };

  [[noreturn]] void refuse(const char* reason) const {
    throw Refused(Refusal::Kind::Unsupported, call_.op.schema().name() + " " + reason);
  }

  c10::IValue at_hints(const c10::IValue& value) {
    if (value.isSymInt()) return size_in(value).hint();
    if (value.isSymIntList()) return hints_of(sizes_in(value));
    return map_tensors({value}, [&](const at::Tensor& tensor) {
      if (!has_symbols(tensor)) return tensor;
      for (const Pair& pair : pairs_) {
        if (pair.original.is_same(tensor)) return pair.example;
      }
      const std::optional<TensorMeta> meta = describe(tensor);
      if (!meta) refuse("takes an unusual tensor");
      TensorMeta hints = *meta;
      hints.forms.clear();
      return pairs_.emplace_back(Pair{tensor, *meta, make_dataless(hints)}).example;
    })[0];
  }

  // The argument that the result is, if any.
  std::optional<at::Tensor> original_of(const at::Tensor& result) const {
    for (const Pair& pair : pairs_) {
      if (pair.example.is_same(result)) return pair.original;
      if (uses_storage(pair.example, result.storage())) refuse("returns a view");
    }
    std::optional<at::Tensor> found;
    for_each_tensor(call_.args, [&](const at::Tensor& argument) {
      if (argument.is_same(result)) found = argument;
    });
    return found;
  }

  Stack lift_views(const Stack& results) const {
    const Views views = call_.facts->views != nullptr ? call_.facts->views(call_) : Views();
    const at::Tensor& base = call_.tensor(0);
    // The example of a tensor with symbols starts its storage.
    const std::int64_t shift = has_symbols(base) ? -to_size(base.sym_storage_offset()).hint() : 0;
    std::size_t count = 0;
    return map_tensors(results, [&](const at::Tensor& example) {
      if (count == views.size()) refuse("has no rule for symbolic sizes");
      auto [sizes, strides, offset] = views[count++];
      if (example.sizes() != c10::IntArrayRef(hints_of(sizes))) refuse("has other sizes than its rule says");
      const bool is_empty = example.numel() == 0;
      for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
        sizes[dim] = settled(sizes[dim]);
        if (strides[dim].hint() == example.strides()[dim]) continue;
        if (!is_empty && sizes[dim] != 1) refuse("has other strides than its rule says");
        strides[dim] = example.strides()[dim];
      }
      if (!is_empty && offset.hint() + shift != example.storage_offset())
        refuse("starts elsewhere than its rule says");
      TensorMeta meta = plain_meta(example);
      meta.set_layout(sizes, strides);
      meta.is_inference = base.is_inference();
      meta.is_conj = base.is_conj();
      meta.is_neg = base.is_neg();
      return make_tensor(meta, base.storage(), offset);
    });
  }

  std::optional<Stack> lift_by_rule(const Stack& results) const {
    const ResultSizes rule = call_.facts->sizes != nullptr ? call_.facts->sizes(call_) : ResultSizes();
    if (rule.empty()) return std::nullopt;
    for (const Pair& pair : pairs_) assume_order_of_strides(pair.meta);
    bool agrees = true;
    std::size_t count = 0;
    Stack lifted = map_tensors(results, [&](const at::Tensor& example) {
      Sizes sizes = rule[std::min(count++, rule.size() - 1)];
      if (std::optional<at::Tensor> original = original_of(example)) return *original;
      if (example.sizes() != c10::IntArrayRef(hints_of(sizes))) {
        agrees &= count > 1 && example.sizes() == c10::IntArrayRef{0};  // a statistic that was not asked for
        return example;
      }
      for (Size& size : sizes) size = settled(size);
      TensorMeta meta = describe(example).value();
      meta.set_layout(sizes, strides_for(meta, sizes, agrees));
      return make_dataless(meta);
    });
    return agrees ? std::optional(std::move(lifted)) : std::nullopt;
  }

  Sizes strides_for(const TensorMeta& example, const Sizes& sizes, bool& is_dense) const {
    if (call_.facts->name.ends_with("empty_strided")) return sizes_in(*call_.named("stride"));
    return strides_like(example, sizes, [&](int dim) -> Size {
      is_dense &= example.sizes[dim] < 2;
      // Such a stride leads to no element, and is handed down from an operand.
      for (const Pair& pair : pairs_) {
        const auto found = std::ranges::find(pair.meta.strides, example.strides[dim]);
        if (found != pair.meta.strides.end()) return pair.meta.stride(found - pair.meta.strides.begin());
      }
      return example.strides[dim];
    });
  }

  const OperatorCall& call_;
  std::vector<Pair> pairs_;
  OperatorCall example_;
};

}  // namespace

bool has_symbols(const OperatorCall& call) {
  bool found = false;
  for (const c10::IValue& value : call.args)
    for_each_size(value, [&](const Size& /*size*/) { found = true; });
  return found;
}

Stack lift(const OperatorCall& call, c10::function_ref<Stack(const OperatorCall&)> simulate) {
  return Lifting(call).run(simulate);
}

}  // namespace torchtrace
