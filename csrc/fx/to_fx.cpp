// Builds FX nodes in bulk. Whatever is decided once per graph or per target is in torchtrace/_fx/builder.py.
#include <algorithm>
#include <unordered_map>

#include "fx/fx.h"
#include "fx/notes.h"
#include "fx/replay.h"
#include "fx/spelling.h"
#include "python/collector.h"
#include "python/objects.h"
#include "python/package.h"

namespace torchtrace {
namespace {

// Mirrors Syntax in _fx/targets.py.
enum class Syntax : std::uint8_t { Call, Power, Attribute, InPlace, InPlaceMatmul, SetItem };

// How FX writes the calls of one target.
struct Spelling {
  Ref target;
  std::string name;
  Syntax syntax = Syntax::Call;
  bool tells_size_from_tuple = false;
};

PyObject* op_of(Node::Kind kind) {
  switch (kind) {
    case Node::Kind::Input: return "placeholder"_py;
    case Node::Kind::CallFunction: return "call_function"_py;
    case Node::Kind::CallMethod: return "call_method"_py;
    case Node::Kind::CallModule: return "call_module"_py;
    case Node::Kind::GetAttr: return "get_attr"_py;
    case Node::Kind::Output: break;
  }
  return "output"_py;
}

std::string lowercase(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

class Converter {
 public:
  Converter(const Graph& graph, Ref builder)
      : graph_(graph),
        builder_(std::move(builder)),
        converted_(graph.nodes().size()),
        last_user_(graph.nodes().size(), -1) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      for_each_use(graph[id], [&](NodeId used) {
        if (used < 0 || used >= id) throw_python(PyExc_ValueError, "a node is used before it is defined");
        last_user_[used] = id;
      });
    }
  }

  Ref convert(std::span<PyObject* const> examples) {
    add_inputs(examples);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].kind != Node::Kind::Input) add_operation(id);
    }
    return call_python(attribute(builder_, "finish"), make_list(converted_), replay_factory());
  }

 private:
  // FX's code copies each parameter to the variable of its node, so no node may have a parameter's name
  // but its own. Hence all the parameters are named first.
  void add_inputs(std::span<PyObject* const> examples) {
    std::vector<std::pair<NodeId, std::string>> inputs;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].kind == Node::Kind::Input)
        inputs.emplace_back(id, names_.take(str_of(graph_[id].target)));
    }
    for (std::size_t position = 0; position < inputs.size(); ++position) {
      const auto& [id, parameter] = inputs[position];
      const std::string lower = lowercase(parameter);
      const std::string name = lower == parameter ? parameter : names_.take(lower);
      converted_[id] = append(op_of(Node::Kind::Input), make_str(parameter), name,
                              torchtrace::make_tuple(convert_all(graph_[id].args)), no_keywords_);
      describe(id, graph_[id].meta.has_value());
      if (position < examples.size() && (is_number(examples[position]) || PyBool_Check(examples[position]))) {
        check(PyObject_SetItem(attribute(converted_[id], "meta"), "example_value"_py, examples[position]));
      }
    }
  }

  void add_operation(NodeId id) {
    const Node& node = graph_[id];
    const Spelling& spelling = spelling_for(id);
    keep_sizes_ = spelling.tells_size_from_tuple;
    std::vector<Ref> args = convert_all(node.args);
    if (!args.empty() && needs_brackets(node, spelling.syntax, args.front()))
      args.front() = lift(args.front());
    Ref kwargs = node.kwargs.empty() ? no_keywords_ : steal_or_throw(PyDict_New());
    for (const Keyword& keyword : node.kwargs) {
      check(PyDict_SetItem(kwargs, keyword.name, convert(keyword.value)));
    }
    if (has_odd_keyword(node)) args.push_back(std::exchange(kwargs, no_keywords_));
    const Node::Kind kind = has_odd_keyword(node) ? Node::Kind::CallFunction : node.kind;
    converted_[id] = append(op_of(kind), spelling.target, names_.take(spelling.name),
                            torchtrace::make_tuple(args), kwargs);
    if (node.kind == Node::Kind::Output) return;
    if (node.effects.sets_mode) call_python(attribute(builder_, "protect"), spelling.target);
    describe(id, node.meta || (!node.effects.sets_mode && spelling.syntax != Syntax::SetItem));
  }

  static bool needs_brackets(const Node& node, Syntax syntax, PyObject* first_argument) {
    if (syntax == Syntax::Power) return starts_with_minus(first_argument);
    return (syntax == Syntax::Attribute || node.kind == Node::Kind::CallMethod) && is_number(first_argument);
  }

  const Spelling& spelling_for(NodeId id) {
    const Node& node = graph_[id];
    if (node.kind == Node::Kind::Output) return spell("output"_py, "usual"_py);
    if (has_odd_keyword(node)) return spell(node.target, "with_keywords_in_dict"_py);
    const Spelling& usual = spell(node.target, "usual"_py);
    if (node.kind != Node::Kind::CallFunction || node.args.empty()) return usual;
    const Argument& first = node.args.front();
    switch (usual.syntax) {
      case Syntax::InPlace:
      case Syntax::InPlaceMatmul: {
        // FX writes `a += b; iadd = a`, which is wrong if that makes a new object and the old one is needed.
        if (first.kind == Argument::Kind::Constant) return spell(node.target, "out_of_place"_py);
        if (first.kind != Argument::Kind::Node) return spell(node.target, "aliased"_py);
        const bool returns_operand = graph_[first.node].meta && usual.syntax == Syntax::InPlace;
        return returns_operand || last_user_[first.node] == id ? usual : spell(node.target, "aliased"_py);
      }
      // FX writes `a[i] = b; setitem = a`, but the value is None.
      case Syntax::SetItem: return last_user_[id] < 0 ? usual : spell(node.target, "aliased"_py);
      case Syntax::Attribute: return reads_odd_attribute(node) ? spell(node.target, "aliased"_py) : usual;
      default: return usual;
    }
  }

  // Whether source code can have this name after a dot or before an equals sign. Not so `from`, and not
  // so a name that the compiler would normalize to other characters.
  bool is_plain_name(PyObject* name) const {
    return PyUnicode_Check(name) && PyUnicode_IS_ASCII(name) && PyUnicode_IsIdentifier(name) == 1 &&
           check(PySet_Contains(python_keywords_, name)) == 0;
  }

  bool reads_odd_attribute(const Node& node) const {
    return node.args.size() == 2 && node.args[1].kind == Argument::Kind::Constant &&
           !is_plain_name(node.args[1].constant);
  }

  bool has_odd_keyword(const Node& node) const {
    return node.kind != Node::Kind::CallModule &&
           std::ranges::any_of(node.kwargs, [&](const Keyword& each) { return !is_plain_name(each.name); });
  }

  // `way` names a function of _fx/targets.py.
  const Spelling& spell(PyObject* target, PyObject* way) {
    auto& known = spellings_[way];
    if (const auto found = known.find(target); found != known.end()) return found->second;
    const Ref answer = call_python(steal_or_throw(PyObject_GetAttr(targets_, way)), target);
    const auto fields = tuple_items(answer);
    return known[target] = {.target = Ref::create(fields[0]),
                            .name = str_of(fields[1]),
                            .syntax = static_cast<Syntax>(PyLong_AsLong(fields[2])),
                            .tells_size_from_tuple = fields[3] == Py_True};
  }

  std::vector<Ref> convert_all(const std::vector<Argument>& arguments) {
    std::vector<Ref> values;
    values.reserve(arguments.size());
    for (const Argument& argument : arguments) values.push_back(convert(argument));
    return values;
  }

  Ref convert(const Argument& argument) {
    if (argument.kind == Argument::Kind::Node) return converted_[argument.node];
    if (argument.kind == Argument::Kind::Constant) return convert_constant(argument.constant);
    return make_structure(argument, convert_all(argument.items));
  }

  Ref convert_constant(const Ref& constant) {
    // FX turns a torch.Size into a tuple, which is as good for nearly every function of PyTorch.
    const bool is_plain_size = as_object(Py_TYPE(constant.get())) == size_type_ && !keep_sizes_;
    return is_plain_size || is_literal(constant, literal_types_) ? constant : lift(constant);
  }

  // A get_attr node for the constant.
  Ref lift(const Ref& constant) {
    const auto [entry, is_new] = lifted_.try_emplace(constant.get());
    if (is_new) {
      const Ref path = call_python(attribute(builder_, "hold"), constant);
      entry->second =
          append(op_of(Node::Kind::GetAttr), path, names_.take("constant"), make_tuple({}), no_keywords_);
    }
    return entry->second;
  }

  Ref append(PyObject* op, PyObject* target, const std::string& name, PyObject* args, PyObject* kwargs) {
    Ref node = call_python(node_type_, fx_graph_, make_str(name), op, target, args, kwargs);
    call_python(insert_, node);
    return node;
  }

  // Gives the node a LazyMeta. The generic setter skips Node.__setattr__, which costs more than all the rest.
  void describe(NodeId id, bool has_value) {
    const Node& node = graph_[id];
    const int keys = (node.origin ? 1 : 0) + (node.meta ? 2 : 0) + (has_value ? 4 : 0);
    const Ref meta = call_python(meta_type_);
    check(PyObject_SetAttr(meta, "notes"_py, notes_));
    check(PyObject_SetAttr(meta, "node_id"_py, make_int(id)));
    check(PyObject_SetAttr(meta, "lazy_keys"_py, tuple_items(key_sets_)[keys]));
    check(PyObject_GenericSetAttr(converted_[id], "meta"_py, meta));
  }

  const Graph& graph_;
  Ref builder_;
  std::vector<Ref> converted_;
  std::vector<NodeId> last_user_;
  bool keep_sizes_ = false;  // for the call being converted

  Ref fx_graph_ = attribute(builder_, "graph");
  Ref insert_ = attribute(builder_, "insert");
  Ref notes_ = attribute(builder_, "notes");
  Ref node_type_ = attribute(builder_, "node_type");
  Ref meta_type_ = attribute(builder_, "meta_type");
  Ref size_type_ = attribute(builder_, "size_type");
  Ref literal_types_ = attribute(builder_, "literal_types");
  Ref key_sets_ = attribute(builder_, "key_sets");
  Ref no_keywords_ = attribute(builder_, "no_keywords");
  Ref python_keywords_ = attribute(builder_, "python_keywords");
  Ref targets_ = attribute(builder_, "targets");
  Identifiers names_{attribute(builder_, "reserved_names")};
  // Both are keyed by objects that graph_ keeps alive.
  std::unordered_map<PyObject*, std::unordered_map<PyObject*, Spelling>> spellings_;
  std::unordered_map<PyObject*, Ref> lifted_;
};

}  // namespace

Ref to_fx(const Graph& graph, std::span<PyObject* const> examples) {
  const CollectorPause pause;
  const NoteReaders readers = make_note_readers(graph);
  Ref builder = call_python(package::fx_builder(), readers.tensor, readers.frames, readers.exit);
  return Converter(graph, std::move(builder)).convert(examples);
}

}  // namespace torchtrace
