#include "trace/tensors/late.h"

#include <algorithm>
#include <ranges>

#include "infer/size_arithmetic.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/protocols/protocols.h"
#include "trace/tensors/checks.h"
#include "trace/tensors/recording.h"
#include "trace/tensors/tensors.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

// Each item of a tolist() is a node.
constexpr std::int64_t kLongestList = 4096;

Ref made_up_number(PyTypeObject* type, double value = 2.5) {
  return call_python(as_object(type), steal_or_throw(PyFloat_FromDouble(value)));
}

PyTypeObject* type_of_elements(const TensorMeta& meta) {
  const std::string dtype = dtype_name(meta);
  if (dtype == "bool") return &PyBool_Type;
  if (dtype.starts_with("complex")) return &PyComplex_Type;
  return dtype.find("float") != std::string::npos ? &PyFloat_Type : &PyLong_Type;
}

PyTypeObject* type_read_by(PyObject* method, const TensorMeta& meta) {
  if (method == "item"_py || method == "tolist"_py) return type_of_elements(meta);
  if (method == "__int__"_py || method == "__index__"_py) return &PyLong_Type;
  if (method == "__float__"_py) return &PyFloat_Type;
  return method == "__complex__"_py ? &PyComplex_Type : &PyBool_Type;
}

// `whole` is the node of a nested list with these sizes. `real` is that list on this call, or null.
Value* unpack_list(Trace& trace, Node whole, std::span<const std::int64_t> sizes, PyTypeObject* type,
                   PyObject* real) {
  if (sizes.empty())
    return add_late(trace, std::move(whole), real != nullptr ? Ref::create(real) : made_up_number(type));
  whole.exit.is_unforeseen = true;
  const NodeId list = add_operation(trace, std::move(whole));
  ++trace.recording.tensor_operations;
  Values items;
  for (std::int64_t index = 0; index < sizes[0]; ++index) {
    Node item = {.target = Ref::create(global<"operator", "getitem">()),
                 .args = {Argument::of_node(list), Argument::of_constant(make_int(index))}};
    items.push_back(unpack_list(trace, std::move(item), sizes.subspan(1), type,
                                real != nullptr ? PyList_GET_ITEM(real, index) : nullptr));
  }
  return trace.list(std::move(items));
}

// Null if the call would raise, or is not on a tensor that constants alone have made.
Value* read_literal(Trace& trace, PyObject* method, const Args& args) {
  const bool is_alone = args.positional.size() == 1 && args.keywords.empty();
  const Ref tensor = is_alone ? value_of_literal(trace, as<Tensor>(args.positional[0])) : Ref();
  if (!tensor) return nullptr;
  const Ref result = Ref::steal(PyObject_CallMethodNoArgs(tensor, method));
  if (!result) drop_error();
  return result ? from_plain(trace, result) : nullptr;
}

bool is_readable(Trace& trace, Value* value) {
  Tensor* tensor = as<Tensor>(value);
  if (tensor == nullptr) return as<Constant>(value) != nullptr && is_tensor_or_number(value);
  return !may_be_handled(trace, tensor) && device_name(meta_of(trace, tensor)) != "meta";
}

Argument number_argument(Trace& trace, Value* value) {
  if (as<Tuple>(value) != nullptr || as<List>(value) != nullptr)
    return to_structure(trace, value, [&](Value* item) { return number_argument(trace, item); });
  if (as<Constant>(value) != nullptr && !is_variable(value))
    return Argument::of_constant(Ref::create(trace.pin(value)));
  return Argument::of_node(node_of(trace, resolve(value)));
}

Node call_on_numbers(Trace& trace, PyObject* function, const Args& args) {
  Node node = {.target = Ref::create(function)};
  for (Value* value : args.positional) node.args.push_back(number_argument(trace, value));
  for (const auto& [name, value] : args.keywords)
    node.kwargs.push_back({Ref::create(name), number_argument(trace, value)});
  return node;
}

// A call of a function of numbers, whose arguments are numbers and lists or tuples of them.
class Computation {
 public:
  Computation(Trace& trace, PyObject* function, const Args& args)
      : trace_(trace), function_(function), args_(args) {
    for (Value* value : args.positional) std::ranges::copy(parts_of(value), std::back_inserter(numbers_));
    for (const auto& keyword : args.keywords) numbers_.push_back(keyword.second);
  }

  Value* record() {
    if (std::ranges::none_of(numbers_, is_late) || !std::ranges::all_of(numbers_, is_number)) return nullptr;
    Ref example = evaluate({});
    for (const double other : {0.5, 3.0}) example = example ? example : evaluate(other);
    if (!example || !is_number_type(Py_TYPE(example.get())) || !make_type_certain()) return nullptr;
    const bool is_int_arithmetic = follows_from_sizes();
    Node node = call_on_numbers(trace_, is_int_arithmetic ? symbolic_form(function_) : function_, args_);
    const bool may_fail = call_python(package::may_fail_on_numbers(), function_) == Py_True;
    Late* result = add_late(trace_, std::move(node), std::move(example), may_fail);
    trace_.recording.graph[result->node].exit.is_unforeseen = !is_int_arithmetic;
    result->is_steady = std::ranges::all_of(numbers_, [](Value* number) {
      return is_late(number) ? as<Late>(number)->is_steady : !is_variable(number);
    });
    return result;
  }

 private:
  static bool is_number_type(const PyTypeObject* type) {
    return type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type || type == &PyComplex_Type;
  }
  static bool is_number(Value* value) { return as<Tensor>(value) == nullptr && is_tensor_or_number(value); }
  static bool is_sequence(Value* value) {
    return type_of(value) == &PyList_Type || type_of(value) == &PyTuple_Type;
  }
  Values parts_of(Value* value) const { return is_sequence(value) ? items_of(trace_, value) : Values{value}; }

  // Then a plan computes it, in 64 bits and without raising.
  bool follows_from_sizes() const {
    const auto is_size = [&](Value* value) {
      const Late* late = as<Late>(value);
      const Node* node = late != nullptr ? &trace_.recording.graph[node_of(trace_, value)] : nullptr;
      return type_of(value) == &PyLong_Type &&
             (late != nullptr ? node->kind != Node::Kind::Input && !node->exit.is_unforeseen
                              : !is_variable(value));
    };
    const bool divides =
        function_ == global<"operator", "floordiv">() || function_ == global<"operator", "mod">();
    return symbolic_form(function_) != nullptr && args_.positional.size() <= 2 &&
           std::ranges::all_of(args_.positional, is_size) && !(divides && is_late(args_.positional[1]));
  }

  Ref example_of(Value* value, std::optional<double> other) const {
    if (const Late* late = as<Late>(value)) return other ? made_up_number(late->type, *other) : late->example;
    if (!is_sequence(value)) return resolve(value)->real;
    std::vector<Ref> items;
    for (Value* item : parts_of(value)) items.push_back(example_of(item, other));
    return torchtrace::make_tuple(items);
  }

  // On the examples, or with `other` for each late number. Null if it raises.
  Ref evaluate(std::optional<double> other) const {
    std::vector<Ref> positional;
    positional.reserve(args_.positional.size());
    for (Value* value : args_.positional) positional.push_back(example_of(value, other));
    const Ref keywords = steal_or_throw(PyDict_New());
    for (const auto& [name, value] : args_.keywords)
      check(PyDict_SetItem(keywords, name, example_of(value, other)));
    Ref result = Ref::steal(PyObject_Call(function_, torchtrace::make_tuple(positional), keywords));
    if (!result) drop_error();
    return result;
  }

  // min and max return one of their operands. A negative exponent makes an int's power a float, and a
  // negative base makes a root complex.
  bool make_type_certain() {
    if (function_ == global<"builtins", "min">() || function_ == global<"builtins", "max">())
      return std::ranges::all_of(numbers_,
                                 [&](Value* each) { return type_of(each) == type_of(numbers_[0]); });
    if (function_ != global<"operator", "__pow__">()) return true;
    const bool is_root = type_of(numbers_[1]) == &PyFloat_Type;
    if (!is_root && type_of(numbers_[0]) == &PyFloat_Type) return true;
    Value* decider = numbers_[is_root ? 0 : 1];
    if (type_of(decider) == &PyComplex_Type) return false;
    const bool is_example_negative = PyFloat_AsDouble(example_of(decider, {})) < 0;
    Value* is_negative = compare(trace_, Py_LT, decider, trace_.integer(0));
    if (!is_late(is_negative)) return is_true(trace_, is_negative) == is_example_negative;
    return !is_example_negative && expect(trace_, as<Late>(is_negative), false, Expectation::Guessed);
  }

  Trace& trace_;
  PyObject* function_;
  const Args& args_;
  Values numbers_;
};

// math.sqrt(tensor) takes the tensor as a float.
Args with_tensors_as_floats(Trace& trace, PyObject* function, Args args) {
  if (!PyCFunction_Check(function) || PyCFunction_GET_SELF(function) != global<"math">()) return args;
  for (Value*& value : args.positional) {
    if (as<Tensor>(value) == nullptr || call_python(package::takes_floats(), function) != Py_True) continue;
    value = call_special(trace, value, "__float__"_py);
  }
  return args;
}

Value* trace_math(const Invocation& call) {
  return try_fold(call.trace, call.callee, with_tensors_as_floats(call.trace, call.callee, call.args));
}

// An address is only good for comparing: it has no node, so it can't be rebuilt.
Value* trace_data_ptr(const Invocation& call) {
  Tensor* tensor = as<Tensor>(call[0]);
  if (tensor == nullptr || may_be_handled(call.trace, tensor) || call.trace.subgraph != nullptr)
    return nullptr;
  meta_of(call.trace, tensor);
  auto* address = call.trace.make<Late>(&PyLong_Type);
  address->example = make_int(1);
  address->addressed = tensor;
  return address;
}

bool has_own_address(const Tensor* tensor) {
  return !tensor->has_unknown_sizes && std::ranges::count(tensor->meta->sizes, 0) == 0 &&
         device_name(*tensor->meta) != "meta";
}

Ref have_one_address(Positional tensors) {
  PyObject* address = global<"torch._C", "TensorBase.data_ptr">();
  return steal_or_throw(
      PyObject_RichCompare(call_python(address, tensors[0]), call_python(address, tensors[1]), Py_EQ));
}

const BuiltinTable late_table = {
    {"math",
     "acos acosh asin asinh atan atan2 atanh cbrt comb copysign cos cosh degrees dist erf erfc exp exp2 "
     "expm1 fabs factorial fma fmod frexp fsum gamma gcd hypot isclose isfinite isinf isnan isqrt lcm ldexp "
     "lgamma log log10 log1p log2 modf nextafter perm pow radians remainder sin sinh sqrt tan tanh ulp",
     trace_math},
    {"torch._C", "TensorBase.data_ptr", trace_data_ptr, 1, 1},
    {package::kIntrinsics, "is_late",
     [](const Invocation& call) { return call.trace.boolean(is_late(call[0])); }, 1, 1},
};

}  // namespace

bool may_be_late(const Trace& trace) { return trace.settings.reads_data && trace.subgraph == nullptr; }

Late* add_late(Trace& trace, Node node, Ref example, bool may_fail) {
  auto* late = trace.make<Late>(Py_TYPE(example.get()));
  late->example = std::move(example);
  node.exit.is_unforeseen = node.kind == Node::Kind::CallFunction;
  node.effects.can_fail_on_data = may_fail;
  late->node = add_operation(trace, std::move(node), may_fail);
  ++trace.recording.tensor_operations;
  trace.recording.reads_data = true;
  return late;
}

Late* as_late(Trace& trace, Value* variable) {
  auto* late = trace.make<Late>(variable->type);
  late->example = variable->real;
  late->node = node_of(trace, variable);
  return late;
}

Value* read_data(Trace& trace, PyObject* method, const Args& args) {
  const auto is_fit = [&](Value* value) { return is_readable(trace, value); };
  Tensor* tensor = args.positional.empty() ? nullptr : as<Tensor>(args.positional[0]);
  if (tensor == nullptr || method == "numpy"_py || !std::ranges::all_of(args.positional, is_fit) ||
      !std::ranges::all_of(args.keywords | std::views::values, is_fit) ||
      !has_stock_method(trace, tensor, method) ||
      dict_get(trace, instance_dict(trace, tensor), trace.known(method)) != nullptr) {
    return nullptr;
  }
  if (Value* constant = read_literal(trace, method, args)) return constant;
  const bool reads_float = method == "item"_py || method == "__float__"_py;
  if (reads_float && args.positional.size() == 1 && args.keywords.empty()) {
    if (Value* number = trace.tallies.read(tensor)) return number;
  }
  const bool is_list = method == "tolist"_py;
  const bool compares = method == "equal"_py || method == "allclose"_py;
  const std::int64_t count = product_of(tensor->meta->all_sizes()).hint();
  const bool is_misused = !compares && (args.positional.size() > 1 || !args.keywords.empty());
  if (!may_be_late(trace) || is_misused || (is_list && count > kLongestList)) return nullptr;
  if (!is_list && !compares && count != 1 && !tensor->has_unknown_sizes)
    graph_break(Reason::OperationRaises, str_of(method) + "() of a tensor that has not just one element");
  for (int dim = 0; is_list && dim < tensor->meta->rank(); ++dim)
    index_from(trace, call_special(trace, tensor, "size"_py, {trace.integer(dim)}));

  Args all = args;
  all.positional.insert(all.positional.begin() + 1, trace.known(method));
  Node node = call_on_numbers(trace, package::read_data(), all);
  PyTypeObject* type = type_read_by(method, *tensor->meta);
  const Ref real = type != &PyBool_Type || is_list ? real_result_of(trace, node) : Ref();
  if (is_list) return unpack_list(trace, std::move(node), std::vector(tensor->meta->sizes), type, real);
  const bool is_total = !tensor->has_unknown_sizes && (method == "item"_py || method == "__bool__"_py);
  return add_late(trace, std::move(node), real ? real : made_up_number(type), !is_total);
}

Value* compute_late(Trace& trace, PyObject* function, const Args& args) {
  if (!trace.recording.reads_data || !may_be_late(trace) ||
      call_python(package::is_function_of_numbers(), function) != Py_True) {
    return nullptr;
  }
  const bool is_own_type = args.positional.size() == 1 && args.keywords.empty() &&
                           is_late(args.positional[0]) && function == as_object(args.positional[0]->type);
  return is_own_type ? args.positional[0] : Computation(trace, function, args).record();
}

Value* truth_of(Trace& trace, Value* value) {
  const Tensor* tensor = as<Tensor>(value);
  if (tensor == nullptr) return compute_late(trace, as_object(&PyBool_Type), {{value}});
  if (tensor->certain_truth && tensor->base->writes == 0) return trace.boolean(*tensor->certain_truth);
  return read_data(trace, "__bool__"_py, {{value}});
}

bool has_known_truth(Trace& trace, Tensor* tensor) {
  const bool may_be_buffer =
      tensor->is_outside() && trace.guards[tensor->source].source.kind == Source::Kind::DictItem;
  if (may_be_buffer && !tensor->meta && describe(tensor->real)) meta_of(trace, tensor);
  return is_literal(trace, tensor) || (tensor->certain_truth && tensor->base->writes == 0);
}

void note_certain_comparison(Trace& trace, int op, Value* left, Value* right, Value* result) {
  const Tensor* draw = as<Tensor>(left);
  Tensor* answer = as<Tensor>(result);
  if (draw == nullptr || answer == nullptr || !draw->is_uniform_draw || draw->base->writes > 0 ||
      answer->has_unknown_sizes || product_of(answer->meta->all_sizes()) != 1 ||
      (op != Py_LT && op != Py_GE) || as<Constant>(right) == nullptr) {
    return;
  }
  if (is_true(trace, compare(trace, Py_LE, right, trace.integer(0)))) answer->certain_truth = op == Py_GE;
}

std::optional<bool> compare_addresses(Trace& trace, Value* left, Value* right) {
  Tensor* one = is_late(left) ? as<Late>(left)->addressed : nullptr;
  Tensor* other = is_late(right) ? as<Late>(right)->addressed : nullptr;
  if (one == nullptr || other == nullptr || trace.recording.replaces_data) return std::nullopt;
  if (one == other) return true;
  if (one->is_outside() && other->is_outside()) {
    PyObject* question = native_function<have_one_address, 2>("have_one_address");
    return trace.pin(trace.read_call(question, {one, other})) == Py_True;
  }
  // Eager may give a new tensor the memory of one that it has freed, so both must still be there.
  const bool are_apart = one->base != other->base &&
                         !(one->base->is_outside() && other->base->is_outside()) && has_own_address(one) &&
                         has_own_address(other) &&
                         std::max(one->birth, other->birth) < std::min(left->birth, right->birth);
  return are_apart ? std::optional(false) : std::nullopt;
}

void refuse_late(const Values& values, const std::string& user) {
  if (std::ranges::any_of(values, is_late))
    graph_break(Reason::TensorData, user + " needs a number that comes from a tensor");
}

}  // namespace torchtrace
