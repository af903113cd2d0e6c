#include "frame/outline.h"

#include <algorithm>
#include <unordered_map>

#include "bytecode/ops.h"
#include "frame/stubs.h"
#include "guards/explain.h"
#include "python/plain_data.h"
#include "trace/rules.h"

namespace torchtrace {
namespace {

// In the order of a state. "-" is for what only nn.Module's own code holds.
std::vector<std::string> names_in(const std::vector<FrameShape>& frames) {
  std::vector<std::string> names;
  for (const FrameShape& frame : frames) {
    if (&frame != &frames.back() && owner_of(decode(frame.code)) == Owner::Plumbing) {
      names.resize(names.size() + frame.value_count(), "-");
      continue;
    }
    for (std::size_t local = 0; local < frame.locals.size(); ++local) {
      if (frame.locals[local] == FrameShape::Slot::Value)
        names.push_back(str_of(decode(frame.code).local_names[local]));
    }
    names.resize(names.size() + std::ranges::count(frame.stack, FrameShape::Slot::Value));
  }
  std::unordered_map<std::string, int> counts;
  for (std::string& name : names) {
    if (name.empty()) name = "_stack";
    if (const int count = ++counts[name]; count > 1 && name != "-") name += "_" + std::to_string(count);
  }
  return names;
}

// The function, and its parameters.
std::vector<std::string> arguments_of(const Code& code) {
  std::vector<std::string> names = {str_of(code.object->co_name)};
  for (int index = 0; index < code.parameter_count(); ++index)
    names.push_back(str_of(code.local_names[index]));
  return names;
}

Ref name_of_way(const Ref& way) {
  if (!way) return none();
  return PyUnicode_Check(way.get()) || way.get() == Py_None ? way : make_str(stub_of(way).name);
}

}  // namespace

Outline::Outline(const Site& site, const Exit& exit, Rewritten rewritten, std::size_t input_count)
    : code_(Ref::create(PyFunction_GET_CODE(rewritten.function.get()))),
      shown_(site.subject.code),
      resume_stub_(site.stub ? stub_of(site.stub).name : ""),
      arguments_(site.start.frames.empty() ? arguments_of(decode(site.code)) : names_in(site.start.frames)),
      sources_(std::move(rewritten.sources)),
      input_count_(input_count),
      output_count_(rewritten.output_count),
      steps_(std::move(rewritten.steps)),
      state_(names_in(exit.frames)),
      runs_instruction_(exit.runs_instruction),
      ways_(exit.resume_stubs) {
  if (exit.frames.empty()) return;
  stack_ = exit.frames.back().stack;
  broken_ = exit.frames.back().code;
  index_ = exit.frames.back().index;
}

Ref Outline::to_python(const GuardSet& guards, const std::string& stub) const {
  const auto text = [](const std::string& each) { return make_str(each); };
  const auto source = [&](SourceId id) { return make_str(source_name(guards, id, arguments_)); };
  const auto step = [](const Rewritten::Step& each) {
    return make_tuple({make_str(op_name(each.op)), make_int(each.arg), each.object ? each.object : none()});
  };
  Ref at_break;
  if (broken_) {
    const Instruction& instruction = decode(broken_).instructions[index_];
    const StackUse use = stack_use(instruction, /*jumps=*/false);
    at_break = dict_with(
        {{"step", step({runs_instruction_ ? instruction.op : Op::Nop, instruction.arg,
                        Ref::create(instruction.object)})},
         {"pops", make_int(runs_instruction_ ? use.pops : 0)},
         {"pushes", make_int(runs_instruction_ ? use.pushes : 0)},
         {"handler_depth", make_int(instruction.handler.exists() ? instruction.handler.depth : -1)},
         {"stack",
          list_of(stack_, [](FrameShape::Slot slot) { return make_bool(slot == FrameShape::Slot::Value); })},
         {"state", list_of(state_, text)},
         {"code", broken_},
         {"line", make_int(instruction.position.line)},
         {"ways", list_of(ways_, name_of_way)}});
  }
  return dict_with({{"stub", make_str(stub)},
                    {"shown", shown_},
                    {"resume_stub", make_str(resume_stub_)},
                    {"arguments", list_of(arguments_, text)},
                    {"sources", list_of(sources_, source)},
                    {"input_count", make_int(static_cast<long long>(input_count_))},
                    {"output_count", make_int(static_cast<long long>(output_count_))},
                    {"steps", list_of(steps_, step)},
                    {"at_break", at_break}});
}

void Outline::detach() {
  code_ = {};
  for (Ref& way : ways_) way = name_of_way(way);
}

void Outline::list_references(std::vector<const Ref*>& into) const {
  into.insert(into.end(), {&code_, &shown_, &broken_});
  for (const Rewritten::Step& step : steps_) {
    if (step.object) into.push_back(&step.object);
  }
}

}  // namespace torchtrace
