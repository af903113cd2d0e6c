// The graph passes, for torchtrace/passes. Nodes cross this boundary as their positions in the FX graph.
#include <map>
#include <string>

#include "bindings/bindings.h"
#include "fx/fx.h"
#include "fx/notes.h"
#include "graph/verifier.h"
#include "log/log.h"
#include "passes/deduplicate.h"
#include "passes/effect_order.h"
#include "passes/survey.h"
#include "python/native_function.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

bool flag(PyObject* owner, const char* name) { return check(PyObject_IsTrue(attribute(owner, name))) != 0; }

// Asks a torchtrace.passes._evidence.Evidence.
class FxWitness : public Witness {
 public:
  explicit FxWitness(PyObject* evidence)
      : evidence_(evidence),
        nodes_(steal_or_throw(PySequence_Tuple(attribute(evidence, "nodes")))),
        graph_(from_fx(evidence)) {
    if (graph_.size() != PyTuple_GET_SIZE(nodes_.get()))
      throw_python(PyExc_ValueError, "the graph has changed");
  }

  const Graph& graph() const { return graph_; }
  std::string name_of(NodeId id) const { return str_of(attribute(node(id), "name")); }

  std::optional<RecordedValue> recorded_value(NodeId id) override {
    // The lazy entries of a traced node are in the IR already.
    const Ref meta = steal_or_throw(PyObject_GetAttr(node(id), "meta"_py));
    const bool has_entries = !PyDict_Check(meta) || PyDict_GET_SIZE(meta.get()) > 0;
    if (!has_entries && !is_symbolic_ && graph_[id].kind != Node::Kind::GetAttr) return std::nullopt;
    const Ref record = ask("recorded_value"_py, id);
    if (record.get() == Py_None) return std::nullopt;
    RecordedValue value{.facts = {.description = str_of(attribute(record, "description")),
                                  .may_require_grad = flag(record, "requires_grad")}};
    if (flag(record, "is_tensor")) value.facts.kind = ValueFacts::Kind::Tensor;
    if (flag(record, "is_integer")) value.facts.kind = ValueFacts::Kind::Integer;
    if (const Ref facts = attribute(record, "facts"); facts.get() != Py_None)
      value.tensor = meta_from_facts(facts);
    if (const Ref number = attribute(record, "number"); number.get() != Py_None) value.number = number;
    return value;
  }

  bool is_surely_tensor(NodeId id) override { return ask("is_surely_tensor"_py, id).get() == Py_True; }

  std::optional<Behavior> guess(NodeId id) override {
    const Ref guess = ask("guess"_py, id);
    if (guess.get() == Py_None) return std::nullopt;
    Behavior behavior{.effects = {.is_random = flag(guess, "is_random")},
                      .depends_on_context = flag(guess, "reads_data"),
                      .may_return_operand = flag(guess, "may_return_operand"),
                      .aliased = operands_among(attribute(guess, "aliased"), id),
                      .written = operands_among(attribute(guess, "written"), id)};
    behavior.effects.mutates = behavior.changes_metadata = !behavior.written.empty();
    return behavior;
  }

 private:
  PyObject* node(NodeId id) const { return tuple_items(nodes_)[id]; }

  Ref ask(PyObject* method, NodeId id) const {
    return steal_or_throw(PyObject_CallMethodOneArg(evidence_, method, node(id)));
  }

  std::vector<NodeId> operands_among(PyObject* fx_nodes, NodeId id) const {
    std::vector<NodeId> found;
    for_each_use(graph_[id], [&](NodeId used) {
      if (check(PySequence_Contains(fx_nodes, node(used))) != 0) found.push_back(used);
    });
    return found;
  }

  PyObject* evidence_;
  Ref nodes_;
  Graph graph_;
  bool is_symbolic_ = flag(evidence_, "is_symbolic");
};

Ref to_python(int number) { return make_int(number); }
Ref to_python(const Move& move) { return make_tuple({make_int(move.node), make_int(move.after)}); }
Ref to_python(const SharedRegion& shared);

template <typename Item>
Ref to_python(const std::vector<Item>& items) {
  std::vector<Ref> converted;
  converted.reserve(items.size());
  for (const Item& item : items) converted.push_back(to_python(item));
  return make_list(converted);
}

Ref to_python(const SharedRegion& shared) {
  return make_tuple({to_python(shared.region.copies), to_python(shared.interface.inputs),
                     to_python(shared.interface.outputs)});
}

Dependencies read_dependencies(PyObject* lists) {
  const Ref all = steal_or_throw(PySequence_Tuple(lists));
  Dependencies dependencies;
  for (PyObject* list : tuple_items(all)) {
    std::vector<NodeId>& before = dependencies.emplace_back();
    const Ref positions = steal_or_throw(PySequence_Tuple(list));
    for (PyObject* position : tuple_items(positions)) {
      const Py_ssize_t id = PyLong_AsSsize_t(position);
      if (id == -1 && PyErr_Occurred() != nullptr) throw PythonError();
      if (id < 0 || id >= PyTuple_GET_SIZE(all.get()))
        throw_python(PyExc_IndexError, "no node has position " + repr_of(position));
      before.push_back(static_cast<NodeId>(id));
    }
  }
  return dependencies;
}

void log_shared(const FxWitness& witness, const SharedRegion& shared, const std::string& name) {
  const Copy& first = shared.region.copies.front();
  log::write(log::Topic::Dedup,
             name + " = " + std::to_string(shared.region.size()) + " operations, from " +
                 witness.name_of(first.front()) + " to " + witness.name_of(first.back()) + ", called " +
                 std::to_string(shared.region.count()) + " times",
             {{"subgraph", name},
              {"operations", std::int64_t{shared.region.size()}},
              {"calls", std::int64_t{shared.region.count()}}});
}

// One line for each target and reason.
void log_obstacles(const FxWitness& witness, const std::vector<Obstacle>& obstacles) {
  std::map<std::pair<PyObject*, Obstacle>, std::size_t> lines;
  std::vector<std::pair<NodeId, std::int64_t>> firsts_and_counts;
  for (NodeId id = 0; id < std::ssize(obstacles); ++id) {
    if (obstacles[id].empty()) continue;
    const auto [line, is_new] = lines.try_emplace({witness.graph()[id].target, obstacles[id]}, lines.size());
    if (is_new) firsts_and_counts.emplace_back(id, 0);
    ++firsts_and_counts[line->second].second;
  }
  for (const auto& [id, count] : firsts_and_counts) {
    const std::string name = witness.name_of(id);
    const std::string reason(obstacles[id]);
    const std::string others = count > 1 ? " (and " + std::to_string(count - 1) + " like it)" : "";
    log::write(log::Topic::Dedup,
               std::string(name).append(others).append(" is not shared: it ").append(reason),
               {{"node", name}, {"count", count}, {"reason", reason}});
  }
}

// find_shared_regions(evidence, first_number): each region's copies, inputs and output slots, and the moves
// to make first.
Ref find_shared_regions(Positional args) {
  std::int64_t number = PyLong_AsLongLong(args[1]);
  if (PyErr_Occurred() != nullptr) throw PythonError();
  FxWitness witness(args[0]);
  try {
    verify(witness.graph());
  } catch (const InvalidGraph& flaw) {
    throw_python(PyExc_ValueError, std::string("cannot deduplicate: ") + flaw.what());
  }
  const Sharing sharing = deduplicate(witness.graph(), survey(witness.graph(), witness));
  if (log::enabled(log::Topic::Dedup)) {
    for (const SharedRegion& shared : sharing.regions)
      log_shared(witness, shared, "subgraph_" + std::to_string(number++));
    if (sharing.regions.empty()) log::write(log::Topic::Dedup, "no region is shared");
    log_obstacles(witness, sharing.obstacles);
  }
  return make_tuple({to_python(sharing.regions), to_python(sharing.moves)});
}

// effect_order(evidence): for each node, those that its effects must follow.
Ref find_effect_order(Positional args) {
  FxWitness witness(args[0]);
  const Behaviors behaviors = survey(witness.graph(), witness);
  return to_python(effect_order(witness.graph(), behaviors, Memory(witness.graph(), behaviors)));
}

// find_cycle(dependencies): the nodes of a cycle; empty if there is none.
Ref find_cycle_among(Positional args) { return to_python(find_cycle(read_dependencies(args[0]))); }

// sorting_moves(dependencies): pairs of a node and the one to put it after, or None if there is a cycle.
Ref find_sorting_moves(Positional args) {
  const std::optional<std::vector<Move>> moves = stable_topological_sort(read_dependencies(args[0]));
  return moves ? to_python(*moves) : none();
}

const Binding binding([](PyObject* module) {
  add_function<find_shared_regions, 2>(module, "find_shared_regions");
  add_function<find_effect_order, 1>(module, "effect_order");
  add_function<find_cycle_among, 1>(module, "find_cycle");
  add_function<find_sorting_moves, 1>(module, "sorting_moves");
});

}  // namespace
}  // namespace torchtrace
