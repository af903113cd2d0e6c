// The borrowed arguments of one call. Unless they are many, they need no allocation.
#pragma once

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "python/ref.h"

namespace torchtrace {

class ArgumentList {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only what is added is read
  explicit ArgumentList(std::size_t capacity) : many_(capacity > kFew ? capacity : 0) {}
  ArgumentList(std::span<PyObject* const> first, std::span<PyObject* const> rest)
      : ArgumentList(first.size() + rest.size()) {
    add(first);
    add(rest);
  }
  ArgumentList(const ArgumentList&) = delete;
  ArgumentList& operator=(const ArgumentList&) = delete;

  void add(PyObject* item) { items_[size_++] = item; }
  void add(std::span<PyObject* const> items) {
    for (PyObject* item : items) add(item);
  }
  // Places for the caller to fill.
  std::span<PyObject*> extend(std::size_t count) {
    return {items_ + std::exchange(size_, size_ + count), count};
  }

  std::span<PyObject* const> items() const { return {items_, size_}; }

 private:
  static constexpr std::size_t kFew = 16;

  std::array<PyObject*, kFew> few_;
  std::vector<PyObject*> many_;
  PyObject** items_ = many_.empty() ? few_.data() : many_.data();
  std::size_t size_ = 0;
};

}  // namespace torchtrace
