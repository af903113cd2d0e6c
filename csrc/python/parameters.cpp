#include "python/parameters.h"

#include <algorithm>
#include <numeric>

namespace torchtrace {

std::optional<ParameterMatch> match_parameters(PyCodeObject* code, std::span<const Ref> parameter_names,
                                               int positional_count, std::span<PyObject* const> keywords) {
  if (positional_count > code->co_argcount && (code->co_flags & CO_VARARGS) == 0) return std::nullopt;
  const int named_count = code->co_argcount + code->co_kwonlyargcount;
  ParameterMatch match;
  match.named.assign(named_count, ParameterMatch::kNotGiven);
  std::iota(match.named.begin(), match.named.begin() + std::min(positional_count, code->co_argcount), 0);

  const auto by_name = parameter_names.first(named_count).subspan(code->co_posonlyargcount);
  int argument = positional_count;
  for (PyObject* keyword : keywords) {
    const auto found = std::ranges::find_if(by_name, [&](const Ref& name) {
      return name.get() == keyword || PyUnicode_Compare(name, keyword) == 0;
    });
    if (found != by_name.end()) {
      int& slot = match.named[code->co_posonlyargcount + (found - by_name.begin())];
      if (slot != ParameterMatch::kNotGiven) return std::nullopt;
      slot = argument;
    } else if ((code->co_flags & CO_VARKEYWORDS) != 0) {
      match.extra_keywords.push_back(argument);
    } else {
      return std::nullopt;
    }
    ++argument;
  }
  return match;
}

}  // namespace torchtrace
