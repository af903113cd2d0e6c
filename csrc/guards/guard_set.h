// The conditions under which a trace's result may be used again.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "guards/source.h"
#include "torch/tensors.h"

namespace torchtrace {

// A source, and what must be true of its value. Unless it is expected to be absent, it must have one.
struct Guard {
  Source source;
  bool is_absent = false;
  SourceId same_as = kNoSource;  // an earlier source
  Py_ssize_t length = -1;
  PyTypeObject* type = nullptr;
  PyObject* identity = nullptr;
  Ref constant{};
  std::unique_ptr<TensorPattern> tensor{};

  bool accepts(PyObject* value, std::span<const Ref> earlier) const;
};

// Guards are checked in order, so a source is only fetched from a base whose type has been checked.
class GuardSet {
 public:
  SourceId add(Source source);
  Guard& operator[](SourceId id) { return guards_[id]; }
  const Guard& operator[](SourceId id) const { return guards_[id]; }
  int size() const { return static_cast<int>(guards_.size()); }

  // Makes it safe for a guard to point to `object`. It is held weakly where Python allows, so that guards
  // keep no model alive; once it is gone, the guards never hold again.
  void watch(PyObject* object);
  bool is_stale() const;
  // Appends the references that it owns.
  void list_references(std::vector<const Ref*>& into) const;

  // On success, `values` has the value of each source.
  bool holds(std::span<PyObject* const> arguments, const Modes& modes, std::vector<Ref>& values) const;
  bool are_distinct(std::span<const Ref> values) const;

  Modes modes;
  // No two of `distinct` are one object, and none of them is one of `bystanders`.
  std::vector<SourceId> distinct;
  std::vector<SourceId> bystanders;
  // How the user would spell a source that has no base, as in "L['x']".
  std::unordered_map<SourceId, std::string> labels;
  // The line that a guard on a size is for, as in "model.py:12".
  std::unordered_map<SourceId, std::string> causes;

 private:
  std::vector<Guard> guards_;
  std::vector<Ref> weak_references_;
  std::unordered_map<PyObject*, Ref> watched_;  // the Ref is null for what is held weakly
};

}  // namespace torchtrace
