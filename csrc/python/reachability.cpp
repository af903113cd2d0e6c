// The collector's own method, on the objects that the holdings lead to: whatever has more references than
// were found among them is held from outside, and so is all that it leads to.
#include "python/reachability.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace torchtrace {
namespace {

// Bounds the time and memory of a search that a backend's closure leads into the user's data.
constexpr std::size_t kMostObjects = 500'000;

template <typename Visit>
void for_each_referent(PyObject* object, Visit visit) {
  if (PyCode_Check(object)) return visit(reinterpret_cast<PyCodeObject*>(object)->co_consts);
  const auto forward = [](PyObject* referent, void* visitor) {
    (*static_cast<Visit*>(visitor))(referent);
    return 0;
  };
  Py_TYPE(object)->tp_traverse(object, forward, &visit);
}

class Census {
 public:
  explicit Census(std::span<const Holding> holdings) {
    exclude_imported_modules();
    std::unordered_set<const Ref*> counted;
    for (const Holding& holding : holdings) {
      for (const Ref* reference : holding.references) {
        if (counted.insert(reference).second) count_reference_to(*reference);
      }
    }
    // Breadth first, since the way back to a key tends to be short.
    for (std::size_t next = 0; next < found_.size(); ++next)  // NOLINT(modernize-loop-convert): it grows
      for_each_referent(found_[next], [&](PyObject* referent) { count_reference_to(referent); });
    for (PyObject* object : found_) {
      if (records_.at(object).unexplained != 0) mark_reachable(object);
    }
  }

  bool is_reachable(PyObject* object) const {
    const auto record = records_.find(object);
    return record == records_.end() || record->second.is_reachable;
  }

  void mark_reachable(PyObject* root) {
    const auto mark = [&](PyObject* object) {
      const auto record = records_.find(object);
      if (record != records_.end() && !std::exchange(record->second.is_reachable, true))
        pending_.push_back(object);
    };
    for (mark(root); !pending_.empty();) {
      PyObject* object = pending_.back();
      pending_.pop_back();
      for_each_referent(object, mark);
    }
  }

 private:
  struct Record {
    Py_ssize_t unexplained = 0;  // references to it that have not been found
    bool is_reachable = false;
  };

  // They are alive, and lead to the whole heap.
  void exclude_imported_modules() {
    PyObject* module = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(PyImport_GetModuleDict(), &at, nullptr, &module) != 0;) {
      records_[module].is_reachable = true;
      if (PyModule_Check(module)) records_[PyModule_GetDict(module)].is_reachable = true;
    }
  }

  void count_reference_to(PyObject* object) {
    if (object == nullptr || (PyObject_IS_GC(object) == 0 && !PyCode_Check(object))) return;
    if (const auto record = records_.find(object); record != records_.end()) {
      --record->second.unexplained;
    } else if (found_.size() < kMostObjects) {
      records_[object].unexplained = Py_REFCNT(object) - 1;
      found_.push_back(object);
    }
  }

  std::unordered_map<PyObject*, Record> records_;
  std::vector<PyObject*> found_;
  std::vector<PyObject*> pending_;
};

}  // namespace

std::vector<bool> find_wanted(std::span<const Holding> holdings) {
  Census census(holdings);
  const auto is_reachable = [&](PyObject* key) { return census.is_reachable(key); };
  std::vector<bool> wanted(holdings.size());
  // What one holding keeps alive may be the key of another.
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (std::size_t index = 0; index < holdings.size(); ++index) {
      if (wanted[index] || !std::ranges::all_of(holdings[index].keys, is_reachable)) continue;
      for (const Ref* reference : holdings[index].references) census.mark_reachable(*reference);
      wanted[index] = has_grown = true;
    }
  }
  return wanted;
}

}  // namespace torchtrace
