// The memo in front of examine().
#include "infer/inference.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "graph/first_uses.h"
#include "infer/derivative.h"
#include "infer/examine.h"
#include "infer/targets.h"
#include "python/objects.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

constexpr std::size_t kMemoCapacity = 1 << 14;

// Everything that decides a call's inference, as bytes. Each part shows where it ends.
class Key {
 public:
  Key(const Node& call, PyObject* callable, std::span<const Operand> operands) : operands_(operands) {
    bytes_.reserve(256);
    const Modes modes = current_modes();
    add(callable, modes.grad_enabled, modes.inference, modes.intercepted, modes.cuda_device, modes.settings,
        call.kind);
    add(static_cast<int>(call.args.size()));
    for (const Argument& argument : call.args) add_argument(argument);
    for (const Keyword& keyword : call.kwargs) {
      add_constant(keyword.name);
      add_argument(keyword.value);
    }
  }

  const std::string& bytes() const { return bytes_; }
  // False if some constant is more than its value, so that the bytes can't stand for it.
  bool is_complete() const { return is_complete_; }
  bool has_constant_tensor() const { return has_constant_tensor_; }
  bool has_all_operands() const { return first_uses_.size() == operands_.size(); }

  const std::vector<int>& first_uses() const { return first_uses_; }

 private:
  template <typename... Values>
  void add(const Values&... values) {
    (bytes_.append(reinterpret_cast<const char*>(&values), sizeof(Values)),
     ...);  // NOLINT(bugprone-sizeof-expression)
  }

  template <typename Item>
  void add_items(std::span<const Item> items) {
    add(static_cast<int>(items.size()));
    bytes_.append(reinterpret_cast<const char*>(items.data()), items.size_bytes());
  }

  void add_argument(const Argument& argument) {
    add(argument.kind);
    if (argument.kind == Argument::Kind::Node) return add_operand(argument.node);
    if (argument.kind == Argument::Kind::Constant) return add_constant(argument.constant);
    if (argument.constant) is_complete_ = false;
    add(static_cast<int>(argument.items.size()));
    for (const Argument& item : argument.items) add_argument(item);
  }

  void add_operand(NodeId node) {
    first_uses_.push_back(seen_.add(node));
    if (first_uses_.size() > operands_.size()) return;
    const Operand& operand = operands_[first_uses_.size() - 1];
    add(first_uses_.back(), operand.tensor != nullptr);
    if (operand.tensor == nullptr) {
      add(operand.size.has_value(), operand.size.value_or(0).form());
      return add_constant(operand.number);
    }
    const TensorMeta& meta = *operand.tensor;
    add_items<std::int64_t>(meta.sizes);
    add_items<std::int64_t>(meta.strides);
    add_items<const Polynomial*>(meta.forms);
    add(std::array<std::int8_t, 3>{meta.dtype, meta.device_type, meta.device_index},
        std::array{meta.requires_grad, meta.is_leaf, meta.is_inference, meta.is_conj, meta.is_neg});
  }

  void add_constant(PyObject* constant) {
    if (is_plain_constant(constant)) return add_value(constant);
    is_complete_ = false;
    has_constant_tensor_ |= holds_tensor(constant);
  }

  void add_value(PyObject* value) {
    add(Py_TYPE(value));
    if (PyFloat_CheckExact(value)) {
      add(PyFloat_AS_DOUBLE(value));
    } else if (PyLong_CheckExact(value)) {
      int overflow = 0;
      add(PyLong_AsLongLongAndOverflow(value, &overflow));
      is_complete_ &= overflow == 0;
    } else if (PyComplex_CheckExact(value)) {
      add(PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value));
    } else if (PyUnicode_CheckExact(value)) {
      const auto size = static_cast<std::size_t>(PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value));
      add(static_cast<char>(PyUnicode_KIND(value)));
      add_items<char>({static_cast<const char*>(PyUnicode_DATA(value)), size});
    } else if (PyTuple_Check(value)) {
      add(PyTuple_GET_SIZE(value));
      for (PyObject* item : tuple_items(value)) add_value(item);
    } else if (PySlice_Check(value)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(value);
      for (PyObject* bound : {slice->start, slice->stop, slice->step}) add_value(bound);
    } else if (is_numpy_number(value)) {
      add_value(call_python(attribute(value, "item")));
    } else if (is_device(value)) {
      add(PyObject_Hash(value));  // a device's hash is its type and index, side by side
    } else {
      add(value);  // what remains lives as long as the interpreter: None, True, torch.float32
    }
  }

  static bool is_device(PyObject* value) {
    static PyObject* const device_type = imported("torch", "device").release();
    return as_object(Py_TYPE(value)) == device_type;
  }

  static bool holds_tensor(PyObject* constant) {
    if (PyTuple_Check(constant)) return std::ranges::any_of(tuple_items(constant), holds_tensor);
    return is_tensor_type(Py_TYPE(constant));
  }

  std::span<const Operand> operands_;
  std::string bytes_;
  FirstUses<NodeId> seen_;
  std::vector<int> first_uses_;
  bool is_complete_ = true;
  bool has_constant_tensor_ = false;
};

struct Entry {
  Ref callable;  // the key has its address, which must not be reused
  std::shared_ptr<const Inference> inference;
};

// Guarded by the GIL. Never destroyed, since it holds Python objects.
std::unordered_map<std::string, Entry>& memo() {
  static auto* const entries = new std::unordered_map<std::string, Entry>;
  return *entries;
}

Target target_of(const Node& call, std::span<const Operand> operands) {
  const bool starts_with_tensor =
      !call.args.empty() && call.args[0].kind == Argument::Kind::Node && operands[0].tensor != nullptr;
  return classify(call, starts_with_tensor);
}

std::shared_ptr<const Inference> find_or_examine(const Node& call, std::span<const Operand> operands,
                                                 bool may_run_foreign_code) {
  Ref callable = callable_of(call);
  const Key key(call, callable, operands);
  if (!key.has_all_operands()) throw std::logic_error("infer needs one operand for each use of a node");
  if (key.is_complete()) {
    if (const auto found = memo().find(key.bytes()); found != memo().end()) return found->second.inference;
  }

  const Target target = target_of(call, operands);
  if (!may_run_foreign_code && (target.kind == Target::Kind::Foreign || !key.is_complete())) return nullptr;
  if (key.has_constant_tensor()) {
    const Refusal refusal{Refusal::Kind::Unsupported, "a real tensor is among its constants"};
    return std::make_shared<Inference>(Inference{.refusal = refusal});
  }
  Examination found = examine(call, target, operands, key.first_uses());
  // A replay would miss a later change to such a constant.
  if (!key.is_complete()) found.inference.lowering = nullptr;
  auto inference = std::make_shared<const Inference>(std::move(found.inference));
  if (found.is_repeatable && key.is_complete()) {
    if (memo().size() >= kMemoCapacity) clear_inferences();
    memo().try_emplace(key.bytes(), Entry{std::move(callable), inference});
  }
  return inference;
}

}  // namespace

std::shared_ptr<const Inference> infer(const Node& call, std::span<const Operand> operands) {
  return find_or_examine(call, operands, /*may_run_foreign_code=*/true);
}

std::shared_ptr<const Inference> infer_if_pytorch(const Node& call, std::span<const Operand> operands) {
  return find_or_examine(call, operands, /*may_run_foreign_code=*/false);
}

std::shared_ptr<const Inference> infer_from_example(const Node& call, std::span<const Operand> operands,
                                                    const ExampleData& data) {
  const std::vector<int> first_uses = Key(call, callable_of(call), operands).first_uses();
  return std::make_shared<Inference>(
      examine_example(call, target_of(call, operands), operands, first_uses, data));
}

void clear_inferences() {
  // Freeing an entry can run Python code, which must find the memo in one piece.
  std::unordered_map<std::string, Entry> forgotten;
  forgotten.swap(memo());
  clear_derivatives();
}

}  // namespace torchtrace
