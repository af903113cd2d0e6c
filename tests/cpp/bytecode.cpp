#include "bytecode/tables.h"
#include "bytecode/writer.h"
#include "catch.h"

namespace torchtrace {
namespace {

const Code& decode_function(PyObject* function) { return decode(PyFunction_GET_CODE(function)); }

int index_of(const Code& code, Op op) {
  return static_cast<int>(std::ranges::find(code.instructions, op, &Instruction::op) -
                          code.instructions.begin());
}

std::string run(CodeWriter& writer, const char* argument) {
  const Ref function = function_for(writer.finish(), evaluate("{}"));
  return repr_of(call_python(function, evaluate(argument)));
}

TEST_CASE("decode describes the variables and is cached") {
  const Ref function = evaluate("(lambda free: lambda a, *args, key, **kwargs: free)(0)");
  const Code& code = decode_function(function);
  CHECK(&code == &decode_function(function));
  CHECK(code.parameter_count() == 4);
  CHECK(code.free_count == 1);
  CHECK(str_of(code.local_names.back()) == "free");
  CHECK(code.instructions.front().op == Op::LoadDeref);
  CHECK(code.instructions.front().arg == 4);
  CHECK_THROWS_AS(decode(Py_None), PythonError);
}

TEST_CASE("the tables read back what was written") {
  const std::vector<Run<Position>> positions = {
      {0, 3, {5000, 5002, 300, 4}}, {3, 4, {}}, {4, 12, {1, 1, -1, -1}}};
  const auto read_positions = read_line_table(write_line_table(positions, 10), 10);
  CHECK(std::ranges::equal(read_positions, positions, {}, &Run<Position>::value, &Run<Position>::value));
  CHECK(read_positions.back().end == 12);

  const std::vector<Run<Handler>> handlers = {{0, 64, {100000, 70, true}}, {5000, 5001, {0, 0, false}}};
  const auto read_handlers = read_exception_table(write_exception_table(handlers));
  CHECK(std::ranges::equal(read_handlers, handlers, {}, &Run<Handler>::value, &Run<Handler>::value));
  CHECK(read_handlers.back().start == 5000);
}

TEST_CASE("a stand-in continues the body in the middle") {
  const Ref function = evaluate("lambda a, b: never_looked_up(a) + b");
  const Code& code = decode_function(function);
  CodeWriter writer(code);
  writer.emit(Op::LoadConst, 0, make_int(2));
  writer.emit(Op::StoreLocal, 1);
  const Label entry = writer.new_label();
  writer.emit_jump(Op::Jump, entry);
  writer.copy_body(index_of(code, Op::Call) + 1, entry);
  CHECK(run(writer, "40") == "42");
}

TEST_CASE("a loop may end by jumping backward") {
  const Ref function = evaluate("lambda: None");
  CodeWriter writer(decode_function(function));
  const int last = writer.add_local("last");
  const Label start = writer.new_label();
  const Label loop = writer.new_label();
  const Label done = writer.new_label();
  writer.emit_jump(Op::Jump, start);
  writer.bind(done);
  writer.emit(Op::LoadLocal, last);
  writer.emit(Op::Return);
  writer.bind(start);
  writer.emit(Op::GetIter);
  writer.bind(loop);
  writer.emit_jump(Op::ForIter, done);
  writer.emit(Op::StoreLocal, last);
  writer.emit_jump(Op::Jump, loop);
  CHECK(run(writer, "range(1000)") == "999");
}

TEST_CASE("the writer refuses code that could crash") {
  const Ref function = evaluate("lambda: None");
  CodeWriter writer(decode_function(function));
  writer.emit(Op::Binary);
  writer.emit(Op::Return);
  CHECK_THROWS_AS(writer.finish(), std::logic_error);
}

}  // namespace
}  // namespace torchtrace
