// Binds the arguments of a call of an optimized function.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "bytecode/code.h"
#include "python/objects.h"
#include "python/parameters.h"

namespace torchtrace {

// A function and its parameters, as CPython would bind them.
class BoundCall {
 public:
  // False if the arguments don't fit.
  bool bind(PyObject* function, std::span<PyObject* const> args, PyObject* keywords) {
    const Code& code = decode(PyFunction_GET_CODE(function));
    const auto names = keywords != nullptr ? tuple_items(keywords) : std::span<PyObject* const>();
    const int positional_count = static_cast<int>(args.size() - names.size());
    values_.reserve(code.parameter_count() + 1);
    values_.push_back(function);
    if (names.empty() && positional_count == code.parameter_count() &&
        positional_count == code.object->co_argcount) {
      values_.insert(values_.end(), args.begin(), args.end());
      return true;
    }
    const auto match = match_parameters(code.object, code.local_names, positional_count, names);
    if (!match) return false;
    for (const int argument : match->named) {
      PyObject* value = argument != ParameterMatch::kNotGiven ? args[argument] : default_for(function, code);
      if (value == nullptr) return false;
      values_.push_back(value);
    }
    if (code.has_flag(CO_VARARGS)) {
      const int named = std::min(code.object->co_argcount, positional_count);
      values_.push_back(owned_.emplace_back(tuple_of(args.first(positional_count).subspan(named))));
    }
    if (code.has_flag(CO_VARKEYWORDS)) {
      values_.push_back(owned_.emplace_back(steal_or_throw(PyDict_New())));
      for (const int argument : match->extra_keywords)
        check(PyDict_SetItem(values_.back(), names[argument - positional_count], args[argument]));
    }
    return true;
  }

  std::span<PyObject* const> values() const { return values_; }

 private:
  // For the parameter that is next.
  PyObject* default_for(PyObject* function, const Code& code) {
    const Py_ssize_t parameter = std::ssize(values_) - 1;
    const Py_ssize_t from_end = code.object->co_argcount - parameter;
    PyObject* defaults =
        from_end > 0 ? PyFunction_GET_DEFAULTS(function) : PyFunction_GET_KW_DEFAULTS(function);
    if (defaults == nullptr || (from_end > 0 && from_end > PyTuple_GET_SIZE(defaults))) return nullptr;
    return owned_.emplace_back(Ref::create(from_end > 0
                                               ? tuple_items(defaults).last(from_end)[0]
                                               : PyDict_GetItem(defaults, code.local_names[parameter])));
  }

  std::vector<PyObject*> values_;
  std::vector<Ref> owned_;
};

}  // namespace torchtrace
