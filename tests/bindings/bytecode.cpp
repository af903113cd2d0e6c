// The decoder, assembler and writer, for tests.
#include <map>

#include "bindings/bindings.h"
#include "bytecode/raw.h"
#include "bytecode/verify.h"
#include "bytecode/writer.h"

namespace torchtrace {
namespace {

template <typename... Outputs>
void parse(PyObject* args, const char* format, Outputs... outputs) {
  if (PyArg_ParseTuple(args, format, outputs...) == 0) throw PythonError();
}

Op op_named(std::string_view name) {
  for (int number = 0; number <= static_cast<int>(Op::Untraceable); ++number) {
    if (name == op_name(static_cast<Op>(number))) return static_cast<Op>(number);
  }
  throw_python(PyExc_ValueError, "no instruction is called " + std::string(name));
}

PyObject* reassemble(PyObject* /*module*/, PyObject* args) {
  return at_boundary([&] {
    PyCodeObject* code = nullptr;
    parse(args, "O!", &PyCode_Type, &code);
    return replace_fields(code, assemble(disassemble(code), code->co_firstlineno));
  });
}

PyObject* decode_to_tuples(PyObject* /*module*/, PyObject* code) {
  return at_boundary([&] {
    const std::vector<Instruction>& instructions = decode(code).instructions;
    verify_stacks(instructions, StackKinds());
    std::vector<Ref> rows;
    rows.reserve(instructions.size());
    for (const Instruction& each : instructions) {
      const Handler& handler = each.handler;
      rows.push_back(steal_or_throw(Py_BuildValue(
          "siOiii(iii)(ii)", op_name(each.op), each.arg, each.object != nullptr ? each.object : Py_None,
          each.target, each.offset, each.position.line, handler.target, handler.depth,
          handler.pushes_lasti ? 1 : 0, stack_effect(each, false), stack_effect(each, true))));
    }
    return make_list(rows);
  });
}

// Runs steps such as ("emit", "LoadConst", 0, value) on a writer. Labels are any ints.
class Script {
 public:
  explicit Script(const Code& code) : writer_(code) {}

  void run(PyObject* step) {
    if (!PyTuple_Check(step) || PyTuple_GET_SIZE(step) == 0)
      throw_python(PyExc_TypeError, "a step is a tuple");
    const std::string method = str_of(PyTuple_GET_ITEM(step, 0));
    const Ref args = steal_or_throw(PyTuple_GetSlice(step, 1, PY_SSIZE_T_MAX));
    const char* text = nullptr;
    PyObject* object = nullptr;
    int first = 0;
    int second = 0;
    int third = 0;
    if (method == "emit") {
      parse(args, "s|iO", &text, &first, &object);
      writer_.emit(op_named(text), first, object);
    } else if (method == "emit_jump") {
      parse(args, "si", &text, &first);
      writer_.emit_jump(op_named(text), label(first));
    } else if (method == "add_local") {
      parse(args, "s", &text);
      writer_.add_local(text);
    } else {
      parse(args, "|iii", &first, &second, &third);
      run_with_ints(method, first, second, third);
    }
  }

  Ref finish() { return writer_.finish(); }

 private:
  void run_with_ints(const std::string& method, int first, int second, int third) {
    if (method == "bind") return writer_.bind(label(first));
    if (method == "set_position") return writer_.set_position({first, first});
    if (method == "set_handler") return writer_.set_handler(label(first), second, third != 0);
    if (method == "clear_handler") return writer_.clear_handler();
    if (method == "prepare_call") return writer_.prepare_call();
    if (method == "copy") return writer_.copy(first, label(second));
    if (method == "load_lasti") return writer_.load_lasti();
    if (method == "copy_body") return writer_.copy_body(first, label(second));
    if (method == "use_handler_of") return writer_.use_handler_of(first);
    throw_python(PyExc_ValueError, "a writer has no method " + method);
  }

  Label label(int number) {
    const auto [entry, is_new] = labels_.try_emplace(number);
    if (is_new) entry->second = writer_.new_label();
    return entry->second;
  }

  CodeWriter writer_;
  std::map<int, Label> labels_;
};

PyObject* write_stand_in(PyObject* /*module*/, PyObject* args) {
  return at_boundary([&] {
    PyObject* code = nullptr;
    PyObject* globals = nullptr;
    PyObject* steps = nullptr;
    parse(args, "OOO", &code, &globals, &steps);
    Script script(decode(code));
    const Ref all_steps = steal_or_throw(PySequence_Tuple(steps));
    for (PyObject* step : tuple_items(all_steps)) script.run(step);
    return function_for(script.finish(), globals);
  });
}

PyMethodDef functions[] = {
    {"_reassemble", reassemble, METH_VARARGS, "_reassemble(code): the code, taken apart and put together."},
    {"_decode", decode_to_tuples, METH_O, "_decode(code): its verified instructions, as tuples."},
    {"_write_stand_in", write_stand_in, METH_VARARGS,
     "_write_stand_in(code, globals, steps): the function that these calls of a CodeWriter make."},
    {},
};

const Binding binding([](PyObject* module) { check(PyModule_AddFunctions(module, functions)); });

}  // namespace
}  // namespace torchtrace
