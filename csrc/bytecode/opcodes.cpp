#include "bytecode/opcodes.h"

#include <array>
#include <memory>
#include <stdexcept>
#include <unordered_map>

namespace torchtrace {
namespace {

constexpr std::string_view kBlockEnders[] = {
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_VALUE", "RETURN_CONST",
    "RERAISE",      "RAISE_VARARGS",
};

bool is_listed(PyObject* module, const char* list, PyObject* number) {
  return check(PySequence_Contains(attribute(module, list), number)) != 0;
}

OperandKind operand_of(PyObject* module, PyObject* number, std::string_view name) {
  if (is_listed(module, "hasjrel", number)) {
    const bool backward = name.find("BACKWARD") != std::string_view::npos || name == "END_ASYNC_FOR";
    return backward ? OperandKind::BackwardJump : OperandKind::ForwardJump;
  }
  if (is_listed(module, "hasconst", number)) return OperandKind::Constant;
  if (is_listed(module, "hasname", number)) return OperandKind::Name;
  if (is_listed(module, "haslocal", number) || is_listed(module, "hasfree", number))
    return OperandKind::Local;
  const bool has_argument = PyLong_AsLong(number) >= PyLong_AsLong(attribute(module, "HAVE_ARGUMENT"));
  return has_argument ? OperandKind::Number : OperandKind::None;
}

int cache_size_of(PyObject* module, PyObject* number, PyObject* name) {
  // A list by number until 3.12, then a dict by name that leaves out the zeros.
  const Ref sizes = attribute(module, "_inline_cache_entries");
  const Ref size = PyDict_Check(sizes.get()) ? Ref::create(PyDict_GetItem(sizes, name))
                                             : steal_or_throw(PyObject_GetItem(sizes, number));
  return size ? static_cast<int>(PyLong_AsLong(size)) : 0;
}

struct OpcodeTable {
  OpcodeTable() {
    const Ref module = imported("opcode");
    const Ref names = attribute(module, "opname");
    for (int index = 0; index < std::ssize(by_number); ++index) {
      const Ref number = make_int(index);
      PyObject* name = steal_or_throw(PyObject_GetItem(names, number)).release();
      const std::string_view text = PyUnicode_AsUTF8(name);
      by_number[index] = {
          .number = static_cast<std::uint8_t>(index),
          .name = name,
          .operand = operand_of(module, number, text),
          .cache_size = cache_size_of(module, number, name),
          .falls_through = std::ranges::find(kBlockEnders, text) == std::end(kBlockEnders),
      };
      by_name[text] = &by_number[index];
    }
  }

  std::array<Opcode, 256> by_number;
  std::unordered_map<std::string_view, const Opcode*> by_name;
};

const OpcodeTable& table() {
  // An import may let another thread in, which would deadlock on the lock of a static's initializer.
  static const OpcodeTable* shared = nullptr;
  if (shared == nullptr) {
    auto fresh = std::make_unique<OpcodeTable>();
    if (shared == nullptr) shared = fresh.release();
  }
  return *shared;
}

}  // namespace

int Opcode::stack_effect(int arg, bool jumps) const {
  // The compiler books these elsewhere than where they happen.
  if (this == "RETURN_GENERATOR"_op) return 1;
  if (this == "PRECALL"_op) return 0;
  if (this == "CALL"_op) return -1 - arg;

  const int effect = PyCompile_OpcodeStackEffectWithJump(number, arg, jumps ? 1 : 0);
  if (effect == PY_INVALID_STACK_EFFECT) throw std::logic_error("no stack effect for " + str_of(name));
  return effect;
}

const Opcode& opcode_numbered(std::uint8_t number) { return table().by_number[number]; }

const Opcode* opcode_named(std::string_view name) {
  const auto found = table().by_name.find(name);
  return found == table().by_name.end() ? nullptr : found->second;
}

}  // namespace torchtrace
