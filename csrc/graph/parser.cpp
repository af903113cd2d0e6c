#include "graph/parser.h"

#include <algorithm>
#include <charconv>

#include "graph/printer.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

constexpr int kMaxDepth = 200;
constexpr std::int64_t kMaxNodeId = 10'000'000;
constexpr NodeId kMostUnwrittenInputs = 10'000;  // or ten characters could ask for gigabytes

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word_character(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.' ||
         c == '-' || c == '+';
}

// Of a word, or of a str or bytes literal.
std::size_t token_length(std::string_view text) {
  const std::size_t start = text.starts_with('b') ? 1 : 0;
  if (text.size() <= start || (text[start] != '\'' && text[start] != '"'))
    return std::ranges::find_if_not(text, is_word_character) - text.begin();
  for (std::size_t i = start + 1; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    if (text[i] == text[start]) return i + 1;
  }
  return std::string_view::npos;
}

std::vector<std::int64_t> contiguous_strides(const std::vector<std::int64_t>& sizes) {
  std::vector<std::int64_t> strides(sizes.size());
  std::uint64_t stride = 1;  // unsigned, since absurd sizes may overflow
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(sizes[dim], 1);
  }
  return strides;
}

class Parser {
 public:
  Parser(std::string_view text, PyObject* names) : in_(text, token_length), names_(names) {}

  Graph parse() {
    try {
      while (!in_.peek().empty()) {
        if (in_.accept(";") || in_.accept("\n")) continue;
        graph_.add(in_.peek() == "%" ? definition() : output());
        if (!in_.is_at_end_of_statement()) in_.fail("expected the end of the statement");
      }
    } catch (const PythonError& error) {
      in_.fail(error.what());
    }
    return std::move(graph_);
  }

 private:
  std::string_view next_word(const char* what) {
    in_.require(!in_.peek().empty() && is_word_character(in_.peek().front()), what);
    return in_.next();
  }

  NodeId node_id() {
    in_.expect("%");
    const std::int64_t id = in_.integer();
    if (id < 0 || id > kMaxNodeId) in_.fail("node number out of range");
    return static_cast<NodeId>(id);
  }

  Node output() {
    const bool is_flat = in_.accept("return");
    if (!is_flat && !in_.accept("return_value")) in_.fail("expected '%' or 'return'");
    Node node{.kind = Node::Kind::Output, .target = make_str("output")};
    arguments(node);
    if (is_flat) node.args = {Argument::of_items(Argument::Kind::Tuple, std::move(node.args))};
    return node;
  }

  Node definition() {
    const NodeId id = node_id();
    if (graph_.size() == 0) {
      if (id > kMostUnwrittenInputs) in_.fail("too many inputs are left out");
      for (NodeId input = 0; input < id; ++input) {
        graph_.add({.kind = Node::Kind::Input, .target = make_str("arg" + std::to_string(input))});
      }
    }
    if (id != graph_.size()) in_.fail("expected %" + std::to_string(graph_.size()));
    in_.expect("=");
    Node node = head();
    arguments(node);
    if (in_.accept(":")) node.meta = tensor_meta();
    while (in_.accept("!")) node.effects.*effect() = true;
    return node;
  }

  Node head() {
    const std::string_view word = next_word("an operation");
    if (word == "input") return {.kind = Node::Kind::Input, .target = make_str(next_word("a name"))};
    if (word == "get_attr") return {.kind = Node::Kind::GetAttr, .target = make_str(next_word("a path"))};
    if (word == "call_module")
      return {.kind = Node::Kind::CallModule, .target = make_str(next_word("a path"))};
    if (word.starts_with('.')) return {.kind = Node::Kind::CallMethod, .target = make_str(word.substr(1))};
    return {.kind = Node::Kind::CallFunction, .target = resolve(word)};
  }

  void arguments(Node& node) {
    if (in_.is_at_end_of_statement() || in_.peek() == ":" || in_.peek() == "!") return;
    do {
      Scanner ahead = in_;
      const std::string_view name = ahead.next();
      if (ahead.accept("=")) {
        next_word("a keyword");
        in_ = ahead;
        node.kwargs.push_back({make_str(name), argument(0)});
      } else {
        node.args.push_back(argument(0));
      }
    } while (in_.accept(","));
  }

  // Calls read_item for each comma-separated item, up to the closing bracket.
  template <typename ReadItem>
  void items_until(std::string_view closing, ReadItem read_item) {
    while (!in_.accept(closing)) {
      read_item();
      if (in_.peek() != closing) in_.expect(",");
    }
  }

  Argument structure(Argument::Kind kind, std::string_view closing, int depth) {
    if (depth > kMaxDepth) in_.fail("nested too deeply");
    Argument result{.kind = kind};
    items_until(closing, [&] {
      result.items.push_back(argument(depth + 1));
      if (kind != Argument::Kind::Dict) return;
      in_.expect(":");
      result.items.push_back(argument(depth + 1));
    });
    return result;
  }

  Argument argument(int depth) {
    if (in_.peek() == "%") return Argument::of_node(node_id());
    if (in_.accept("(")) return structure(Argument::Kind::Tuple, ")", depth);
    if (in_.accept("[")) return structure(Argument::Kind::List, "]", depth);
    if (in_.accept("{")) return structure(Argument::Kind::Dict, "}", depth);
    if (in_.peek().ends_with('\'') || in_.peek().ends_with('"')) {
      return Argument::of_constant(call_python(imported("ast", "literal_eval"), make_str(in_.next())));
    }
    const std::string_view word = next_word("an argument");
    Ref value = constant(word);
    if (!in_.accept("(")) return Argument::of_constant(std::move(value));
    if (word == "slice") return structure(Argument::Kind::Slice, ")", depth);
    Argument call = structure(Argument::Kind::Tuple, ")", depth);
    if (!optional_attribute(value, "_fields")) {
      return Argument::of_constant(steal_or_throw(PyObject_CallObject(value, evaluate(call))));
    }
    call.constant = std::move(value);
    return call;
  }

  Ref evaluate(const Argument& argument) const {
    if (argument.kind == Argument::Kind::Node) in_.fail("a constant can't be made of nodes");
    if (argument.kind == Argument::Kind::Constant) return argument.constant;
    if (argument.kind == Argument::Kind::Slice && argument.items.size() != 3)
      in_.fail("a slice has three items");
    std::vector<Ref> items;
    items.reserve(argument.items.size());
    for (const Argument& item : argument.items) items.push_back(evaluate(item));
    return make_structure(argument, items);
  }

  Ref constant(std::string_view word) const {
    if (word == "...") return Ref::create(Py_Ellipsis);
    const std::string_view magnitude = word.substr(word.starts_with('-') ? 1 : 0);
    if (magnitude.empty() || !(is_digit(magnitude.front()) || magnitude == "nan" || magnitude == "inf")) {
      return resolve(word);
    }
    if (magnitude.starts_with("0x") || std::ranges::all_of(magnitude, is_digit)) {
      return steal_or_throw(PyLong_FromUnicodeObject(make_str(word), 0));
    }
    return steal_or_throw(PyFloat_FromString(make_str(word)));
  }

  Ref resolve(std::string_view path) const {
    const std::string root(path.substr(0, path.find('.')));
    Ref object = resolve_root(root);
    if (root.size() == path.size()) return object;
    return call_python(
        call_python(imported("operator", "attrgetter"), make_str(path.substr(root.size() + 1))), object);
  }

  Ref resolve_root(const std::string& name) const {
    const Ref torch = imported("torch");
    for (PyObject* scope : {names_, PyModule_GetDict(torch), PyEval_GetBuiltins()}) {
      PyObject* found = scope == nullptr ? nullptr : PyDict_GetItemString(scope, name.c_str());
      if (found != nullptr) return Ref::create(found);
    }
    try {
      return imported(name.c_str());
    } catch (const PythonError&) {
      in_.fail("unknown name '" + name + "'");
    }
  }

  std::vector<std::int64_t> integers(std::string_view opening, std::string_view closing) {
    std::vector<std::int64_t> numbers;
    in_.expect(opening);
    items_until(closing, [&] { numbers.push_back(in_.integer()); });
    return numbers;
  }

  TensorMeta tensor_meta() {
    TensorMeta meta;
    if (!set_dtype(meta, in_.peek())) in_.fail("expected a dtype");
    in_.next();
    meta.sizes = integers("[", "]");
    meta.strides = in_.accept("strides") ? integers("(", ")") : contiguous_strides(meta.sizes);
    if (set_device(meta, in_.peek())) {
      in_.next();
      if (in_.accept(":")) meta.device_index = static_cast<std::int8_t>(in_.integer());
    }
    meta.requires_grad = in_.accept("requires_grad");
    meta.is_leaf = !in_.accept("non_leaf");
    meta.is_inference = in_.accept("inference");
    meta.is_conj = in_.accept("conj");
    meta.is_neg = in_.accept("neg");
    return meta;
  }

  bool Effects::* effect() {
    for (const auto& [name, member] : kEffectNames) {
      if (in_.accept(name)) return member;
    }
    in_.fail("expected an effect");
  }

  Scanner in_;
  PyObject* names_;
  Graph graph_;
};

}  // namespace

Graph parse_graph(std::string_view text, PyObject* names) { return Parser(text, names).parse(); }

}  // namespace torchtrace
