#include "runtime/listing.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include <algorithm>
#include <array>

#include "lower/lower.h"
#include "python/plain_data.h"
#include "runtime/as_called.h"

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

Ref listed_size(const Size& size) {
  if (size.is_constant()) return make_int(size.hint());
  return fold(
      *size.form(), [](std::int64_t constant) { return make_int(constant); },
      [](const Atom& atom) { return torchtrace::make_tuple({make_str("symbol"), make_int(atom.symbol)}); },
      [](SizeOp op, const Ref& left, const Ref& right) {
        constexpr std::array kNames = {"add", "mul", "floordiv", "mod", "min", "max"};
        return torchtrace::make_tuple({make_str(kNames[static_cast<int>(op)]), left, right});
      });
}

Ref listed_parameter(const ir::Parameter& parameter, const ir::ValueId*& operand) {
  if (parameter.kind == ir::Parameter::Kind::Constant || parameter.kind == ir::Parameter::Kind::FreshTensor)
    return listed(parameter.constant);
  if (parameter.kind == ir::Parameter::Kind::Size) return listed_size(parameter.size);
  if (parameter.kind != ir::Parameter::Kind::List) return listed_value(*operand++);
  std::vector<Ref> items;
  items.reserve(parameter.items.size());
  for (const ir::Parameter& item : parameter.items) items.push_back(listed_parameter(item, operand));
  return make_list(items);
}

// On the dispatcher's stack, dtypes, layouts and memory formats are ints.
Ref listed_argument(const c10::Argument& argument, const ir::Parameter& parameter,
                    const ir::ValueId*& operand) {
  if (parameter.kind != ir::Parameter::Kind::Constant || !parameter.constant.isInt())
    return listed_parameter(parameter, operand);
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

// Nothing unless it returns tensors, or one list of them.
std::optional<FunctionalGraph::CallNotes> notes_of(const ir::Instruction& instruction) {
  const auto& returns = instruction.call->op.schema().returns();
  if (returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType)
    return {{{std::vector<at::Tensor>(instruction.results.size())}}};
  if (returns.size() != instruction.results.size()) return std::nullopt;
  return {{Stack(returns.size(), at::Tensor())}};
}

Ref symbolic_layout(const ir::Value& value) {
  if (value.is_number) return value.size ? torchtrace::make_tuple({listed_size(*value.size)}) : none();
  const TensorMeta& meta = *value.meta;
  return torchtrace::make_tuple({list_of(meta.all_sizes(), listed_size),
                                 list_of(meta.all_strides(), listed_size), make_int(0),
                                 Ref::create(torch::getTHPDtype(dtype_of(meta))), listed(device_of(meta))});
}

Ref listed_place(const Place& place) {
  if (place.kind == Place::Kind::Tensor) return listed_value(place.value);
  if (place.kind == Place::Kind::Size) return listed_size(place.size);
  return place.kind == Place::Kind::Constant ? place.object : Ref();
}

bool meets_autocast(const Lowered& lowered) {
  const auto turns_it_on = [](const auto& entry) { return is_autocasting(entry.second.modes); };
  return is_autocasting(current_modes()) || std::ranges::any_of(lowered.modes_set_after, turns_it_on);
}

bool stops_gradient(const ir::Function& function, const ir::Instruction& instruction) {
  const auto has_history = [&](ir::ValueId id) {
    return !function.values[id].is_number && function.meta(id).requires_grad;
  };
  return c10::GradMode::is_enabled() && !instruction.has_grad_mode &&
         std::ranges::any_of(instruction.operands, has_history);
}

}  // namespace

Ref list_as_called(const Script& script, std::span<PyObject* const> inputs,
                   std::span<const Openings> openings) {
  const Signature signature(inputs, openings);
  const Lowered lowered = lower(script, signature, {.differentiates = false, .has_stretches = false});
  if (meets_autocast(lowered) || lowered.function.inputs.size() != inputs.size()) return none();
  std::vector<Ref> instructions;
  for (const ir::Instruction& instruction : lowered.function.instructions) {
    if (instruction.kind == ir::Instruction::Kind::Exit || instruction.kind == ir::Instruction::Kind::Size)
      continue;
    if (instruction.kind == ir::Instruction::Kind::Python && lowered.python_operations == 0)
      continue;  // it sets a mode
    const auto notes = instruction.calls_operator() ? notes_of(instruction) : std::nullopt;
    if (!notes) return none();
    const bool stops = stops_gradient(lowered.function, instruction);
    if (stops && !instruction.call->facts->written.empty()) return none();
    instructions.push_back(
        torchtrace::make_tuple({listed_instruction(instruction, *notes), make_bool(stops)}));
  }
  std::vector<Ref> outputs;
  for (const Argument& output : script.graph[script.output].args.at(0).items) {
    const bool is_node = output.kind == Argument::Kind::Node;
    if (!outputs.emplace_back(is_node ? listed_place(lowered.places[output.node]) : output.constant))
      return none();
  }
  const auto sizes_of = [](const Signature::Input& input) {
    return list_of(input.tensor->all_sizes(), listed_size);
  };
  std::vector<Ref> equations;
  for (const Condition& each : lowered.conditions) {
    if (each.relation == Condition::Relation::Zero) equations.push_back(listed_size(each.size));
  }
  return torchtrace::make_tuple({list_of(lowered.function.values, symbolic_layout), make_list(instructions),
                                 make_list(outputs), make_list(equations),
                                 list_of(signature.inputs(), sizes_of)});
}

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
