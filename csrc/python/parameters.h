// Python's rules for matching a call's arguments to a function's parameters.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "python/ref.h"

namespace torchtrace {

// Arguments are numbered positional ones first, then keywords.
struct ParameterMatch {
  static constexpr int kNotGiven = -1;
  std::vector<int> named;           // the argument of each positional and keyword-only parameter
  std::vector<int> extra_keywords;  // for **kwargs; positional arguments past co_argcount are for *args
};

// Nothing if there are too many arguments, or one is unknown or given twice. Defaults are the caller's job.
std::optional<ParameterMatch> match_parameters(PyCodeObject* code, std::span<const Ref> parameter_names,
                                               int positional_count, std::span<PyObject* const> keywords);

}  // namespace torchtrace
