// Binds the arguments of a call of an optimized function.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "bytecode/code.h"
#include "python/argument_list.h"
#include "python/objects.h"
#include "python/parameters.h"

namespace torchtrace {

// A function and its parameters, as CPython would bind them.
class BoundCall {
 public:
  BoundCall(PyObject* function, const Code& code)
      : function_(function), code_(code), values_(code.parameter_count() + 1) {
    values_.add(function);
  }

  // False if the arguments don't fit.
  bool bind(std::span<PyObject* const> args, PyObject* keywords) {
    const auto names = keywords != nullptr ? tuple_items(keywords) : std::span<PyObject* const>();
    const int positional_count = static_cast<int>(args.size() - names.size());
    const int named_count = code_.object->co_argcount;
    std::vector<int> extra_keywords;
    if (names.empty() && code_.object->co_kwonlyargcount == 0 &&
        (code_.has_flag(CO_VARARGS) ? positional_count >= named_count : positional_count == named_count)) {
      values_.add(args.first(named_count));
    } else {
      auto match = match_parameters(code_.object, code_.local_names, positional_count, names);
      if (!match) return false;
      for (const int argument : match->named) {
        PyObject* value = argument != ParameterMatch::kNotGiven ? args[argument] : next_default();
        if (value == nullptr) return false;
        values_.add(value);
      }
      extra_keywords = std::move(match->extra_keywords);
    }
    if (code_.has_flag(CO_VARARGS)) {
      rest_ = tuple_of(args.first(positional_count).subspan(std::min(named_count, positional_count)));
      values_.add(rest_.get());
    }
    if (code_.has_flag(CO_VARKEYWORDS)) {
      other_keywords_ = steal_or_throw(PyDict_New());
      values_.add(other_keywords_.get());
      for (const int argument : extra_keywords)
        check(PyDict_SetItem(other_keywords_, names[argument - positional_count], args[argument]));
    }
    return true;
  }

  std::span<PyObject* const> values() const { return values_.items(); }

 private:
  PyObject* next_default() {
    const Py_ssize_t parameter = std::ssize(values()) - 1;
    const Py_ssize_t from_end = code_.object->co_argcount - parameter;
    PyObject* defaults =
        from_end > 0 ? PyFunction_GET_DEFAULTS(function_) : PyFunction_GET_KW_DEFAULTS(function_);
    if (defaults == nullptr || (from_end > 0 && from_end > PyTuple_GET_SIZE(defaults))) return nullptr;
    return defaults_.emplace_back(Ref::create(from_end > 0
                                                  ? tuple_items(defaults).last(from_end)[0]
                                                  : PyDict_GetItem(defaults, code_.local_names[parameter])));
  }

  PyObject* function_;
  const Code& code_;
  ArgumentList values_;
  std::vector<Ref> defaults_;
  Ref rest_;
  Ref other_keywords_;
};

}  // namespace torchtrace
