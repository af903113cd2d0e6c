#include "graph/printer.h"

#include <cmath>

#include "python/objects.h"

namespace torchtrace {
namespace {

std::string float_text(double value) {
  if (std::isnan(value)) return std::signbit(value) ? "-nan" : "nan";
  return repr_of(steal_or_throw(PyFloat_FromDouble(value)));
}

// Python refuses to print very long integers in decimal.
std::string integer_text(PyObject* integer) {
  int overflow = 0;
  const long long value = PyLong_AsLongLongAndOverflow(integer, &overflow);
  return overflow == 0 ? std::to_string(value) : str_of(steal_or_throw(PyNumber_ToBase(integer, 16)));
}

bool is_implicit_input(const Node& node, NodeId id) {
  return node.kind == Node::Kind::Input && !node.meta && node.args.empty() && node.effects == Effects{} &&
         str_of(node.target) == "arg" + std::to_string(id);
}

bool is_flat_tuple(const Argument& argument) {
  return argument.kind == Argument::Kind::Tuple && !argument.constant;
}

class Printer {
 public:
  explicit Printer(PyObject* names) : names_(names) {}

  std::string statement(const Node& node, NodeId id) const {
    if (node.kind == Node::Kind::Output) {
      const bool is_flat = node.args.size() == 1 && is_flat_tuple(node.args.front());
      return is_flat ? spaced("return", listed(node.args.front().items))
                     : spaced("return_value", listed(node.args));
    }
    std::string arguments = listed(node.args);
    for (const Keyword& keyword : node.kwargs) {
      arguments += (arguments.empty() ? "" : ", ") + str_of(keyword.name) + "=" + argument(keyword.value);
    }
    std::string text = "%" + std::to_string(id) + " = " + spaced(head(node), arguments);
    if (node.meta) text += " : " + to_string(*node.meta);
    for (const auto& [name, effect] : kEffectNames) {
      if (node.effects.*effect) text += " !" + std::string(name);
    }
    return text;
  }

 private:
  static std::string spaced(const std::string& first, const std::string& rest) {
    return rest.empty() ? first : first + " " + rest;
  }

  std::string head(const Node& node) const {
    switch (node.kind) {
      case Node::Kind::Input: return "input " + str_of(node.target);
      case Node::Kind::GetAttr: return "get_attr " + str_of(node.target);
      case Node::Kind::CallModule: return "call_module " + str_of(node.target);
      case Node::Kind::CallMethod: return "." + str_of(node.target);
      default: return constant(node.target);
    }
  }

  std::string listed(const std::vector<Argument>& items) const {
    std::string text;
    for (const Argument& item : items) text += (text.empty() ? "" : ", ") + argument(item);
    return text;
  }

  std::string argument(const Argument& value) const {
    switch (value.kind) {
      case Argument::Kind::Node: return "%" + std::to_string(value.node);
      case Argument::Kind::Constant: return constant(value.constant);
      case Argument::Kind::List: return "[" + listed(value.items) + "]";
      case Argument::Kind::Slice: return "slice(" + listed(value.items) + ")";
      case Argument::Kind::Tuple:
        if (value.constant) return constant(value.constant) + "(" + listed(value.items) + ")";
        return "(" + listed(value.items) + (value.items.size() == 1 ? ",)" : ")");
      case Argument::Kind::Dict: break;
    }
    std::string text = "{";
    for (std::size_t i = 0; i < value.items.size(); ++i) {
      text += (i == 0 ? "" : i % 2 == 0 ? ", " : ": ") + argument(value.items[i]);
    }
    return text + "}";
  }

  static std::vector<Argument> constants_in(PyObject* tuple) {
    std::vector<Argument> items;
    for (PyObject* item : tuple_items(tuple)) items.push_back(Argument::of_constant(Ref::create(item)));
    return items;
  }

  std::string constant(PyObject* value) const {
    if (value == nullptr) return "<null>";
    if (value == Py_Ellipsis) return "...";
    if (value == Py_None || PyBool_Check(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) {
      return repr_of(value);
    }
    if (PyLong_CheckExact(value)) return integer_text(value);
    if (PyFloat_CheckExact(value)) return float_text(PyFloat_AS_DOUBLE(value));
    if (PyComplex_CheckExact(value)) {
      const Py_complex parts = PyComplex_AsCComplex(value);
      return "builtins.complex(" + float_text(parts.real) + ", " + float_text(parts.imag) + ")";
    }
    if (PyTuple_CheckExact(value)) {
      return argument(Argument::of_items(Argument::Kind::Tuple, constants_in(value)));
    }
    if (PySlice_Check(value) || PyRange_Check(value)) {
      const Ref parts =
          make_tuple({attribute(value, "start"), attribute(value, "stop"), attribute(value, "step")});
      return (PySlice_Check(value) ? "slice(" : "builtins.range(") + listed(constants_in(parts)) + ")";
    }
    return object(value);
  }

  std::string object(PyObject* value) const {
    PyObject* name = nullptr;
    PyObject* named = nullptr;
    for (Py_ssize_t at = 0; names_ != nullptr && PyDict_Next(names_, &at, &name, &named) != 0;) {
      if (named == value) return str_of(name);
    }
    const auto is_a = [&](const char* module, const char* type) {
      return check(PyObject_IsInstance(value, imported(module, type))) != 0;
    };
    if (is_a("torch", "device")) return "torch.device('" + str_of(value) + "')";
    for (const char* type : {"dtype", "layout", "memory_format", "qscheme", "Size"}) {
      if (is_a("torch", type)) return repr_of(value);
    }
    if (is_a("torch._ops", "OpOverload") || is_a("torch._ops", "OpOverloadPacket")) {
      return "torch.ops." + str_of(value);
    }
    if (is_a("enum", "Enum"))
      return object(as_object(Py_TYPE(value))) + "." + str_of(attribute(value, "name"));
    return path_of(value);
  }

  static std::string path_of(PyObject* value) {
    const Ref name = optional_attribute(value, "__name__");
    if (!name || !PyUnicode_Check(name)) return "<" + type_name(Py_TYPE(value)) + ">";
    const Ref torch = imported("torch");
    if (PyDict_GetItem(PyModule_GetDict(torch), name) == value) return str_of(name);
    if (Py_IS_TYPE(value, &PyMethodDescr_Type)) {
      return path_of(attribute(value, "__objclass__")) + "." + str_of(name);
    }
    const Ref module = optional_attribute(value, "__module__");
    const std::string prefix = module ? str_of(module) : "builtins";
    return (prefix == "_operator" ? "operator" : prefix) + "." + str_of(name);
  }

  PyObject* names_;
};

}  // namespace

std::string to_string(const Graph& graph, const PrintOptions& options) {
  NodeId first = 0;
  while (first < graph.size() && is_implicit_input(graph[first], first)) ++first;
  // The first number that is shown tells how many inputs were left out, and an Output has none.
  if (first > 0 && (first == graph.size() || graph[first].kind == Node::Kind::Output)) --first;

  const Printer printer(options.names);
  std::string text;
  for (NodeId id = first; id < graph.size(); ++id) {
    if (id > first) text += options.separator;
    text += printer.statement(graph[id], id);
  }
  return text;
}

}  // namespace torchtrace
