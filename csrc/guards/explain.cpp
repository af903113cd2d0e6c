#include "guards/explain.h"

#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "python/objects.h"

namespace torchtrace {
namespace {

using Kind = Source::Kind;

// Names a value without running the user's __repr__.
std::string brief(PyObject* object) {
  constexpr std::size_t kLongest = 80;
  if (object == nullptr) return "absent";
  PyTypeObject* type = Py_TYPE(object);
  if (PyType_Check(object)) return type_name(as_type(object));
  if (PyFunction_Check(object) || PyCFunction_Check(object) || PyModule_Check(object) ||
      Py_IS_TYPE(object, &PyWrapperDescr_Type)) {
    if (const Ref name = optional_attribute(object, "__name__")) return str_of(name);
  }
  if (PyCode_Check(object)) return "<code of " + str_of(attribute(object, "co_qualname")) + ">";
  const bool holds_others = PyType_IS_GC(type) && !Py_IS_TYPE(object, &PyMethodDescr_Type);
  if (holds_others || PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0) return "<" + type_name(type) + ">";
  const std::string text = repr_of(object);
  return text.size() <= kLongest ? text : text.substr(0, kLongest).append("...");
}

// nn.Module keeps some attributes in dicts of its own; users know them as plain attributes.
bool holds_attributes(const GuardSet& guards, const Source& dict) {
  if (dict.kind != Kind::DictItem || guards[dict.base].source.kind != Kind::InstanceDict) return false;
  return dict.object == "_modules"_py || dict.object == "_parameters"_py || dict.object == "_buffers"_py;
}

class Namer {
 public:
  explicit Namer(const GuardSet& guards, std::span<const std::string> arguments = {})
      : guards_(guards), arguments_(arguments), is_stale_(guards.is_stale()) {}

  std::string object(PyObject* watched) const { return is_stale_ ? "<an earlier object>" : brief(watched); }

  std::string name(SourceId id, int depth = 0) const {
    constexpr int kDeepest = 40;  // computed sources can chain without bound
    if (const Source& own = guards_[id].source;
        own.kind == Kind::Argument && own.index < std::ssize(arguments_) && arguments_[own.index] != "-")
      return arguments_[own.index];
    if (const auto label = guards_.labels.find(id); label != guards_.labels.end()) return label->second;
    if (depth > kDeepest) return "...";
    const Source& source = guards_[id].source;
    const auto base = [&] { return name(source.base, depth + 1); };
    switch (source.kind) {
      case Kind::Argument: return "argument " + std::to_string(source.index);
      case Kind::Known: return object(source.object);
      case Kind::HandledException: return "sys.exception()";
      case Kind::InstanceDict: return base() + ".__dict__";
      case Kind::TypeAttribute: return base() + "." + str_of(source.object);
      case Kind::Field: return base() + "." + str_of(PyDescr_NAME(source.object));
      case Kind::DictItem: return item_name(guards_[id], depth);
      case Kind::SequenceItem: return base() + "[" + std::to_string(source.index) + "]";
      case Kind::Elements: return "tuple(" + base() + ")";
      case Kind::Upcoming:
        return "upcoming(" + name(guards_[source.base].source.operands[0], depth + 1) + ")[" +
               std::to_string(source.index) + "]";
      case Kind::TensorSize: return dimension_name(base(), "size", source.index);
      case Kind::TensorStride: return dimension_name(base(), "stride", source.index);
      case Kind::Call:
        if (tested(id) != id) return name(tested(id), depth + 1);
        if (sign_of(source) == nullptr) return base() + "(" + operand_names(source, depth) + ")";
        return operand_name(source, 0, depth) + " " + sign_of(source) + " " + operand_name(source, 1, depth);
    }
    return {};
  }

  std::string equation(SourceId id) const {
    const Guard& guard = guards_[id];
    if (sign_of(guards_[tested(id)].source) == nullptr) return name(id) + " == " + brief(guard.constant);
    return guard.constant.get() == Py_True ? name(id) : "(" + name(id) + ") == " + brief(guard.constant);
  }

  std::string cause(SourceId id) const {
    const auto found = guards_.causes.find(id);
    return found != guards_.causes.end() ? " (for " + found->second + ")" : "";
  }

 private:
  static constexpr int kCallWeight = 8;  // operands fan out, so calls may nest less deeply than paths

  // The comparison whose truth a branch asks for, or else the source itself.
  SourceId tested(SourceId id) const {
    const Source& source = guards_[id].source;
    const bool is_truth = source.kind == Kind::Call && source.operands.size() == 1 &&
                          guards_[source.base].source.object == as_object(&PyBool_Type);
    return is_truth && guards_[source.operands[0]].type == &PyBool_Type ? source.operands[0] : id;
  }

  // Null unless the source applies one of Python's binary operators.
  const char* sign_of(const Source& source) const {
    static constexpr std::pair<std::string_view, const char*> kSigns[] = {
        {"add", "+"}, {"sub", "-"}, {"mul", "*"}, {"floordiv", "//"}, {"mod", "%"}, {"eq", "=="},
        {"ne", "!="}, {"lt", "<"},  {"le", "<="}, {"gt", ">"},        {"ge", ">="}};
    if (source.kind != Kind::Call || source.operands.size() != 2 || is_stale_) return nullptr;
    const Source& function = guards_[source.base].source;
    if (function.kind != Kind::Known || !PyCFunction_Check(function.object) ||
        PyCFunction_GET_SELF(function.object) != global<"_operator">()) {
      return nullptr;
    }
    const auto* found =
        std::ranges::find(kSigns, brief(function.object), [](const auto& row) { return row.first; });
    return found != std::end(kSigns) ? found->second : nullptr;
  }

  std::string operand_name(const Source& source, int position, int depth) const {
    const std::string text = name(source.operands[position], depth + kCallWeight);
    return sign_of(guards_[source.operands[position]].source) != nullptr ? "(" + text + ")" : text;
  }

  std::string operand_names(const Source& source, int depth) const {
    std::string names;
    for (const SourceId operand : source.operands) {
      names += (names.empty() ? "" : ", ") + name(operand, depth + kCallWeight);
    }
    return names;
  }

  std::string item_name(const Guard& guard, int depth) const {
    const Source& item = guard.source;
    if (item.object == nullptr) return name(item.base, depth + 1) + "[" + operand_names(item, depth) + "]";
    const Source& dict = guards_[item.base].source;
    if (PyUnicode_Check(item.object)) {
      if (dict.kind == Kind::InstanceDict) return name(dict.base, depth + 1) + "." + str_of(item.object);
      if (holds_attributes(guards_, dict) && !guard.is_absent) {
        return name(guards_[dict.base].source.base, depth + 1) + "." + str_of(item.object);
      }
    }
    return name(item.base, depth + 1) + "[" + repr_of(item.object) + "]";
  }

  const GuardSet& guards_;
  std::span<const std::string> arguments_;
  bool is_stale_;
};

std::vector<std::string> changed_dimensions(const std::string& name, const TensorMeta& earlier,
                                            const TensorMeta& meta) {
  std::vector<std::string> names;
  if (earlier.rank() != meta.rank()) return names;
  const Openings changes = changes_between(earlier, meta);
  for (int dim = 0; dim < meta.rank(); ++dim) {
    if (changes.sizes[dim]) names.push_back(dimension_name(name, "size", dim));
    if (changes.strides[dim]) names.push_back(dimension_name(name, "stride", dim));
  }
  return names;
}

Difference difference(const Namer& namer, SourceId id, const Guard& guard, PyObject* value) {
  const std::string name = namer.name(id);
  if (guard.is_absent || value == nullptr)
    return {name, guard.is_absent ? "absent" : "present", brief(value)};
  if (guard.type != nullptr && Py_TYPE(value) != guard.type) {
    return {"type(" + name + ")", type_name(guard.type), type_name(Py_TYPE(value))};
  }
  if (guard.identity != nullptr) return {name, brief(guard.identity), "another object, " + brief(value)};
  if (guard.constant) return {name + namer.cause(id), brief(guard.constant), brief(value), {name}};
  if (guard.tensor && !matches(value, *guard.tensor)) {
    const auto meta = describe(value);
    if (!meta) return {name, to_string(*guard.tensor), "a tensor of another layout"};
    return {name, to_string(*guard.tensor), to_string(*meta),
            changed_dimensions(name, guard.tensor->meta, *meta)};
  }
  if (guard.length >= 0 && length_of(value) != guard.length) {
    return {"len(" + name + ")", std::to_string(guard.length), std::to_string(length_of(value))};
  }
  return {name, "the same object as " + namer.name(guard.same_as), "another object"};
}

}  // namespace

std::string source_name(const GuardSet& guards, SourceId id, std::span<const std::string> arguments) {
  return Namer(guards, arguments).name(id);
}

std::vector<std::string> conditions(const GuardSet& guards) {
  const Namer namer(guards);
  std::vector<std::string> lines = {"modes: " + to_string(guards.modes)};
  for (SourceId id = 0; id < guards.size(); ++id) {
    const Guard& guard = guards[id];
    if (guard.source.kind == Kind::Known) continue;
    const std::string name = namer.name(id);
    if (guard.is_absent) lines.push_back(name + " is absent");
    if (guard.identity != nullptr) lines.push_back(name + " is " + namer.object(guard.identity));
    if (guard.same_as != kNoSource) lines.push_back(name + " is " + namer.name(guard.same_as));
    if (guard.tensor) lines.push_back(name + " is a tensor " + to_string(*guard.tensor));
    if (guard.length >= 0) lines.push_back("len(" + name + ") == " + std::to_string(guard.length));
    if (guard.constant) {
      lines.push_back(namer.equation(id) + namer.cause(id));
    } else if (guard.type != nullptr && guard.source.kind != Kind::InstanceDict) {
      lines.push_back("type(" + name + ") is " + namer.object(as_object(guard.type)));
    }
  }
  for (const SourceId id : guards.distinct) {
    if (guards.distinct.size() + guards.bystanders.size() > 1)
      lines.push_back(namer.name(id) + " has no other name");
  }
  return lines;
}

std::vector<Difference> differences(const GuardSet& guards, std::span<PyObject* const> arguments,
                                    const Modes& modes) {
  if (guards.is_stale()) return {{"a class or function that the trace used", "alive", "freed"}};
  const Namer namer(guards);
  std::vector<Difference> found;
  if (modes != guards.modes) found.push_back({"modes", to_string(guards.modes), to_string(modes)});

  std::vector<Ref> values;  // null where nothing can be fetched from a source
  const auto is_missing = [&](SourceId id) { return id != kNoSource && !values[id]; };
  for (SourceId id = 0; id < guards.size(); ++id) {
    const Guard& guard = guards[id];
    Ref value;
    if (!is_missing(guard.source.base) && !is_missing(guard.same_as) &&
        std::ranges::none_of(guard.source.operands, is_missing)) {
      value = fetch(guard.source, values, arguments);
      if (!guard.accepts(value, values)) {
        found.push_back(difference(namer, id, guard, value));
        if (value && (Py_TYPE(value.get()) != guard.type || guard.tensor)) value = Ref();
      }
    }
    values.push_back(std::move(value));
  }
  if (found.empty() && !guards.are_distinct(values)) found.push_back({"two objects", "distinct", "the same"});
  return found;
}

}  // namespace torchtrace
