// Dicts and lists for handing data to Python.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <utility>
#include <vector>

#include "python/objects.h"

namespace torchtrace {

// A null item becomes None.
inline Ref dict_with(std::initializer_list<std::pair<const char*, Ref>> items) {
  Ref dict = steal_or_throw(PyDict_New());
  for (const auto& [key, value] : items) check(PyDict_SetItemString(dict, key, value ? value : none()));
  return dict;
}

Ref list_of(const auto& items, const auto& convert) {
  std::vector<Ref> converted(items.size());
  std::ranges::transform(items, converted.begin(), convert);
  return make_list(converted);
}

}  // namespace torchtrace
