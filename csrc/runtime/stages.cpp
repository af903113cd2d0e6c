#include "runtime/stages.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "graph/stoppage.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

void run_in_python(const Script& script, std::span<const NodeId> nodes, std::vector<Ref>& values) {
  const ValueOf value_of = [&](NodeId id) { return values[id]; };
  for (const NodeId id : nodes) {
    try {
      values[id] = script.call(id, value_of, script.owner);
      const ExitNotes& exit = script.graph[id].exit;
      if (exit.ends_try && exit.takes_signals) check(PyErr_CheckSignals());
    } catch (const PythonError&) {
      StoppageListener::report(script.graph, id, value_of);
      throw;
    }
  }
}

// A stage knows nothing of the values from before it.
void report_for_whole(const Script& script, const Stoppage& stoppage, const std::vector<Ref>& values) {
  const std::vector<Node>& nodes = script.graph.nodes();
  const auto stopped =
      std::ranges::find(nodes, stoppage.turn, [](const Node& node) { return node.exit.turn; });
  StoppageListener::report(script.graph, static_cast<NodeId>(stopped - nodes.begin()), [&](NodeId id) {
    const auto found = stoppage.values.find(nodes[id].exit.turn);
    return found != stoppage.values.end() ? found->second : values[id];
  });
}

// As when an operator has no rule for its sizes. Planning then costs more than it saves.
bool keeps_replanning(const Executor& executor, std::int64_t calls) {
  constexpr std::int64_t kFewPlans = 16;
  return executor.plan_count() > kFewPlans && executor.plan_count() * 4 > calls;
}

}  // namespace

std::shared_ptr<Stages> Stages::of(const Script& script, const std::string& name, NativeOptions options) {
  if (std::ranges::none_of(script.graph.nodes(), [](const Node& node) { return node.exit.is_unforeseen; }))
    return nullptr;
  auto whole = std::make_shared<Stages>();
  whole->name_ = name;
  whole->options_ = options;
  std::vector<Stage>& stages = whole->stages_;
  for (NodeId id = 0; id < script.output; ++id) {
    const Node& node = script.graph[id];
    if (node.kind == Node::Kind::Input) continue;
    if (stages.empty() || stages.back().is_unforeseen != node.exit.is_unforeseen)
      stages.push_back({.is_unforeseen = node.exit.is_unforeseen});
    stages.back().nodes.push_back(id);
  }
  for (Stage& stage : stages) connect(script, stage);
  for (NodeId id = 0; id < script.output; ++id) {
    const auto last = std::ranges::lower_bound(stages, script.last_use[id], {},
                                               [](const Stage& stage) { return stage.nodes.back(); });
    if (last != stages.end()) last->released.push_back(id);
  }
  return whole;
}

void Stages::connect(const Script& script, Stage& stage) {
  std::set<NodeId> inputs;
  for (const NodeId id : stage.nodes) {
    for_each_use(script.graph[id], [&](NodeId used) {
      if (!std::ranges::binary_search(stage.nodes, used)) inputs.insert(used);
    });
    if (script.last_use[id] > stage.nodes.back()) stage.outputs.push_back(id);
  }
  stage.inputs.assign(inputs.begin(), inputs.end());
}

Graph Stages::graph_of(const Script& script, const Stage& stage) {
  Graph graph;
  std::unordered_map<NodeId, NodeId> numbers;
  for (const NodeId id : stage.inputs)
    numbers[id] = graph.add({.kind = Node::Kind::Input, .target = Ref::create("operand"_py)});
  for (const NodeId id : stage.nodes) numbers[id] = graph.add(renumbered(script.graph[id], numbers));
  Argument outputs = {.kind = Argument::Kind::Tuple};
  for (const NodeId id : stage.outputs) outputs.items.push_back(Argument::of_node(numbers.at(id)));
  graph.add({.kind = Node::Kind::Output, .target = Ref::create("output"_py), .args = {std::move(outputs)}});
  return graph;
}

void Stages::run_planned(const Script& script, Stage& stage, std::vector<Ref>& values) {
  std::vector<PyObject*> inputs;
  inputs.reserve(stage.inputs.size());
  for (const NodeId id : stage.inputs) inputs.push_back(values[id]);
  if (!stage.executor)
    stage.executor =
        std::make_shared<Executor>(Script(graph_of(script, stage), script.owner), inputs, name_, options_);
  const std::shared_ptr<Executor> executor = stage.executor;  // another thread may have made one too

  std::optional<StoppageListener> listener(std::in_place);
  try {
    const Ref outputs =
        keeps_replanning(*executor, ++stage.calls)
            ? executor->run_in_python(inputs, "its sizes depend on data, and each needs a plan of its own")
            : executor->run(inputs);
    for (std::size_t i = 0; i < stage.outputs.size(); ++i)
      values[stage.outputs[i]] = Ref::create(tuple_items(outputs)[i]);
  } catch (...) {
    const std::unique_ptr<Stoppage> stoppage = listener->take();
    listener.reset();
    if (stoppage && stoppage->turn >= 0) report_for_whole(script, *stoppage, values);
    throw;
  }
}

Ref Stages::run(const Script& script, std::span<PyObject* const> arguments) {
  std::vector<Ref> values = script.input_values(arguments);
  for (Stage& stage : stages_) {
    stage.is_unforeseen ? run_in_python(script, stage.nodes, values) : run_planned(script, stage, values);
    for (const NodeId id : stage.released) values[id] = {};
  }
  return evaluate_argument(script.graph[script.output].args[0], [&](NodeId id) { return values[id]; });
}

Executor::Account Stages::account() const {
  Executor::Account total;
  for (const Stage& stage : stages_) {
    if (stage.is_unforeseen) total.python_operations += static_cast<int>(stage.nodes.size());
    if (!stage.executor) continue;
    const Executor::Account part = stage.executor->account();
    total.python_operations += part.python_operations;
    total.fused_operations += part.fused_operations;
    total.kernels += part.kernels;
    total.plans += part.plans;
    total.kernels_run += part.kernels_run;
    total.replays += part.replays;
    total.backward_seconds += part.backward_seconds;
    for (const auto& [reason, count] : part.fallbacks) total.fallbacks[reason] += count;
  }
  return total;
}

std::string Stages::text() const {
  std::string text;
  for (const Stage& stage : stages_) text += stage.executor ? stage.executor->text() : "";
  return text;
}

std::vector<Launch> Stages::launches(const Script& script) const {
  std::vector<Launch> launches;
  for (const Stage& stage : stages_) {
    if (stage.executor) std::ranges::move(stage.executor->launches(), std::back_inserter(launches));
    for (const NodeId id : stage.is_unforeseen ? std::span(stage.nodes) : std::span<const NodeId>())
      launches.push_back({.kind = Launch::Kind::Data, .turns = {script.graph[id].exit.turn}});
  }
  return launches;
}

int Stages::traverse(visitproc visit, void* arg) const {
  for (const Stage& stage : stages_) {
    if (const int status = stage.executor ? stage.executor->traverse(visit, arg) : 0) return status;
  }
  return 0;
}

}  // namespace torchtrace
