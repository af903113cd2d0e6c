#include "infer/dataless_run.h"

#include <algorithm>

#include "graph/evaluation.h"
#include "infer/dataless.h"
#include "infer/probe.h"
#include "python/package.h"
#include "torch/warnings.h"

namespace torchtrace {
namespace {

Ref dataless_at_hints(TensorMeta meta) {
  meta.forms.clear();
  return wrap(make_dataless(meta));
}

Ref call_node(const Node& node, const ValueOf& value_of) {
  return call_with_arguments(node.kind == Node::Kind::CallFunction ? node.target.get() : nullptr, node,
                             value_of);
}

}  // namespace

void DatalessRun::catch_up(const Graph& graph, const Modes& at_start, const ExampleOf& example_of) {
  const ModesKept kept;
  restore_modes(modes_.value_or(at_start));
  values_.resize(graph.size());
  for (; next_ < graph.size(); ++next_) {
    const Node& node = graph[next_];
    Ref& value = values_[next_];
    if (!value) value = example_of(next_);
    if (!value && node.kind != Node::Kind::Input) value = run(node);
    const bool has_no_history = node.meta && (node.kind == Node::Kind::Input || !node.meta->requires_grad);
    if (!value && has_no_history) value = dataless_at_hints(*node.meta);
  }
  modes_ = current_modes();
}

void DatalessRun::settle(NodeId id, Ref value) {
  values_.resize(std::max<std::size_t>(values_.size(), id + 1));
  values_[id] = std::move(value);
}

Ref DatalessRun::run(const Node& node) {
  if (node.effects.sets_mode) return call_node(node, nullptr);
  if (node.exit.turn < 0 && node.target.get() == package::drop_gradient()) return none();
  bool has_operands = true;
  for_each_use(node, [&](NodeId used) { has_operands &= static_cast<bool>(values_[used]); });
  Ref result;
  if (node.exit.is_unforeseen) {
    obstacle_ = "it goes through an operation that depends on data";
  } else if (has_operands) {
    result = simulate([&] { return call_node(node, [&](NodeId used) { return values_[used]; }); });
  }
  const bool replaces_data = node.target.get() == package::replace_data();
  is_lost_ |= !result && node.effects.mutates && (c10::GradMode::is_enabled() || replaces_data);
  return result;
}

Ref DatalessRun::simulate(const std::function<Ref()>& call) {
  const WarningTrap warnings;
  const Probe probe({}, /*has_symbols=*/false);
  Ref result;
  try {
    result = call();
  } catch (const PythonError& error) {
    if (!error.matches(PyExc_Exception)) throw;
    obstacle_ = error.what();
  }
  if (!probe.refusal()) return result;
  obstacle_ = probe.refusal()->message;
  return {};
}

std::optional<std::vector<DatalessRun::Gradient>> DatalessRun::differentiate(const Pass& pass) {
  bool has_all = !is_lost_;
  const auto tuple_of = [&](const std::vector<NodeId>& ids) {
    std::vector<Ref> items;
    for (const NodeId id : ids) {
      has_all &= static_cast<bool>(values_[id]);
      items.push_back(values_[id] ? values_[id] : none());
    }
    return torchtrace::make_tuple(items);
  };
  const Ref outputs = tuple_of(pass.outputs);
  const Ref tangents = tuple_of(pass.tangents);
  const Ref inputs = tuple_of(pass.inputs);
  const Ref results = !has_all ? Ref() : simulate([&] {
    return call_python(package::grad(), outputs, tangents, inputs, make_bool(pass.retains),
                       make_bool(pass.creates_graph));
  });
  if (!results) return std::nullopt;

  std::vector<PyObject*> earlier(tuple_items(tangents).begin(), tuple_items(tangents).end());
  std::vector<Gradient> gradients;
  for (PyObject* result : tuple_items(results)) {
    Gradient& gradient = gradients.emplace_back(Gradient{Ref::create(result)});
    if (result != Py_None) gradient.meta = describe(result);
    if (result != Py_None && !gradient.meta) {
      obstacle_ = "a gradient is not an ordinary strided tensor";
      return std::nullopt;
    }
    for (int i = static_cast<int>(earlier.size()) - 1; gradient.meta && i >= 0; --i) {
      if (earlier[i] == result) gradient.same_as = i;
      if (earlier[i] != Py_None && uses_storage(unwrap(earlier[i]), unwrap(result).storage()))
        gradient.view_of = i;
    }
    earlier.push_back(result);
  }
  return gradients;
}

}  // namespace torchtrace
