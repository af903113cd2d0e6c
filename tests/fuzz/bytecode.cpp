// The input chooses the rules of a grammar, so that most inputs are Python that compiles. Its code must
// survive being taken apart and put together, and being decoded and written again. Nothing is ever run.
#include <algorithm>
#include <span>

#include "bytecode/raw.h"
#include "bytecode/tables.h"
#include "bytecode/verify.h"
#include "bytecode/writer.h"
#include "fuzzer.h"

namespace torchtrace {
namespace {

// E is an expression, S a statement and B an indented block. The first rule of each ends the recursion.
// clang-format off
constexpr std::string_view kExpressions[] = {
    "a", "b", "c", "g", "1", "None", "'s'", "(E + E)", "(-E)", "(not E)", "(E and E)", "(E or E)", "(E < E <= E)",
    "(E is None)", "(E in E)", "(E if E else E)", "g(E, k=E)", "g(*E, **E)", "a.m(E)", "(E).x", "a[E]", "a[E:E]",
    "a[::E, E]", "(E, E)", "[E, *E]", "{E, *E}", "{E: E, **E}", "{'k': E, 'l': E}", "f'{a!r:{b}}{c}'", "(c := E)",
    "[E for i in E if E]", "{E: E for i, j in E for k in E}", "(E for i in E)", "(lambda p=E, *, q=E: E)",
    "(yield E)", "(yield from E)", "(await E)", "super().m(E)", "(E\n\n\n + E)"};
constexpr std::string_view kStatements[] = {
    "pass", "E", "a = E", "a, *b = c = E", "b += E", "a[E] *= E", "a.x = E", "a[E:] = E", "del b", "del a[E], a.x",
    "return E", "raise", "raise E from E", "assert E, E", "import m.n", "from m import c", "S\nS", "S\nS\nS\nS",
    "if E:B", "if E:B\nelse:B", "while E:B\n if E: break\n if E: continue\n S", "while E:B\nelse:B",
    "for b in E:B\n try:\n  if E: break\n  continue\n finally: E", "for c in E:B\nelse:B", "with E as b, E:B",
    "try:B\nexcept E as c:B\nexcept:B\nelse:B", "try:B\nfinally:B", "try:B\nexcept* E:B", "def h(b, d=E) -> E:B",
    "def h():\n nonlocal a\n S", "@g\nclass K(E):B", "async def h(b):B\n async with E: E\n async for i in E: E",
    "match E:\n case [1, *b] | {'k': b} if E: E\n case g(c, x=None): E\n case _: E"};
// clang-format on

class Generator {
 public:
  explicit Generator(std::string_view choices) : choices_(choices) { expand("def f(a, b, *c):B\n", 0, 0); }
  const std::string& source() const { return source_; }

 private:
  static constexpr int kDeepest = 12;

  std::string_view choose(std::span<const std::string_view> rules, int depth) {
    if (choices_.empty() || depth > kDeepest) return rules[0];
    const auto choice = static_cast<unsigned char>(choices_.front());
    choices_.remove_prefix(1);
    return rules[choice % rules.size()];
  }

  void expand(std::string_view rule, int indent, int depth) {
    int own_indent = indent;  // that of the line being written
    bool is_line_start = false;
    for (const char symbol : rule) {
      is_line_start = symbol == '\n' || (is_line_start && symbol == ' ');
      if (is_line_start) own_indent = symbol == '\n' ? indent : own_indent + 1;
      switch (symbol) {
        case 'E': expand(choose(kExpressions, depth), own_indent, depth + 1); break;
        case 'S': expand(choose(kStatements, depth), own_indent, depth + 1); break;
        case 'B': expand("\nS\nS", own_indent + 1, depth); break;
        case '\n': source_ += '\n' + std::string(indent, ' '); break;
        default: source_ += symbol;
      }
    }
  }

  std::string_view choices_;
  std::string source_;
};

bool is_same(const RawInstruction& left, const RawInstruction& right) {
  return left.opcode == right.opcode && left.position == right.position && left.handler == right.handler &&
         (left.opcode->is_jump() ? left.target == right.target : left.arg == right.arg);
}

void check_code(PyObject* object, const std::string& source) {
  const Code& code = decode(object);
  const std::vector<RawInstruction> before = disassemble(code.object);
  const Ref copy = replace_fields(code.object, assemble(before, code.object->co_firstlineno));
  auto* again = reinterpret_cast<PyCodeObject*>(copy.get());
  require(std::ranges::equal(before, disassemble(again), is_same), "the round trip changes nothing", source);
  require(again->co_stacksize <= code.object->co_stacksize, "it needs no more stack", source);
  verify_stacks(code.instructions, StackKinds());

  if (code.has_flag(CO_OPTIMIZED) && !code.has_flag(CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) {
    CodeWriter writer(code);
    writer.emit(Op::PopTop);
    writer.copy_body(0, writer.new_label());
    const Ref written = writer.finish();
    verify_stacks(decode(written).instructions, StackKinds());
  }
  for (PyObject* constant : tuple_items(code.object->co_consts)) {
    if (PyCode_Check(constant)) check_code(constant, source);
  }
}

}  // namespace

void fuzz(std::string_view input) {
  [[maybe_unused]] static PyObject* const globals =
      start_python("import warnings; warnings.simplefilter('ignore')");
  // code.replace() accepts any bytes for these.
  read_line_table(input, 1);
  read_exception_table(input);

  const std::string source = Generator(input).source();
  const Ref module = Ref::steal(Py_CompileString(source.c_str(), "<fuzz>", Py_file_input));
  if (module) return check_code(module, source);
  require(PythonError().matches(PyExc_SyntaxError), "only its syntax can be wrong", source);
}

}  // namespace torchtrace
