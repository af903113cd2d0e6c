#include <unordered_map>

#include "fx/fx.h"
#include "fx/notes.h"
#include "python/objects.h"
#include "python/package.h"

namespace torchtrace {
namespace {

Ref get(PyObject* owner, PyObject* name) { return steal_or_throw(PyObject_GetAttr(owner, name)); }

Node::Kind kind_of(PyObject* op) {
  const std::pair<PyObject*, Node::Kind> kinds[] = {
      {"call_function"_py, Node::Kind::CallFunction}, {"call_method"_py, Node::Kind::CallMethod},
      {"placeholder"_py, Node::Kind::Input},          {"get_attr"_py, Node::Kind::GetAttr},
      {"call_module"_py, Node::Kind::CallModule},     {"output"_py, Node::Kind::Output}};
  for (const auto& [name, kind] : kinds) {
    if (check(PyObject_RichCompareBool(op, name, Py_EQ)) != 0) return kind;
  }
  throw_python(PyExc_ValueError, "unknown kind of FX node: " + repr_of(op));
}

class Reader {
 public:
  explicit Reader(PyObject* graph_module) : graph_module_(graph_module) {}

  Graph read_calls() {
    Graph graph;
    values_.reserve(fx_nodes().size());
    for (PyObject* fx_node : fx_nodes()) {
      const NodeId id = graph.add(read_node(fx_node));
      if (const Note* note = note_of(get(fx_node, "meta"_py))) graph[id].exit = note->exit;
      values_.emplace(fx_node, value_of(graph[id], id));
    }
    return graph;
  }

  void read_notes(Graph& graph) const {
    PyObject* edited_facts = package::edited_facts();
    for (NodeId id = 0; id < graph.size(); ++id) {
      const Ref meta = get(fx_nodes()[id], "meta"_py);
      if (const Note* note = note_of(meta)) {
        graph[id].meta = note->meta;
        graph[id].origin = note->origin;
      }
      // This looks at the entries that were set or read, so it makes no fake tensor.
      if (!PyDict_Check(meta) || PyDict_GET_SIZE(meta.get()) == 0) continue;
      const Ref facts = call_python(edited_facts, meta);
      if (facts == Py_None) continue;
      graph[id].meta = PyTuple_GET_SIZE(facts.get()) == 0 ? std::nullopt : meta_from_facts(facts);
    }
  }

 private:
  std::span<PyObject* const> fx_nodes() const { return tuple_items(nodes_); }

  // Null for a node that to_fx did not make.
  const Note* note_of(PyObject* meta) const {
    if (as_object(Py_TYPE(meta)) != meta_type_) return nullptr;
    const Ref reader = get(get(meta, "notes"_py), "read_tensor"_py);
    return &notes_of(reader).at(PyLong_AsSize_t(get(meta, "node_id"_py)));
  }

  Node read_node(PyObject* fx_node) {
    Node node{.kind = kind_of(get(fx_node, "op"_py)), .target = get(fx_node, "target"_py)};
    if (node.kind == Node::Kind::CallFunction && PyFunction_Check(node.target)) {
      node.target = call_python(unalias_, node.target);
    }
    node.args = read_items(get(fx_node, "_args"_py));
    std::vector<Argument> entries = read_entries(get(fx_node, "_kwargs"_py));
    for (std::size_t i = 0; i < entries.size(); i += 2) {
      if (!entries[i].constant || !PyUnicode_Check(entries[i].constant)) {
        throw_python(PyExc_TypeError, "the keywords of node " + repr_of(fx_node) + " must be strings");
      }
      node.kwargs.push_back({entries[i].constant, std::move(entries[i + 1])});
    }
    if (node.kind == Node::Kind::CallMethod && node.args.empty()) {
      throw_python(PyExc_ValueError, "the method call " + repr_of(fx_node) + " has no receiver");
    }
    return node;
  }

  Argument value_of(const Node& node, NodeId id) const {
    if (node.kind == Node::Kind::GetAttr && call_python(is_held_constant_, node.target) == Py_True) {
      return Argument::of_constant(get(graph_module_, node.target));
    }
    return Argument::of_node(id);
  }

  std::vector<Argument> read_items(PyObject* sequence) {
    const Ref tuple = steal_or_throw(PySequence_Tuple(sequence));
    std::vector<Argument> items;
    items.reserve(tuple_items(tuple).size());
    for (PyObject* item : tuple_items(tuple)) items.push_back(read(item));
    return items;
  }

  std::vector<Argument> read_entries(PyObject* dict) {
    std::vector<Argument> items;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
      items.push_back(read(key));
      items.push_back(read(value));
    }
    return items;
  }

  Argument read(PyObject* value) {
    using Kind = Argument::Kind;
    if (PyObject_TypeCheck(value, as_type(node_type_)) != 0) {
      const auto found = values_.find(value);
      if (found != values_.end()) return found->second;
      throw_python(PyExc_ValueError, "the FX node " + repr_of(value) + " is used before it is defined");
    }
    if (PyTuple_Check(value)) {
      Argument tuple = Argument::of_items(Kind::Tuple, read_items(value));
      if (!PyTuple_CheckExact(value) && optional_attribute(value, "_fields")) {
        tuple.constant = Ref::create(Py_TYPE(value));
      }
      return tuple;
    }
    if (PyList_Check(value)) return Argument::of_items(Kind::List, read_items(value));
    if (PyDict_Check(value)) return Argument::of_items(Kind::Dict, read_entries(value));
    if (PySlice_Check(value)) {
      return Argument::of_items(Kind::Slice, {read(get(value, "start"_py)), read(get(value, "stop"_py)),
                                              read(get(value, "step"_py))});
    }
    return Argument::of_constant(Ref::create(value));
  }

  PyObject* graph_module_;
  Ref nodes_ = steal_or_throw(PySequence_Tuple(attribute(attribute(graph_module_, "graph"), "nodes")));
  Ref node_type_ = imported("torch.fx", "Node");
  PyObject* meta_type_ = package::lazy_meta();
  PyObject* unalias_ = package::unalias();
  PyObject* is_held_constant_ = package::is_held_constant();
  std::unordered_map<PyObject*, Argument> values_;  // what a use of each FX node reads
};

}  // namespace

Graph calls_from_fx(PyObject* graph_module) { return Reader(graph_module).read_calls(); }

Graph from_fx(PyObject* graph_module) {
  Reader reader(graph_module);
  Graph graph = reader.read_calls();
  reader.read_notes(graph);
  return graph;
}

std::unique_ptr<Stoppage> stoppage_in_generated_code(PyObject* exception) {
  if (!Ref::steal(PyException_GetTraceback(exception))) return nullptr;
  const Ref found = call_python(package::stoppage_of(), exception);
  if (found.get() == Py_None) return nullptr;
  auto stoppage = std::make_unique<Stoppage>();
  stoppage->turn = static_cast<int>(PyLong_AsLong(tuple_items(found)[0]));
  PyObject* turn = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(tuple_items(found)[1], &position, &turn, &value) != 0;)
    stoppage->values[static_cast<int>(PyLong_AsLong(turn))] = Ref::create(value);
  return stoppage;
}

}  // namespace torchtrace
