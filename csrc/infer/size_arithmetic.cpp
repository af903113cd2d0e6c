#include "infer/size_arithmetic.h"

#include <algorithm>
#include <vector>

#include "python/objects.h"
#include "sizes/symbols.h"

namespace torchtrace {
namespace {

struct Arithmetic {
  std::vector<PyObject*> functions;  // the plain one first, and the symbolic form last
  std::size_t arity;
  SizeOp op;
  std::int64_t sign = 1;  // of the last operand. One that is alone is added to 0.
};

const std::vector<Arithmetic>& all_arithmetic() {
  const auto of = [](const char* module, const char* name) { return imported(module, name).release(); };
  const auto op = [&](const char* name) { return of("operator", name); };
  // Not a static initializer: its lock would deadlock with the GIL if another thread ran meanwhile.
  static const std::vector<Arithmetic>* table = nullptr;
  if (table == nullptr) {
    table = new std::vector<Arithmetic>{
        {{op("add"), op("iadd"), op("add")}, 2, SizeOp::Add},
        {{op("isub"), op("sub")}, 2, SizeOp::Add, -1},
        {{op("mul"), op("imul"), op("mul")}, 2, SizeOp::Multiply},
        {{op("floordiv"), op("ifloordiv"), op("floordiv")}, 2, SizeOp::FloorDivide},
        {{op("mod"), op("imod"), op("mod")}, 2, SizeOp::Modulo},
        {{of("builtins", "min"), of("torch", "sym_min")}, 2, SizeOp::Min},
        {{of("builtins", "max"), of("torch", "sym_max")}, 2, SizeOp::Max},
        {{of("builtins", "int"), op("index"), op("pos")}, 1, SizeOp::Add},
        {{op("neg")}, 1, SizeOp::Add, -1}};
  }
  return *table;
}

const Arithmetic* arithmetic_of(PyObject* function) {
  for (const Arithmetic& row : all_arithmetic()) {
    if (std::ranges::count(row.functions, function) > 0) return &row;
  }
  return nullptr;
}

}  // namespace

PyObject* symbolic_form(PyObject* function) {
  const Arithmetic* row = arithmetic_of(function);
  return row != nullptr ? row->functions.back() : nullptr;
}

std::optional<Size> apply_to_sizes(PyObject* function, std::span<const Size> operands) {
  const Arithmetic* row = arithmetic_of(function);
  if (row == nullptr || operands.size() != row->arity) return std::nullopt;
  const bool divides = row->op == SizeOp::FloorDivide || row->op == SizeOp::Modulo;
  if (divides && operands[1].hint() == 0) return std::nullopt;
  const auto is_huge = [](const Size& size) {
    return size.hint() > kLargestNumber || size.hint() < -kLargestNumber;
  };
  if (std::ranges::any_of(operands, is_huge)) return std::nullopt;
  return combine(row->op, row->arity == 2 ? operands[0] : 0, operands.back() * row->sign);
}

PyObject* function_for(SizeOp op) {
  return std::ranges::find(all_arithmetic(), op, &Arithmetic::op)->functions[0];
}

}  // namespace torchtrace
