// Operators, truth, identity and subscripts, through the special methods of their operands.
#include <array>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/builtins/numpy.h"
#include "trace/tensors/checks.h"
#include "trace/tensors/late.h"
#include "trace/tensors/tensors.h"

namespace torchtrace {
namespace {

// The result of id(), for each object that it was asked of.
struct Addresses : std::unordered_map<PyObject*, Value*> {};

// An operator's function in the `operator` module, its special method, and that of the right operand.
struct Operator {
  PyObject* function;
  PyObject* method;
  PyObject* reflected;
  PyObject* plain_function = function;  // `+` for `+=`
};

Operator make_operator(const std::string& name, const std::string& reflected) {
  PyObject* method = intern(("__" + name + "__").c_str());
  return {steal_or_throw(PyObject_GetAttr(global<"operator">(), method)).release(), method,
          intern(("__" + reflected + "__").c_str())};
}

const Operator& binary_operator(int op) {
  static const auto operators = [] {
    std::vector<Operator> all;
    for (const std::string prefix : {"", "i"}) {
      for (const std::string name : {"add", "and", "floordiv", "lshift", "matmul", "mul", "mod", "or", "pow",
                                     "rshift", "sub", "truediv", "xor"}) {
        all.push_back(make_operator(prefix + name, "r" + name));
        all.back().plain_function = all[(all.size() - 1) % kInPlace].function;
      }
    }
    return all;
  }();
  return operators[op];
}

const Operator& comparison(int op) {
  static const std::array operators = {make_operator("lt", "gt"), make_operator("le", "ge"),
                                       make_operator("eq", "eq"), make_operator("ne", "ne"),
                                       make_operator("gt", "lt"), make_operator("ge", "le")};
  return operators[op];
}

// Null for NotImplemented.
Value* try_method(Trace& trace, Value* self, PyObject* name, Value* other) {
  if (as<Tensor>(self) != nullptr && has_stock_method(trace, self, name) &&
      is_foreign_to_tensors(trace, other))
    return nullptr;
  Value* result = call_special(trace, self, name, {other});
  return result == nullptr || type_of(result) == Py_TYPE(Py_NotImplemented) ? nullptr : result;
}

// One of NumPy's scalars, which a tensor's operators take as the Python number that it holds.
Value* unwrapped_scalar(Trace& trace, Value* value) {
  if (!is_numpy_value(value)) return value;
  const auto is = [&](PyObject* kind) { return check(PyObject_IsInstance(value->real, kind)) != 0; };
  if (!is(global<"numbers", "Real">())) return value;
  PyTypeObject* number = is(global<"numbers", "Integral">()) ? &PyLong_Type : &PyFloat_Type;
  Value* unwrapped = trace.read_call(as_object(number), {resolve(value)});
  return unwrapped != nullptr ? unwrapped : value;
}

// Constants and tensors, which need no search for a method.
Value* try_directly(Trace& trace, const Operator& op, Value* left, Value* right) {
  if (as<Constant>(left) != nullptr && as<Constant>(right) != nullptr)
    return fold(trace, op.function, {{left, right}});
  if (is_late(left) || is_late(right)) {
    if (Value* result = compute_late(trace, op.plain_function, {{left, right}})) return result;
  }
  const auto is_for_numpy = [](Value* value) {
    return is_numpy_value(value) || as<Constant>(value) != nullptr;
  };
  if (is_for_numpy(left) && is_for_numpy(right)) return call_numpy(trace, op.function, {{left, right}});
  if (as<Tensor>(left) != nullptr) right = unwrapped_scalar(trace, right);
  if (as<Tensor>(right) != nullptr) left = unwrapped_scalar(trace, left);
  if (!is_tensor_or_number(left) || !is_tensor_or_number(right)) return nullptr;
  const bool is_stock = as<Tensor>(left) != nullptr
                            ? has_stock_method(trace, left, op.method)
                            : as<Tensor>(right) != nullptr && has_stock_method(trace, right, op.reflected);
  // A subclass's own reflected method comes first.
  if (as<Tensor>(right) != nullptr && !has_stock_method(trace, right, op.reflected)) return nullptr;
  return is_stock ? call_torch(trace, op.function, {{left, right}}) : nullptr;
}

Value* try_both_sides(Trace& trace, const Operator& op, Value* left, Value* right, bool is_right_first,
                      bool may_reflect) {
  if (Value* result = is_right_first ? try_method(trace, right, op.reflected, left) : nullptr) return result;
  if (Value* result = try_method(trace, left, op.method, right)) return result;
  return may_reflect && !is_right_first ? try_method(trace, right, op.reflected, left) : nullptr;
}

bool is_proper_subtype(Trace& trace, Value* derived, Value* base) {
  return type_of(derived) != type_of(base) && has_type(trace, derived, type_of(base));
}

bool overrides(Trace& trace, Value* derived, Value* base, PyObject* name) {
  Value* own = type_attribute(trace, type_of(derived), name);
  Value* inherited = type_attribute(trace, type_of(base), name);
  return own != nullptr && (inherited == nullptr || resolve(own) != resolve(inherited));
}

// Both sides have declined. A built-in sequence or a tensor words that error in its own way.
[[noreturn]] void raise_for_operands(Trace& trace, int op, Value* left, Value* right) {
  constexpr std::array kSymbols = {"+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^"};
  const auto has_own_error = [](Value* value) {
    const PySequenceMethods* methods = type_of(value)->tp_as_sequence;
    return as<Tensor>(value) != nullptr || (methods != nullptr && methods->sq_concat != nullptr);
  };
  const std::string symbol = kSymbols[op % kInPlace] + std::string(op >= kInPlace ? "=" : "");
  if (has_own_error(left) || has_own_error(right))
    unsupported(symbol + " of a " + type_name(left) + " and a " + type_name(right));
  raise(trace, PyExc_TypeError,
        "unsupported operand type(s) for " + (symbol == "**" ? "** or pow()" : symbol) + ": '" +
            type_name(left) + "' and '" + type_name(right) + "'");
}

[[noreturn]] void raise_for_order(Trace& trace, int op, Value* left, Value* right) {
  constexpr std::array kSymbols = {"<", "<=", "==", "!=", ">", ">="};
  if (is_address(left) || as<Tensor>(left) != nullptr || as<Tensor>(right) != nullptr)
    unsupported("ordering a " + type_name(left) + " and a " + type_name(right));
  raise(trace, PyExc_TypeError,
        std::string("'") + kSymbols[op] + "' not supported between instances of '" + type_name(left) +
            "' and '" + type_name(right) + "'");
}

// `+=` and `*=` of a built-in sequence come after the right operand's reflected method.
bool yields_to_right(Trace& trace, const Operator& op, Value* left, Value* right) {
  Value* reflected =
      type_of(left) == &PyList_Type ? type_attribute(trace, type_of(right), op.reflected) : nullptr;
  return reflected != nullptr && as<Tensor>(right) == nullptr && type_of(reflected) == &PyFunction_Type;
}

// Optional[int], Callable[..., T] and their like are for the guards to evaluate, as the standard library's
// code for them is long, and some of it in C.
Value* try_type_hint(Trace& trace, Value* generic, Value* key) {
  if (as<Object>(generic) == nullptr || !generic->is_outside()) return nullptr;
  if (as_class(generic) == nullptr && !std::string_view(type_of(generic)->tp_name).starts_with('_'))
    return nullptr;
  if (call_python(package::makes_type_hints(), generic->real).get() != Py_True) return nullptr;
  if (as_class(generic) != nullptr && PyType_HasFeature(as_class(generic), Py_TPFLAGS_IMMUTABLETYPE) != 0) {
    if (Value* alias = try_fold(trace, global<"operator", "getitem">(), {{generic, key}})) return alias;
  }
  Value* twin = with_source(trace, key);
  return twin != nullptr ? trace.read_call(global<"operator", "getitem">(), {resolve(generic), twin})
                         : nullptr;
}

bool is_singleton_type(PyTypeObject* type) {
  return type == Py_TYPE(Py_None) || type == &PyBool_Type || type == Py_TYPE(Py_Ellipsis) ||
         type == Py_TYPE(Py_NotImplemented) || type == global_type<"torch", "dtype">();
}

Value* trace_binary(const Invocation& call) { return binary_op(call.trace, call.datum, call[0], call[1]); }
Value* trace_compare(const Invocation& call) { return compare(call.trace, call.datum, call[0], call[1]); }
Value* trace_unary(const Invocation& call) {
  return unary_op(call.trace, static_cast<UnaryOperator>(call.datum), call[0]);
}

Value* trace_is(const Invocation& call) {
  return call.trace.boolean(is_same(call.trace, call[0], call[1]) == (call.datum == 0));
}

Value* trace_in_place(const Invocation& call) {
  return binary_op(call.trace, call.datum + kInPlace, call[0], call[1]);
}

Value* trace_set_item(const Invocation& call) {
  set_item(call.trace, call[0], call[1], call.optional(2));
  return call.trace.none();
}

// abs, round, int and the like: evaluated for constants, else the special method named after the function.
Value* trace_special(const Invocation& call) {
  if (call.callee == global<"builtins", "pow">() && call.size() == 2 && call.args.keywords.empty())
    return binary_op(call.trace, static_cast<int>(BinaryOperator::Power), call[0], call[1]);
  if (call.size() == 0 || as<Constant>(call[0]) != nullptr || is_enum_member(call[0]) || is_late(call[0]) ||
      (is_numpy_value(call[0]) && !is_numpy_array(call[0])))
    return trace_pure(call);
  if (!call.args.keywords.empty()) return nullptr;
  if (as<Tensor>(call[0]) != nullptr && call.callee == global<"builtins", "abs">()) {
    return call_torch(call.trace, global<"operator", "abs">(), call.args);
  }
  if (as<Tensor>(call[0]) != nullptr && call.size() == 1 &&
      (call.callee == global<"math", "floor">() || call.callee == global<"math", "ceil">())) {
    return try_fold(call.trace, call.callee, {{call_special(call.trace, call[0], "__float__"_py)}});
  }
  PyObject* name =
      name_from(call.trace, call.trace.string("__" + str_of(attribute(call.callee, "__name__")) + "__"));
  Value* result = call_special(call.trace, call[0], name, call.args.without_first().positional);
  if (result == nullptr) return nullptr;
  const bool has_wrong_type = PyType_Check(call.callee) ? type_of(result) != as_type(call.callee)
                                                        : type_of(result) == Py_TYPE(Py_NotImplemented);
  if (has_wrong_type) unsupported(str_of(name) + " that returns a " + type_name(result));
  return result;
}

Value* trace_object_eq(const Invocation& call) {
  return is_same(call.trace, call[0], call[1]) ? call.trace.boolean(true) : not_implemented(call.trace);
}

Value* trace_object_ne(const Invocation& call) {
  Value* equal = try_method(call.trace, call[0], "__eq__"_py, call[1]);
  return equal != nullptr ? call.trace.boolean(!is_true(call.trace, equal)) : not_implemented(call.trace);
}

Value* trace_id(const Invocation& call) {
  Value* target = resolve(call[0]);
  refuse_late({target}, "id()");
  Value*& address = call.trace.notes<Addresses>()[identity_of(target)];
  if (address == nullptr) address = make_object<Address>(call.trace, &PyLong_Type, call.callee, {{target}});
  return address;
}

constexpr int binary(BinaryOperator op) { return static_cast<int>(op); }
constexpr int unary(UnaryOperator op) { return static_cast<int>(op); }

const BuiltinTable operators_table = {
    {"operator", "add", trace_binary, 2, 2, binary(BinaryOperator::Add)},
    {"operator", "and_", trace_binary, 2, 2, binary(BinaryOperator::And)},
    {"operator", "floordiv", trace_binary, 2, 2, binary(BinaryOperator::FloorDivide)},
    {"operator", "lshift", trace_binary, 2, 2, binary(BinaryOperator::LeftShift)},
    {"operator", "matmul", trace_binary, 2, 2, binary(BinaryOperator::MatrixMultiply)},
    {"operator", "mul", trace_binary, 2, 2, binary(BinaryOperator::Multiply)},
    {"operator", "mod", trace_binary, 2, 2, binary(BinaryOperator::Remainder)},
    {"operator", "or_", trace_binary, 2, 2, binary(BinaryOperator::Or)},
    {"operator", "pow", trace_binary, 2, 2, binary(BinaryOperator::Power)},
    {"operator", "rshift", trace_binary, 2, 2, binary(BinaryOperator::RightShift)},
    {"operator", "sub", trace_binary, 2, 2, binary(BinaryOperator::Subtract)},
    {"operator", "truediv", trace_binary, 2, 2, binary(BinaryOperator::TrueDivide)},
    {"operator", "xor", trace_binary, 2, 2, binary(BinaryOperator::Xor)},
    {"operator", "iadd", trace_in_place, 2, 2, binary(BinaryOperator::Add)},
    {"operator", "iand", trace_in_place, 2, 2, binary(BinaryOperator::And)},
    {"operator", "ifloordiv", trace_in_place, 2, 2, binary(BinaryOperator::FloorDivide)},
    {"operator", "ilshift", trace_in_place, 2, 2, binary(BinaryOperator::LeftShift)},
    {"operator", "imatmul", trace_in_place, 2, 2, binary(BinaryOperator::MatrixMultiply)},
    {"operator", "imul", trace_in_place, 2, 2, binary(BinaryOperator::Multiply)},
    {"operator", "imod", trace_in_place, 2, 2, binary(BinaryOperator::Remainder)},
    {"operator", "ior", trace_in_place, 2, 2, binary(BinaryOperator::Or)},
    {"operator", "ipow", trace_in_place, 2, 2, binary(BinaryOperator::Power)},
    {"operator", "irshift", trace_in_place, 2, 2, binary(BinaryOperator::RightShift)},
    {"operator", "isub", trace_in_place, 2, 2, binary(BinaryOperator::Subtract)},
    {"operator", "itruediv", trace_in_place, 2, 2, binary(BinaryOperator::TrueDivide)},
    {"operator", "ixor", trace_in_place, 2, 2, binary(BinaryOperator::Xor)},
    {"operator", "lt", trace_compare, 2, 2, Py_LT},
    {"operator", "le", trace_compare, 2, 2, Py_LE},
    {"operator", "eq", trace_compare, 2, 2, Py_EQ},
    {"operator", "ne", trace_compare, 2, 2, Py_NE},
    {"operator", "gt", trace_compare, 2, 2, Py_GT},
    {"operator", "ge", trace_compare, 2, 2, Py_GE},
    {"operator", "neg", trace_unary, 1, 1, unary(UnaryOperator::Negative)},
    {"operator", "pos", trace_unary, 1, 1, unary(UnaryOperator::Positive)},
    {"operator", "invert inv", trace_unary, 1, 1, unary(UnaryOperator::Invert)},
    {"operator", "not_", trace_unary, 1, 1, unary(UnaryOperator::Not)},
    {"operator", "truth", trace_unary, 1, 1, unary(UnaryOperator::ToBool)},
    {"builtins", "bool", trace_unary, 1, 1, unary(UnaryOperator::ToBool)},
    {"operator", "is_", trace_is, 2, 2, 0},
    {"operator", "is_not", trace_is, 2, 2, 1},
    {"operator", "getitem", [](const Invocation& call) { return get_item(call.trace, call[0], call[1]); }, 2,
     2},
    {"operator", "setitem", trace_set_item, 3, 3},
    {"operator", "delitem", trace_set_item, 2, 2},
    {"operator", "contains",
     [](const Invocation& call) { return call.trace.boolean(contains(call.trace, call[0], call[1])); }, 2, 2},
    {"operator", "index", trace_special},
    {"builtins", "abs round divmod pow int float complex", trace_special},
    {"math", "floor ceil trunc", trace_special},
    {"builtins", "len", [](const Invocation& call) { return length(call.trace, call[0]); }, 1, 1},
    {"builtins", "id", trace_id, 1, 1},
    {"builtins", "object.__eq__", trace_object_eq, 2, 2},
    {"builtins", "object.__ne__", trace_object_ne, 2, 2},
    {"builtins", "object.__lt__ object.__le__ object.__gt__ object.__ge__",
     [](const Invocation& call) { return not_implemented(call.trace); }, 2, 2},
};

}  // namespace

Value* not_implemented(Trace& trace) { return trace.known(Py_NotImplemented); }

bool is_true(Trace& trace, Value* value) {
  if (is_none(value)) return false;
  if (as<Constant>(value) != nullptr) {
    // Of a number that varies, only the truth is guarded.
    if (is_variable(value)) value = fold(trace, as_object(&PyBool_Type), {{value}});
    return check(PyObject_IsTrue(trace.pin(value))) != 0;
  }
  if (as<Tensor>(value) != nullptr || is_late(value)) {
    const bool may_be_known =
        is_late(value) ? as<Late>(value)->is_steady : has_known_truth(trace, as<Tensor>(value));
    Value* truth = may_be_known ? truth_of(trace, value) : nullptr;
    if (truth != nullptr && is_late(truth)) truth = try_settle(trace, as<Late>(truth));
    if (truth == nullptr)
      graph_break(Reason::BranchOnTensor, is_late(value) ? "a number that comes from one" : "");
    return is_true(trace, truth);
  }
  Value* answer = call_special(trace, value, "__bool__"_py);
  if (answer != nullptr && type_of(answer) != &PyBool_Type) unsupported("a __bool__ that returns no bool");
  if (answer == nullptr) answer = call_special(trace, value, "__len__"_py);
  return answer == nullptr || is_true(trace, answer);
}

bool is_same(Trace& trace, Value* left, Value* right) {
  left = resolve(left);
  right = resolve(right);
  if (left == right) return true;
  if (left->type != right->type) return false;
  if (left->type == &PyBool_Type && (is_late(left) || is_late(right)))
    return is_true(trace, compare(trace, Py_EQ, left, right));
  refuse_late({left, right}, "`is`");
  if (is_singleton_type(left->type)) return trace.pin(left) == trace.pin(right);
  if (Trace::has_source(left) && Trace::has_source(right)) {
    if (left->is_pinned && right->is_pinned && left->kind == Value::Kind::Object) return false;
    if (!left->is_outside() && !right->is_outside()) return left->real.get() == right->real.get();
    return trace.pin(trace.read_call(global<"operator", "is_">(), {left, right})) == Py_True;
  }
  const auto* one = as<Tensor>(left);
  const auto* other = as<Tensor>(right);
  if (one != nullptr && other != nullptr && (one->has_unknown_sizes || other->has_unknown_sizes))
    graph_break(Reason::DataDependentShape, "and that may decide whether two tensors are one");
  const auto is_empty_tuple = [&](Value* value) {
    return value->type == &PyTuple_Type && items_of(trace, value).empty();
  };
  return is_empty_tuple(left) && is_empty_tuple(right);
}

Value* unary_op(Trace& trace, UnaryOperator op, Value* operand) {
  if (op == UnaryOperator::Not || op == UnaryOperator::ToBool) {
    Value* truth = as<Tensor>(operand) != nullptr || is_late(operand) ? truth_of(trace, operand) : nullptr;
    if (truth != nullptr && is_late(truth))
      return op == UnaryOperator::Not ? compute_late(trace, global<"operator", "not_">(), {{truth}}) : truth;
    return trace.boolean(is_true(trace, operand) == (op == UnaryOperator::ToBool));
  }
  static const std::array operators = {make_operator("neg", ""), make_operator("pos", ""),
                                       make_operator("invert", "")};
  const Operator& chosen = operators[static_cast<int>(op)];
  if (as<Tensor>(operand) != nullptr && has_stock_method(trace, operand, chosen.method)) {
    return call_torch(trace, chosen.function, {{operand}});
  }
  if (is_late(operand)) return fold(trace, chosen.function, {{operand}});
  if (Value* result = call_special(trace, operand, chosen.method)) return result;
  unsupported(str_of(chosen.method) + " of a " + type_name(operand));
}

Value* binary_op(Trace& trace, int op, Value* left, Value* right) {
  // A tensor's `@=` falls back on `@`.
  const bool is_rebound = op >= kInPlace && as<Tensor>(left) != nullptr &&
                          !has_stock_method(trace, left, binary_operator(op % kInPlace).method);
  if (Value* result = is_rebound ? nullptr : try_directly(trace, binary_operator(op), left, right))
    return result;
  if (op >= kInPlace) {
    const Operator& in_place = binary_operator(op);
    if (yields_to_right(trace, in_place, left, right))
      unsupported("a list's augmented assignment from a " + type_name(right));
    if (Value* result = try_method(trace, left, in_place.method, right)) return result;
  }
  const Operator& chosen = binary_operator(op % kInPlace);
  const bool is_right_first =
      is_proper_subtype(trace, right, left) && overrides(trace, right, left, chosen.reflected);
  if (Value* result =
          try_both_sides(trace, chosen, left, right, is_right_first, type_of(left) != type_of(right)))
    return result;
  raise_for_operands(trace, op, left, right);
}

Value* compare(Trace& trace, int op, Value* left, Value* right) {
  const Operator& chosen = comparison(op);
  if (const auto are_equal =
          op == Py_EQ || op == Py_NE ? compare_addresses(trace, left, right) : std::nullopt)
    return trace.boolean(*are_equal == (op == Py_EQ));
  if (Value* result = try_directly(trace, chosen, left, right)) {
    note_certain_comparison(trace, op, left, right, result);
    return result;
  }
  trace.has_compared_ids_of_constants |= is_address_of_constant(left) || is_address_of_constant(right);
  if (is_address(left) != is_address(right) && type_of(left) == type_of(right)) {  // against a saved id()
    Value* twin = with_source(trace, is_address(left) ? left : right);
    if (twin != nullptr)
      return compare(trace, op, is_address(left) ? as_variable(twin) : left,
                     is_address(left) ? right : as_variable(twin));
  }
  if (!is_address(left) || !is_address(right)) {
    if (Value* result =
            try_both_sides(trace, chosen, left, right, is_proper_subtype(trace, right, left), true))
      return result;
  }
  if (op != Py_EQ && op != Py_NE) raise_for_order(trace, op, left, right);
  return trace.boolean(is_same(trace, left, right) == (op == Py_EQ));
}

bool contains(Trace& trace, Value* container, Value* item) {
  Value* answer = call_special(trace, container, "__contains__"_py, {item});
  const auto lacks = [&](PyObject* name) {
    return type_attribute(trace, type_of(container), name) == nullptr;
  };
  if (answer == nullptr && lacks("__iter__"_py) && lacks("__getitem__"_py))
    unsupported("searching a " + type_name(container));
  return is_true(trace, answer != nullptr ? answer : call_stand_in(trace, "search", {container, item}));
}

Value* get_item(Trace& trace, Value* container, Value* key) {
  if (Value* hint = try_type_hint(trace, container, key)) return hint;
  if (Value* item = call_special(trace, container, "__getitem__"_py, {key})) return item;
  Value* subscript =
      as_class(container) != nullptr ? find_attr(trace, container, "__class_getitem__"_py) : nullptr;
  if (subscript == nullptr && as_class(container) != nullptr) unsupported("subscripting this class");
  if (subscript == nullptr)
    raise(trace, PyExc_TypeError, "'" + type_name(container) + "' object is not subscriptable");
  return call(trace, subscript, {{key}});
}

void set_item(Trace& trace, Value* container, Value* key, Value* value) {
  Value* done = value != nullptr ? call_special(trace, container, "__setitem__"_py, {key, value})
                                 : call_special(trace, container, "__delitem__"_py, {key});
  if (done == nullptr) unsupported("changing an item of a " + type_name(container));
}

Value* length(Trace& trace, Value* value) {
  Value* size = call_special(trace, value, "__len__"_py);
  if (size == nullptr)
    raise(trace, PyExc_TypeError, "object of type '" + type_name(value) + "' has no len()");
  if (type_of(size) != &PyLong_Type) unsupported("a __len__ that returns no int");
  const bool is_from_python =
      type_of(type_attribute(trace, type_of(value), "__len__"_py)) == &PyFunction_Type;
  const bool is_of_tensor = as<Tensor>(value) != nullptr && is_late(size);
  if (is_from_python && !is_of_tensor && is_true(trace, compare(trace, Py_LT, size, trace.integer(0))))
    unsupported("a negative length");
  return size;
}

Py_ssize_t index_from(Trace& trace, Value* value) {
  if (type_of(value) != &PyLong_Type)
    value = call(trace, trace.known(global<"operator", "index">()), {{value}});
  const Py_ssize_t index = PyNumber_AsSsize_t(trace.pin(require<Constant>(settled(trace, value))), nullptr);
  if (index == -1 && PyErr_Occurred() != nullptr) raise(trace, PythonError());
  return index;
}

}  // namespace torchtrace
