// Writes real code objects from version-free instructions.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "bytecode/code.h"

namespace torchtrace {

struct Label {
  int id = -1;
};

// Makes the code of a function that stands in for a frame of `original`: it has the same name, file and
// local variables, and takes one positional argument. It starts with that argument alone on the stack and
// every local unbound. Stack size, exception table and line table are computed.
class CodeWriter {
 public:
  explicit CodeWriter(const Code& original);
  ~CodeWriter();
  CodeWriter(const CodeWriter&) = delete;
  CodeWriter& operator=(const CodeWriter&) = delete;

  // A further local variable; returns its index for LoadLocal, StoreLocal and DeleteLocal.
  int add_local(const std::string& name);

  Label new_label();
  void bind(Label label);

  // These apply to what is emitted from here on.
  void set_position(const Position& position);
  void set_handler(Label target, int depth, bool pushes_lasti);
  void clear_handler();
  // While it is set, other threads only get to run at a Call if its callee lets them.
  void set_keeps_gil(bool keeps_gil);

  // StoreLocal and LoadLocal move the cell itself in and out of a cell or free variable's slot; once it is
  // stored, the Deref instructions, locals() and super() work as in the original.
  void emit(Op op, int arg = 0, PyObject* object = nullptr);
  void emit_jump(Op op, Label target);
  // Turns "callee" on top of the stack into the two slots that Call and CallUnpacked expect.
  void prepare_call();
  // Emits the original's instruction at `index`, under the current position and handler. If it is a jump, it
  // goes to `target`.
  void copy(int index, Label target = {});

  // Pushes an int that is valid where a handler would have pushed its lasti.
  void load_lasti();
  // Emits all of the original's instructions, with their own positions and handlers, and binds `entry` to
  // the one at `index`. What can't be reached is dropped.
  void copy_body(int index, Label entry);
  // Until the next set_handler or clear_handler, uses the handler that the original's instruction at `index`
  // has in the body that copy_body emits.
  void use_handler_of(int index);

  // What has been emitted so far.
  std::span<const Instruction> written() const;
  // Takes back those of them from `first` to before `end`, which must leave the stack as deep as it was.
  void retract(std::size_t first, std::size_t end);

  Ref finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// A function for code from a CodeWriter.
Ref function_for(PyObject* code, PyObject* globals);

}  // namespace torchtrace
