#include "runtime/listing.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "python/objects.h"

namespace torch::jit {
// Its header, pybind_utils.h, brings in all of TorchScript.
TORCH_PYTHON_API py::object toPyObject(c10::IValue ivalue);  // NOLINT(readability-identifier-naming)
}  // namespace torch::jit

namespace torchtrace {
namespace {

Ref listed(const c10::IValue& constant) {
  return Ref::steal(torch::jit::toPyObject(constant).release().ptr());
}

Ref listed_value(ir::ValueId id) { return id < 0 ? none() : torchtrace::make_tuple({make_int(id)}); }

Ref listed_parameter(const ir::Parameter& parameter, const ir::ValueId*& operand) {
  if (parameter.kind == ir::Parameter::Kind::Constant) return listed(parameter.constant);
  if (parameter.kind == ir::Parameter::Kind::Operand) return listed_value(*operand++);
  std::vector<Ref> items;
  items.reserve(parameter.items.size());
  for (const ir::Parameter& item : parameter.items) items.push_back(listed_parameter(item, operand));
  return make_list(items);
}

// On the dispatcher's stack, dtypes, layouts and memory formats are ints.
Ref listed_argument(const c10::Argument& argument, const ir::Parameter& parameter,
                    const ir::ValueId*& operand) {
  if (!parameter.constant.isInt()) return listed_parameter(parameter, operand);
  c10::TypePtr type = argument.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  const c10::IValue& number = parameter.constant;
  switch (type->kind()) {
    case c10::TypeKind::ScalarTypeType: return Ref::create(torch::getTHPDtype(number.toScalarType()));
    case c10::TypeKind::LayoutType: return Ref::create(torch::getTHPLayout(number.toLayout()));
    case c10::TypeKind::MemoryFormatType:
      return Ref::create(torch::utils::getTHPMemoryFormat(number.toMemoryFormat()));
    default: return listed(number);
  }
}

Ref listed_results(c10::ArrayRef<c10::IValue> returned, const ir::ValueId*& result) {
  std::vector<Ref> items;
  for (const c10::IValue& item : returned) {
    items.push_back(item.isTensor()       ? listed_value(*result++)
                    : item.isTensorList() ? listed_results(item.toListRef(), result)
                                          : listed(item));
  }
  return make_list(items);
}

bool has_default(const c10::Argument& argument, const ir::Parameter& parameter) {
  const std::optional<c10::IValue>& usual = argument.default_value();
  if (!usual || parameter.kind != ir::Parameter::Kind::Constant) return false;
  const c10::IValue& given = parameter.constant;
  return given.isTensor() ? usual->isNone() && !is_given(given) : *usual == given;
}

Ref listed_instruction(const ir::Instruction& instruction, const FunctionalGraph::CallNotes& notes) {
  const c10::FunctionSchema& schema = instruction.call->op.schema();
  const std::vector<ir::Parameter>& parameters = instruction.call->parameters;
  std::vector<Ref> args;
  std::size_t needed = 0;
  const Ref kwargs = steal_or_throw(PyDict_New());
  const ir::ValueId* operand = instruction.operands.data();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool is_needed = !has_default(argument, parameters[i]);
    Ref value = listed_argument(argument, parameters[i], operand);
    if (!argument.kwarg_only()) {
      args.push_back(std::move(value));
      if (is_needed) needed = args.size();
    } else if (is_needed) {
      check(PyDict_SetItemString(kwargs, argument.name().c_str(), value));
    }
  }
  args.resize(needed);
  const ir::ValueId* result = instruction.results.data();
  return torchtrace::make_tuple({make_str(schema.name()), make_str(schema.overload_name()), make_list(args),
                                 kwargs, listed_results(notes.returned, result), make_int(instruction.node),
                                 make_bool(notes.is_backward)});
}

}  // namespace

Ref list_layouts(const FunctionalGraph& graph) {
  std::vector<Ref> layouts;
  for (const ir::Value& value : graph.function.values) {
    const TensorMeta& meta = *value.meta;
    layouts.push_back(value.is_number
                          ? none()
                          : torchtrace::make_tuple({listed(meta.sizes), listed(meta.strides),
                                                    make_int(graph.offsets[layouts.size()]),
                                                    Ref::create(torch::getTHPDtype(dtype_of(meta))),
                                                    listed(device_of(meta))}));
  }
  return make_list(layouts);
}

Ref list_instructions(const FunctionalGraph& graph) {
  std::vector<Ref> instructions;
  instructions.reserve(graph.function.instructions.size());
  for (const ir::Instruction& instruction : graph.function.instructions)
    instructions.push_back(listed_instruction(instruction, graph.notes.at(instruction.call)));
  return make_list(instructions);
}

}  // namespace torchtrace
