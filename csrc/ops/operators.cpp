#include "ops/operators.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "ops/size_rules.h"
#include "ops/table.h"

namespace torchtrace {
namespace {

using Form = OperatorFacts::Form;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

Form form_of(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const auto& arguments = schema.arguments();
  const auto& returns = schema.returns();
  if (op.hasTag(at::Tag::inplace_view)) return Form::View;
  if (std::ranges::any_of(arguments, &c10::Argument::is_out)) return Form::Out;
  if (std::ranges::any_of(arguments, is_written)) {
    const bool returns_self = returns.size() == 1 && is_written(returns[0]) && is_written(arguments[0]);
    return returns.empty() || returns_self ? Form::InPlace : Form::Functional;
  }
  if (returns.empty()) return Form::Check;
  return returns[0].alias_info() != nullptr || schema.name() == "aten::_unsafe_view" ? Form::View
                                                                                     : Form::Functional;
}

bool is_in_table(std::string_view name) {
  constexpr std::string_view kOwn = "torchtrace::";
  return name.starts_with("aten::") ||
         (name.starts_with(kOwn) && find_row(name.substr(kOwn.size()), "") != nullptr);
}

OperatorFacts study(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  OperatorFacts facts{.name = schema.name(), .form = form_of(op), .is_aten = is_in_table(schema.name())};
  if (facts.form != Form::View) {
    for (int i = 0; i < std::ssize(schema.arguments()); ++i) {
      if (is_written(schema.arguments()[i])) facts.written.push_back(i);
    }
  }
  if (!facts.is_aten) return facts;

  std::string& name = facts.name;
  name.erase(0, name.rfind(':') + 1);
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  if (const OperatorRow* row = find_row(name, schema.overload_name())) {
    facts.is_known = true;
    facts.traits = row->traits;
    facts.sizes = row->sizes;
    facts.views = row->views;
  }
  if (op.hasTag(at::Tag::pointwise) || (name == "normal" && facts.form == Form::InPlace)) {
    facts.is_known = true;
    facts.traits |= OperatorFacts::kElementwise;
    facts.sizes = size_rules::elementwise;
  }
  if (op.hasTag(at::Tag::dynamic_output_shape)) facts.traits |= OperatorFacts::kDynamicShape;
  if (facts.form == Form::Check) facts.traits |= OperatorFacts::kChecksData;
  if (facts.form == Form::Out) facts.traits &= ~OperatorFacts::kDelegates;
  facts.is_structured =
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
      op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !facts.has(OperatorFacts::kNotStructured);
  facts.returns_data = op.hasTag(at::Tag::data_dependent_output);
  facts.is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  return facts;
}

bool takes_same_inputs(const c10::FunctionSchema& out, const c10::FunctionSchema& functional) {
  std::vector<c10::Argument> inputs = out.arguments();
  std::erase_if(inputs, [](const c10::Argument& argument) { return argument.is_out(); });
  return std::ranges::equal(inputs, functional.arguments(), [](const auto& left, const auto& right) {
    return left.name() == right.name() && *left.type() == *right.type();
  });
}

c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

}  // namespace

std::shared_ptr<const OperatorFacts> facts_of(const c10::OperatorHandle& op) {
  // Another library's operator can be removed, and its address reused.
  if (!is_in_table(op.schema().name())) return std::make_shared<OperatorFacts>(study(op));
  thread_local std::unordered_map<c10::OperatorHandle, std::shared_ptr<const OperatorFacts>> known;
  auto& facts = known[op];
  if (!facts) facts = std::make_shared<OperatorFacts>(study(op));
  return facts;
}

std::optional<c10::OperatorHandle> functional_overload(const c10::OperatorHandle& out_op) {
  static const std::vector<c10::OperatorName> names = c10::Dispatcher::singleton().getAllOpNames();
  for (const c10::OperatorName& name : names) {
    if (name.name != out_op.schema().name()) continue;
    auto candidate = c10::Dispatcher::singleton().findSchema(name);
    if (candidate && takes_same_inputs(out_op.schema(), candidate->schema())) return candidate;
  }
  return std::nullopt;
}

std::optional<c10::OperatorHandle> out_overload(const c10::OperatorHandle& op) {
  if (!facts_of(op)->is_structured) return std::nullopt;
  const c10::FunctionSchema& schema = op.schema();
  // A loss uses its result as scratch space for the unreduced values, which resizes it with a warning.
  if (schema.argumentIndexWithName("reduction")) return std::nullopt;
  for (const std::string& overload : {schema.overload_name() + "_out", std::string("out")}) {
    auto candidate = c10::Dispatcher::singleton().findSchema({schema.name(), overload});
    if (candidate && takes_same_inputs(candidate->schema(), schema)) return candidate;
  }
  return std::nullopt;
}

Stack map_tensors(const Stack& values, c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  Stack mapped;
  mapped.reserve(values.size());
  for (const c10::IValue& value : values) mapped.push_back(map_tensors(value, replace));
  return mapped;
}

const c10::IValue* OperatorCall::named(std::string_view name) const {
  const std::optional<int> index = op.schema().argumentIndexWithName(name);
  return index ? &args[*index] : nullptr;
}

c10::Device OperatorCall::device() const {
  if (const c10::IValue* asked = named("device"); asked != nullptr && asked->isDevice()) {
    return asked->toDevice();
  }
  c10::Device device = c10::kCPU;
  for_each_tensor(args, [&](const at::Tensor& tensor) {
    if (device.is_cpu()) device = tensor.device();
  });
  return device;
}

Stack OperatorCall::written_results() const {
  Stack results;
  const std::size_t count = std::min(op.schema().returns().size(), facts->written.size());
  // The out= arguments come last, after any other that is written.
  const std::size_t first = facts->form == Form::Out ? facts->written.size() - count : 0;
  for (std::size_t i = 0; i < count; ++i) results.push_back(args[facts->written[first + i]]);
  return results;
}

}  // namespace torchtrace
