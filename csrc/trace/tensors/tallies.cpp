#include "trace/tensors/tallies.h"

#include <algorithm>

#include "python/native_function.h"
#include "torch/overlap.h"
#include "trace/protocols/protocols.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

Ref make_float(double number) { return steal_or_throw(PyFloat_FromDouble(number)); }

Ref read_tally(Positional args) { return make_float(only_element_of(args[0])); }

// (old, number), as the CPU's kernel rounds them.
template <typename Float, bool kScales>
Ref after_change(Positional args) {
  const auto old = static_cast<Float>(PyFloat_AsDouble(args[0]));
  const double given = PyFloat_AsDouble(args[1]);
  if (PyErr_Occurred() != nullptr) throw PythonError();
  const auto number = static_cast<Float>(given);
  return make_float(kScales ? old * number : old + number);
}

template <typename Float>
PyObject* accumulator_for(bool scales) {
  return scales ? native_function<after_change<Float, true>, 2>("scaled")
                : native_function<after_change<Float, false>, 2>("raised");
}

// (how many are tallies, *tensors)
Ref ask_if_apart(Positional args) {
  std::vector<std::size_t> tallies(PyLong_AsSize_t(args[0]));
  for (std::size_t i = 0; i < tallies.size(); ++i) tallies[i] = i;
  return make_bool(!writes_to_shared_memory(args.subspan(1), tallies));
}

bool is_one_float(const Tensor* tensor) {
  const TensorMeta& meta = *tensor->meta;
  return meta.rank() == 0 && !meta.is_neg && device_name(meta) == "cpu" &&
         (dtype_name(meta) == "float32" || dtype_name(meta) == "float64");
}

}  // namespace

// Null unless it is a number, or a tensor that constants have made.
Value* Tallies::number_in(Value* operand) const {
  if (Tensor* tensor = as<Tensor>(operand)) {
    const Ref real = is_one_float(tensor) && !tensor->is_outside() ? value_of_literal(trace_, tensor) : Ref();
    return real ? trace_.constant(make_float(only_element_of(real))) : nullptr;
  }
  const bool is_real = operand->type == &PyFloat_Type || operand->type == &PyLong_Type;
  return is_real && as<Constant>(operand) != nullptr ? resolve(operand) : nullptr;
}

void Tallies::note_write(const std::string& name, const Args& args) {
  const bool scales = name == "mul_" || name == "__imul__" || name == "imul";
  const bool raises = name == "add_" || name == "__iadd__" || name == "iadd";
  Tensor* tensor =
      (scales || raises) && args.positional.size() == 2 ? as<Tensor>(args.positional[0]) : nullptr;
  if (tensor == nullptr || tensor->base != tensor || !is_one_float(tensor) || tensor->meta->requires_grad ||
      !trace_.settings.follows_tallies || trace_.subgraph != nullptr) {
    return;
  }
  const auto is_one = [&](const auto& keyword) {
    return as<Constant>(keyword.second) != nullptr && !is_variable(keyword.second) &&
           PyFloat_AsDouble(trace_.pin(keyword.second)) == 1;
  };
  Tally& tally = tallies_[tensor];
  if (tally.writes != tensor->writes || !std::ranges::all_of(args.keywords, is_one)) return;
  if (tally.writes == 0 && !tensor->is_outside()) {
    tally.number = number_in(tensor);
    if (tally.number == nullptr) return;
  }
  Value* number = number_in(args.positional[1]);
  // A float64 tensor would make a float32 one's arithmetic wider.
  const Tensor* other = as<Tensor>(args.positional[1]);
  if (number == nullptr ||
      (other != nullptr && dtype_name(*other->meta) == "float64" && dtype_name(*tensor->meta) != "float64")) {
    return;
  }
  tally.changes.push_back({scales, number});
  ++tally.writes;
}

Value* Tallies::first_number(Tensor* input) {
  inputs_.push_back(input);
  const TallyValues& before = trace_.settings.tallies_before;
  if (const auto found = before.find(input->real); found != before.end())
    return trace_.constant(make_float(found->second));
  Value* number = as_variable(trace_.read_call(native_function<read_tally, 1>("item"), {input}));
  sources.insert(number->source);
  return number;
}

Value* Tallies::read(Tensor* tensor) {
  const auto found = tallies_.find(tensor);
  const Recording& recording = trace_.recording;
  if (found == tallies_.end() || found->second.writes == 0 || found->second.writes != tensor->writes ||
      recording.calls_foreign_code || recording.replaces_data) {
    return nullptr;
  }
  Tally& tally = found->second;
  if (tally.number == nullptr) tally.number = first_number(tensor);
  const bool is_wide = dtype_name(*tensor->meta) == "float64";
  for (const auto& [scales, number] : std::exchange(tally.changes, {})) {
    PyObject* function = is_wide ? accumulator_for<double>(scales) : accumulator_for<float>(scales);
    tally.number = fold(trace_, function, {{tally.number, number}});
  }
  return tally.number;
}

void Tallies::finish() {
  if (inputs_.empty() || has_failed) return;
  Values operands = inputs_;
  operands.insert(operands.begin(), trace_.integer(std::ssize(inputs_)));
  for (Value* written : trace_.recording.written_inputs) {
    if (std::ranges::count(inputs_, written) == 0) operands.push_back(written);
  }
  Value* are_apart = trace_.read_call(native_function<ask_if_apart, 1>("are_apart"), operands);
  has_failed = are_apart == nullptr || trace_.pin(are_apart) != Py_True;
}

}  // namespace torchtrace
