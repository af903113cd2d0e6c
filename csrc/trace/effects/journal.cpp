#include "trace/effects/journal.h"

#include "python/introspection.h"

namespace torchtrace {
namespace {

// Null unless it is the only object that is equal to it, on every call.
PyObject* interned_key_of(const Effect& effect) {
  const Value* key = stores_item(effect) ? resolve(effect.call.args.positional[1]) : nullptr;
  const bool is_name = key != nullptr && key->is_pinned && PyUnicode_CheckExact(key->real.get()) &&
                       PyUnicode_CHECK_INTERNED(key->real.get()) != 0;
  return is_name ? key->real.get() : nullptr;
}

}  // namespace

bool stores_item(const Effect& effect) {
  const PyObject* function = effect.call.function;
  return (function == find_in_mro(&PyDict_Type, "__setitem__"_py) ||
          function == find_in_mro(&PyODict_Type, "__setitem__"_py)) &&
         as<Constant>(effect.call.args.positional[1]) != nullptr;
}

// The last value goes into the first store, which decides the key's place in the dict.
void merge_repeated_stores(std::vector<Effect>& effects) {
  std::vector<Effect> merged;
  std::map<std::pair<const Value*, const PyObject*>, std::size_t> first_stores;
  for (Effect& effect : effects) {
    if (const PyObject* key = interned_key_of(effect)) {
      const Values& args = effect.call.args.positional;
      const auto [first, is_new] = first_stores.try_emplace({resolve(args[0]), key}, merged.size());
      if (!is_new) {
        merged[first->second].call.args.positional[2] = args[2];
        continue;
      }
    } else {
      first_stores.clear();
    }
    merged.push_back(std::move(effect));
  }
  effects = std::move(merged);
}

}  // namespace torchtrace
