#include "bytecode/writer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "bytecode/lower.h"
#include "bytecode/ops.h"

namespace torchtrace {
namespace {

// Flags that describe the original's parameters, kind or constants, and so don't hold for a stand-in.
constexpr int kHasDocstring = 0x4000000;
constexpr int kDroppedFlags = CO_VARARGS | CO_VARKEYWORDS | CO_GENERATOR | CO_COROUTINE |
                              CO_ITERABLE_COROUTINE | CO_ASYNC_GENERATOR | kHasDocstring;

bool is_jump(Op op) { return op >= Op::Jump && op <= Op::ForIter && op != Op::GetIter; }

// Debuggers and profilers hash code objects, and with them their constants. Ours may be lists, so they go
// in a tuple that hashes by identity.
Ref make_constants(PyObject* items) {
  static PyObject* const type = [] {
    const Ref hash = attribute(as_object(&PyBaseObject_Type), "__hash__");
    return steal_or_throw(PyObject_CallFunction(as_object(&PyType_Type), "s(O){sOs()ss}", "Constants",
                                                &PyTuple_Type, "__hash__", hash.get(), "__slots__",
                                                "__module__", "torchtrace"))
        .release();
  }();
  return call_python(type, items);
}

Ref make_code(PyCodeObject* original, std::span<const Ref> added_names, const LoweredCode& lowered) {
  std::vector<Ref> variables;
  for (PyObject* name : tuple_items(original->co_localsplusnames).first(original->co_nlocals)) {
    variables.push_back(Ref::create(name));
  }
  variables.insert(variables.end(), added_names.begin(), added_names.end());

  const Ref fields = assemble(lowered.instructions, original->co_firstlineno);
  const auto set = [&](PyObject* name, const Ref& value) { check(PyDict_SetItem(fields, name, value)); };
  set("co_argcount"_py, make_int(1));
  set("co_posonlyargcount"_py, make_int(0));
  set("co_kwonlyargcount"_py, make_int(0));
  set("co_flags"_py, make_int((original->co_flags & ~kDroppedFlags) | CO_OPTIMIZED | CO_NEWLOCALS));
  set("co_nlocals"_py, make_int(std::ssize(variables)));
  set("co_varnames"_py, torchtrace::make_tuple(variables));
  set("co_names"_py, steal_or_throw(PyList_AsTuple(lowered.names)));

  // The constructor would intern strings, even inside the user's tuples, so the constants go in afterwards.
  const std::vector<Ref> nones(PyList_GET_SIZE(lowered.constants.get()), none());
  set("co_consts"_py, torchtrace::make_tuple(nones));
  Ref code = replace_fields(original, fields);
  PyObject*& constants = reinterpret_cast<PyCodeObject*>(code.get())->co_consts;
  const Ref placeholders = Ref::steal(std::exchange(constants, make_constants(lowered.constants).release()));
  return code;
}

}  // namespace

// Until `finish`, the targets of instructions and handlers are labels. The first labels belong to the
// original's instructions, one each; the body that they stand in is added last.
struct CodeWriter::State {
  explicit State(const Code& code)
      : original(code),
        keep_alive{Ref::create(code.object)},
        labels(code.instructions.size(), -1),
        position{code.object->co_firstlineno, code.object->co_firstlineno} {}

  void add(Instruction instruction) {
    instruction.position = position;
    instruction.handler = handler;
    instruction.keeps_gil = keeps_gil;
    instructions.push_back(instruction);
  }

  int checked(Label label) const {
    if (label.id < std::ssize(original.instructions) || label.id >= std::ssize(labels)) {
      throw std::logic_error("invalid bytecode: a label does not come from new_label");
    }
    return label.id;
  }

  const Instruction& original_at(int index) const { return original.instructions.at(index); }

  void add_body() {
    for (std::size_t index = 0; index < original.instructions.size(); ++index) {
      labels[index] = static_cast<int>(instructions.size());
      instructions.push_back(original.instructions[index]);
    }
  }

  void resolve(int& target) const {
    if (target < 0) return;
    target = labels[target];
    if (target < 0) throw std::logic_error("invalid bytecode: a label is used but never bound");
  }

  struct LastiHandler {
    Label entry;
    Label target;
    Position position;
  };

  const Code& original;
  std::vector<Ref> keep_alive;
  std::vector<Ref> added_names;
  std::vector<Instruction> instructions;
  std::vector<int> labels;  // where each is bound in `instructions`
  std::vector<LastiHandler> lasti_handlers;
  bool needs_body = false;
  bool keeps_gil = false;
  Position position;
  Handler handler;
};

CodeWriter::CodeWriter(const Code& original) : state_(std::make_unique<State>(original)) {
  add_local(".scratch");
}

CodeWriter::~CodeWriter() = default;

int CodeWriter::add_local(const std::string& name) {
  Ref text = make_str(name);
  // CPython would merge it with a cell of the same name.
  if (check(PySequence_Contains(state_->original.object->co_localsplusnames, text)) != 0) {
    return add_local(name + "_");
  }
  state_->added_names.push_back(std::move(text));
  return static_cast<int>(state_->original.local_names.size() + state_->added_names.size()) - 1;
}

Label CodeWriter::new_label() {
  state_->labels.push_back(-1);
  return {static_cast<int>(state_->labels.size()) - 1};
}

void CodeWriter::bind(Label label) {
  int& place = state_->labels[state_->checked(label)];
  if (place >= 0) throw std::logic_error("invalid bytecode: a label is bound twice");
  place = static_cast<int>(state_->instructions.size());
}

void CodeWriter::set_position(const Position& position) {
  // New code may raise anywhere, and much that prints tracebacks fails on an entry without a line.
  if (position.line >= 0) state_->position = position;
}

void CodeWriter::set_handler(Label target, int depth, bool pushes_lasti) {
  if (depth < 0) throw std::logic_error("invalid bytecode: a handler's depth is negative");
  state_->handler = {.target = state_->checked(target), .depth = depth};
  if (!pushes_lasti) return;
  // From 3.14 on a real lasti is no object, and new code may well store it. It gets a plain int instead.
  const Label entry = new_label();
  state_->lasti_handlers.push_back({entry, target, state_->position});
  state_->handler.target = entry.id;
}

std::span<const Instruction> CodeWriter::written() const { return state_->instructions; }

void CodeWriter::retract(std::size_t first, std::size_t end) {
  std::vector<Instruction>& instructions = state_->instructions;
  instructions.erase(instructions.begin() + static_cast<std::ptrdiff_t>(first),
                     instructions.begin() + static_cast<std::ptrdiff_t>(end));
  for (int& place : state_->labels) {
    if (std::cmp_greater(place, first))
      place = static_cast<int>(std::max<std::size_t>(place, end) - (end - first));
  }
}

void CodeWriter::clear_handler() { state_->handler = {}; }

void CodeWriter::set_keeps_gil(bool keeps_gil) { state_->keeps_gil = keeps_gil; }

void CodeWriter::emit(Op op, int arg, PyObject* object) {
  if (is_jump(op) || arg < 0) {
    throw std::logic_error(std::string("invalid bytecode: can't emit ") + op_name(op) + " " +
                           std::to_string(arg));
  }
  if (object != nullptr) state_->keep_alive.push_back(Ref::create(object));
  state_->add({.op = op, .arg = arg, .object = object});
}

void CodeWriter::emit_jump(Op op, Label target) {
  if (!is_jump(op)) throw std::logic_error(std::string("invalid bytecode: ") + op_name(op) + " is no jump");
  state_->add({.op = op, .target = state_->checked(target)});
}

void CodeWriter::prepare_call() {
  emit(Op::PushNull);
  if (!kNullAboveCallee) emit(Op::Swap, 2);
}

void CodeWriter::copy(int index, Label target) {
  Instruction instruction = state_->original_at(index);
  if (instruction.target >= 0) instruction.target = state_->checked(target);
  state_->add(instruction);
}

// Any int will do: `lower` lets RERAISE use only a lasti that CPython pushed.
void CodeWriter::load_lasti() { emit(Op::LoadConst, 0, make_int(0)); }

void CodeWriter::copy_body(int index, Label entry) {
  bind(entry);
  state_->instructions.push_back(
      {.op = Op::Jump, .target = index, .position = state_->original_at(index).position});
  state_->needs_body = true;
}

void CodeWriter::use_handler_of(int index) {
  state_->handler = state_->original_at(index).handler;
  state_->needs_body |= state_->handler.exists();
}

Ref CodeWriter::finish() {
  State& state = *state_;
  // What runs off the end must not land in the code that is added below.
  const Label end = new_label();
  clear_handler();
  emit_jump(Op::Jump, end);

  for (const auto& [entry, target, position] : state.lasti_handlers) {
    bind(entry);
    set_position(position);
    load_lasti();
    emit(Op::Swap, 2);
    emit_jump(Op::Jump, target);
  }
  if (state.needs_body) state.add_body();
  bind(end);

  std::vector<Instruction> instructions = state.instructions;
  for (Instruction& instruction : instructions) {
    state.resolve(instruction.target);
    state.resolve(instruction.handler.target);
  }
  PyCodeObject* original = state.original.object;
  const LoweredCode lowered = lower(original, static_cast<int>(state.added_names.size()), instructions);
  return make_code(original, state.added_names, lowered);
}

Ref function_for(PyObject* code, PyObject* globals) {
  if (!PyCode_Check(code) || !PyDict_Check(globals)) {
    throw_python(PyExc_TypeError, "a function needs code and a dict of globals");
  }
  // It needs no closure: the code makes its own cells for free variables.
  return steal_or_throw(PyFunction_New(code, globals));
}

}  // namespace torchtrace
