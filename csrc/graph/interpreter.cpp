#include "graph/interpreter.h"

#include <algorithm>
#include <numeric>

#include "graph/stoppage.h"
#include "python/objects.h"

namespace torchtrace {

GraphInterpreter::GraphInterpreter(Graph source)
    : graph(std::move(source)), last_use(graph.size()), keyword_names_(graph.size()) {
  std::iota(last_use.begin(), last_use.end(), 0);
  for (NodeId id = 0; id < graph.size() && output < 0; ++id) {
    const Node& node = graph[id];
    for_each_use(node, [&](NodeId used) {
      if (used < 0 || used >= id)
        throw_python(PyExc_ValueError, "a node of the graph is used before it is defined");
      last_use[used] = id;
    });
    if (node.kind == Node::Kind::Input) inputs.push_back(id);
    if (node.kind == Node::Kind::Output && node.args.size() == 1) output = id;
    std::vector<Ref> names;
    names.reserve(node.kwargs.size());
    for (const Keyword& keyword : node.kwargs) names.push_back(keyword.name);
    if (!names.empty()) keyword_names_[id] = torchtrace::make_tuple(names);
  }
  keep_for_exits();
  releases_.reserve(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) releases_.emplace_back(last_use[id], id);
  std::ranges::sort(releases_);
}

void GraphInterpreter::keep_for_exits() {
  const NodeId last = output >= 0 ? output : graph.size() - 1;
  std::vector<int> turns_so_far(last + 1);
  for (NodeId id = 0; id <= last; ++id)
    turns_so_far[id] = std::max(graph[id].exit.turn, id > 0 ? turns_so_far[id - 1] : -1);
  for (NodeId id = 0; id < last; ++id) {
    if (graph[id].exit.kept_until < 0) continue;
    const auto later = std::ranges::upper_bound(turns_so_far, graph[id].exit.kept_until);
    last_use[id] = std::max(last_use[id], std::min(last, static_cast<NodeId>(later - turns_so_far.begin())));
  }
}

std::vector<Ref> GraphInterpreter::input_values(std::span<PyObject* const> arguments) const {
  if (arguments.size() < inputs.size()) throw_python(PyExc_TypeError, "too few inputs for the graph");
  std::vector<Ref> values(graph.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) values[inputs[i]] = Ref::create(arguments[i]);
  return values;
}

Ref GraphInterpreter::call(NodeId id, const auto& value_of, PyObject* owner, Arguments& arguments) const {
  const Node& node = graph[id];
  if (node.kind == Node::Kind::GetAttr) return follow_path(owner, node.target);
  const bool is_method = node.kind == Node::Kind::CallMethod;
  if (is_method && node.args.empty())
    throw_python(PyExc_TypeError, "the call of method " + repr_of(node.target) + " has no object");
  for (const Argument& argument : node.args) arguments.owned.push_back(evaluate_argument(argument, value_of));
  for (const Keyword& keyword : node.kwargs)
    arguments.owned.push_back(evaluate_argument(keyword.value, value_of));
  arguments.borrowed.assign(arguments.owned.begin(), arguments.owned.end());
  const Ref callee = node.kind == Node::Kind::CallModule ? follow_path(owner, node.target) : node.target;
  const auto vectorcall = is_method ? PyObject_VectorcallMethod : PyObject_Vectorcall;
  Ref result =
      steal_or_throw(vectorcall(callee, arguments.borrowed.data(), node.args.size(), keyword_names_[id]));
  arguments.owned.clear();
  return result;
}

Ref GraphInterpreter::call(NodeId id, const ValueOf& value_of, PyObject* owner) const {
  Arguments arguments;
  return call(id, value_of, owner, arguments);
}

Ref GraphInterpreter::run_from(NodeId first, std::vector<Ref> values, PyObject* owner) const {
  const auto value_of = [&](NodeId id) { return values[id]; };
  Arguments arguments;
  auto release = std::ranges::lower_bound(releases_, std::pair(first, 0));
  for (NodeId id = first; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.kind == Node::Kind::Output) return evaluate_argument(node.args.at(0), value_of);
    try {
      if (node.kind != Node::Kind::Input) values[id] = call(id, value_of, owner, arguments);
      if (node.exit.turn >= 0 && node.exit.takes_signals) check(PyErr_CheckSignals());
    } catch (const PythonError&) {
      StoppageListener::report(graph, id, value_of);
      throw;
    }
    for (; release != releases_.end() && release->first == id; ++release) values[release->second] = {};
  }
  return none();
}

}  // namespace torchtrace
