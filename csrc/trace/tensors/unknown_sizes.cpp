#include "trace/tensors/unknown_sizes.h"

#include <algorithm>
#include <deque>
#include <ranges>

#include "python/native_function.h"
#include "trace/protocols/protocols.h"
#include "trace/tensors/checks.h"
#include "trace/tensors/late.h"
#include "trace/tensors/recording.h"

namespace torchtrace {
namespace {

constexpr Unsteady kAll = ~Unsteady{0};

bool has_bit(Unsteady bits, int dim) { return (bits >> dim & 1U) != 0; }

enum class Change : std::uint8_t { None, Doubled, Halved, ToOne };

std::int64_t changed(std::int64_t size, Change change) {
  switch (change) {
    case Change::Doubled: return size == 0 ? 2 : 2 * size;
    case Change::Halved: return size / 2;
    case Change::ToOne: return 1;
    default: return size;
  }
}

// The operands without symbols, and with all that is unsteady changed in one way.
class OtherExample {
 public:
  OtherExample(std::span<const Operand> given, std::span<const Unsteady> unsteady, Change change) {
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (given[i].tensor != nullptr) {
        operands.push_back({.tensor = &add_tensor(*given[i].tensor, unsteady[i], change)});
      } else {
        operands.push_back(
            {.number = unsteady[i] != 0 ? add_number(given[i].number, change) : given[i].number});
      }
    }
  }

  std::vector<Operand> operands;

 private:
  const TensorMeta& add_tensor(const TensorMeta& given, Unsteady unsteady, Change change) {
    TensorMeta& meta = tensors_.emplace_back(given);
    meta.forms.clear();
    std::int64_t stride = 1;
    for (int dim = meta.rank() - 1; dim >= 0 && unsteady != 0 && change != Change::None; --dim) {
      if (has_bit(unsteady, dim)) meta.sizes[dim] = changed(meta.sizes[dim], change);
      meta.strides[dim] = std::exchange(stride, stride * std::max<std::int64_t>(meta.sizes[dim], 1));
    }
    return meta;
  }

  PyObject* add_number(PyObject* given, Change change) {
    if (PyFloat_Check(given) && change != Change::None) {
      const double other = change == Change::Doubled ? 2 * PyFloat_AS_DOUBLE(given) + 1 : 0.375;
      return numbers_.emplace_back(steal_or_throw(PyFloat_FromDouble(other)));
    }
    int overflow = 0;
    const std::int64_t value = PyLong_CheckExact(given) ? PyLong_AsLongLongAndOverflow(given, &overflow) : 0;
    if (!PyLong_CheckExact(given) || overflow != 0 || std::abs(value) > kLargestNumber) return given;
    return numbers_.emplace_back(make_int(changed(value, change)));
  }

  std::deque<TensorMeta> tensors_;
  std::vector<Ref> numbers_;
};

void gather_tensors(const Outcome& outcome, std::vector<const TensorMeta*>& into) {
  if (outcome.kind == Outcome::Kind::Tensor) into.push_back(&outcome.meta);
  for (const Outcome& item : outcome.items) gather_tensors(item, into);
}

std::vector<const TensorMeta*> tensors_in(const Outcome& outcome) {
  std::vector<const TensorMeta*> tensors;
  gather_tensors(outcome, tensors);
  return tensors;
}

// For a call that takes no other sizes, such as a sum with a tensor of known ones.
Unsteady unexplained_by(const TensorMeta& result, std::span<const Operand> operands,
                        std::span<const Unsteady> unsteady) {
  Unsteady found = kAll;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const TensorMeta* operand = operands[i].tensor;
    for (int back = 1; operand != nullptr && back <= std::min(result.rank(), operand->rank()); ++back) {
      if (!has_bit(unsteady[i], operand->rank() - back) &&
          operand->sizes[operand->rank() - back] == result.sizes[result.rank() - back]) {
        found &= ~(Unsteady{1} << (result.rank() - back));
      }
    }
  }
  return found;
}

Late* ask_tensor(Trace& trace, NodeId tensor, PyObject* method, Ref example, Ref argument = {}) {
  Node node = {
      .kind = Node::Kind::CallMethod, .target = Ref::create(method), .args = {Argument::of_node(tensor)}};
  if (argument) node.args.push_back(Argument::of_constant(std::move(argument)));
  return add_late(trace, std::move(node), std::move(example));
}

Value* size_along(Trace& trace, Tensor* tensor, int dim) {
  tensor->late_sizes.resize(tensor->meta->rank());
  Late*& size = tensor->late_sizes[dim];
  if (size == nullptr) {
    size = ask_tensor(trace, tensor->node, "size"_py, make_int(tensor->meta->sizes[dim]), make_int(dim));
    size->is_steady = !has_bit(tensor->unsteady_dims, dim);
  }
  return size;
}

Value* stride_along(Trace& trace, Tensor* tensor, int dim) {
  return ask_tensor(trace, tensor->node, "stride"_py, make_int(tensor->meta->strides[dim]), make_int(dim));
}

Value* shape_of(Trace& trace, Tensor* tensor) {
  Values sizes;
  for (int dim = 0; dim < tensor->meta->rank(); ++dim) sizes.push_back(size_along(trace, tensor, dim));
  return trace.tuple(std::move(sizes), global_type<"torch", "Size">());
}

}  // namespace

Steadiness find_steadiness(const Node& call, std::span<const Operand> operands,
                           std::span<const Unsteady> unsteady, const Outcome& outcome, Evidence evidence,
                           std::span<const Ref> literals) {
  const std::vector<const TensorMeta*> results = tensors_in(outcome);
  Steadiness found = {.results = std::vector<Unsteady>(results.size())};
  const auto compare_with = [&](Change change, int fill) {
    const OtherExample example(operands, unsteady, change);
    const std::shared_ptr<const Inference> other =
        evidence == Evidence::Metadata ? infer(call, example.operands)
                                       : infer_from_example(call, example.operands, {fill, literals});
    if (other->refusal) return false;
    found.is_random |= other->effects.is_random;
    const std::vector<const TensorMeta*> others = tensors_in(other->outcome);
    const bool is_alike = std::ranges::equal(results, others, {}, &TensorMeta::rank, &TensorMeta::rank);
    found.keeps_structure &= is_alike;
    for (std::size_t i = 0; is_alike && i < results.size(); ++i) {
      for (int dim = 0; dim < results[i]->rank(); ++dim)
        found.results[i] |= results[i]->sizes[dim] != others[i]->sizes[dim] ? Unsteady{1} << dim : 0;
    }
    return true;
  };

  if (evidence != Evidence::Metadata) {
    compare_with(Change::None, 0);
    compare_with(Change::None, 1);
    for (Unsteady& result : found.results) {
      if (result == 0 && evidence == Evidence::DataThatDecidesSizes) result = kAll;
    }
  }
  if (std::ranges::all_of(unsteady, [](Unsteady bits) { return bits == 0; })) return found;
  int accepted = 0;
  for (const Change change : {Change::Doubled, Change::Halved, Change::ToOne})
    accepted += compare_with(change, 1) && change != Change::ToOne ? 1 : 0;
  for (std::size_t i = 0; accepted == 0 && i < results.size(); ++i)
    found.results[i] |= unexplained_by(*results[i], operands, unsteady);
  return found;
}

Value* ask_for_size(Trace& trace, Tensor* tensor, PyObject* question, const Args& args) {
  if (!may_be_late(trace)) return nullptr;
  Values given = args.without_first().positional;
  std::ranges::copy(args.keywords | std::views::values, std::back_inserter(given));
  if (question == "shape"_py || (question == "size"_py && given.empty())) return shape_of(trace, tensor);
  if (question == "stride"_py && given.empty()) {
    Values strides;
    for (int dim = 0; dim < tensor->meta->rank(); ++dim) strides.push_back(stride_along(trace, tensor, dim));
    return trace.tuple(std::move(strides));
  }
  if (question == "size"_py || question == "stride"_py) {
    const Py_ssize_t index = index_from(trace, given[0]);
    const int dim = static_cast<int>(index < 0 ? index + tensor->meta->rank() : index);
    return question == "size"_py ? size_along(trace, tensor, dim) : stride_along(trace, tensor, dim);
  }
  if (question != "numel"_py && question != "nelement"_py) return nullptr;
  Late* count =
      ask_tensor(trace, tensor->node, "numel"_py, make_int(product_of(tensor->meta->all_sizes()).hint()));
  count->is_steady = tensor->unsteady_dims == 0;
  return count;
}

bool expect_structure(Trace& trace, NodeId node, const Outcome& outcome) {
  if (!may_be_late(trace)) return false;
  Late* measure =
      outcome.kind == Outcome::Kind::Tensor
          ? ask_tensor(trace, node, "dim"_py, make_int(outcome.meta.rank()))
          : add_late(trace,
                     {.target = Ref::create(global<"builtins", "len">()), .args = {Argument::of_node(node)}},
                     make_int(std::ssize(outcome.items)));
  measure->is_steady = true;
  return try_settle(trace, measure) != nullptr;
}

}  // namespace torchtrace
