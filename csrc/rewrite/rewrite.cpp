#include "rewrite/rewrite.h"

#include <algorithm>

#include "rewrite/rebuild.h"
#include "rewrite/runtime.h"

namespace torchtrace {
namespace {

// What the frames hold, in the order of a state tuple.
Values state_of(const Traced& traced) {
  Values state;
  const auto travels = [&](Value* value) { return value != nullptr && value != traced.trace->lasti(); };
  for (const Frame* frame : traced.frames) {
    std::ranges::copy_if(frame->locals, std::back_inserter(state), travels);
    std::ranges::copy_if(frame->stack, std::back_inserter(state), travels);
  }
  return state;
}

// The line of the root frame on which the graph starts.
Position graph_position(const Graph& graph, const Code& root) {
  int line = root.object->co_firstlineno;
  const auto first =
      std::ranges::find_if(graph.nodes(), [](const Node& node) { return node.origin != nullptr; });
  for (const Origin* origin = first != graph.nodes().end() ? first->origin.get() : nullptr; origin != nullptr;
       origin = origin->caller.get()) {
    if (!origin->caller && origin->filename.get() == root.object->co_filename) line = origin->line;
  }
  return {.line = line, .end_line = line};
}

// Leaves the graph's outputs on the stack. Returns where the instructions are that slice off its inputs.
std::pair<std::size_t, std::size_t> write_graph_call(CodeWriter& writer, int inputs, PyObject* stub,
                                                     std::size_t input_count) {
  if (stub == nullptr) {
    writer.emit(Op::LoadConst, 0, Py_None);
    return {};
  }
  writer.emit(Op::LoadConst, 0, stub);
  writer.prepare_call();
  writer.emit(Op::LoadLocal, inputs);
  const std::size_t first = writer.written().size();
  writer.emit(Op::LoadConst, 0, Py_None);
  writer.emit(Op::LoadConst, 0, make_int(static_cast<long long>(input_count)));
  writer.emit(Op::BuildSlice, 2);
  writer.emit(Op::GetItem);
  const std::size_t end = writer.written().size();
  writer.emit(Op::CallUnpacked, 0);
  return {first, end};
}

std::vector<Rewritten::Step> steps_of(std::span<const Instruction> instructions, int inputs) {
  std::vector<Rewritten::Step> steps;
  for (const Instruction& each : instructions) {
    if (each.op == Op::PushNull || each.op == Op::Swap || each.op == Op::Copy) continue;
    const bool has_slot = each.op == Op::LoadLocal || each.op == Op::StoreLocal;
    steps.push_back({each.op, has_slot ? each.arg - inputs : each.arg, Ref::create(each.object)});
  }
  return steps;
}

}  // namespace

Rewritten rewrite(Traced& traced, const Code& root, PyObject* globals, const Exit& exit) {
  Graph& graph = traced.trace->recording.graph;
  CodeWriter writer(root);
  const int inputs = writer.add_local(".inputs");
  const int outputs = writer.add_local(".outputs");
  writer.set_position(graph_position(graph, root));
  writer.emit(Op::StoreLocal, inputs);
  const std::size_t input_count = traced.trace->recording.inputs.size();
  const auto [slicing, slicing_end] = write_graph_call(writer, inputs, exit.compiled_stub, input_count);
  writer.emit(Op::StoreLocal, outputs);

  const Values results = exit.frames.empty() ? Values{traced.result} : state_of(traced);
  Rebuilder rebuilder(*traced.trace, writer, inputs, outputs);
  if (exit.begin_updates != nullptr) rebuilder.begin_updates(exit.begin_updates);
  const std::size_t first_step = writer.written().size();
  rebuilder.apply_effects(results);
  if (exit.returns_extras) {
    writer.emit(Op::LoadConst, 0, runtime::with_extras());
    writer.prepare_call();
  }
  for (Value* value : results) rebuilder.load_result(value);
  if (exit.returns_extras) {
    writer.emit(Op::LoadLocal, outputs);
    writer.emit(Op::LoadConst, 0, make_int(std::ssize(rebuilder.nodes())));
    writer.emit(Op::Call, 3);
  }
  std::vector<Rewritten::Step> steps = steps_of(writer.written().subspan(first_step), inputs);
  if (exit.frames.empty()) {
    writer.emit(Op::Return);
  } else {
    writer.emit(Op::BuildTuple, static_cast<int>(results.size()));
    if (exit.end_updates != nullptr) rebuilder.end_updates(exit.end_updates);
    rebuilder.forget();
    exit.runs_instruction ? write_step(writer, exit.frames, exit.resume_stubs)
                          : write_resume(writer, exit.resume_stubs[kFallsThrough]);
  }

  if (rebuilder.sources().size() == input_count) writer.retract(slicing, slicing_end);

  std::vector<Argument> returned;
  std::ranges::transform(rebuilder.nodes(), std::back_inserter(returned), Argument::of_node);
  graph.add({.kind = Node::Kind::Output,
             .target = Ref::create("output"_py),
             .args = {Argument::of_items(Argument::Kind::Tuple, std::move(returned))}});
  return {function_for(writer.finish(), globals), rebuilder.sources(), std::move(steps),
          rebuilder.nodes().size()};
}

}  // namespace torchtrace
