#include "trace/values/budget.h"

#include <algorithm>
#include <limits>

#include "python/objects.h"
#include "trace/values/breaks.h"

namespace torchtrace {
namespace {

constexpr long long kItemsPerInstruction = 3;
constexpr long long kBytesPerInstruction = 25;
constexpr long long kTicksBetweenSignalChecks = 4096;
constexpr long long kUnlimited = std::numeric_limits<long long>::max();

// A lower instruction limit leaves the allowances alone, so that it means just what it says.
long long allowance(long long instruction_limit, long long each) {
  return std::clamp(instruction_limit, Limits().instructions, kUnlimited / each) * each;
}

}  // namespace

Budget::Budget(const Limits& limits)
    : instruction_limit_(limits.instructions),
      instructions_left_(limits.instructions),
      items_left_(allowance(limits.instructions, kItemsPerInstruction)),
      bytes_left_(allowance(limits.instructions, kBytesPerInstruction)) {}

void Budget::lift() { instructions_left_ = items_left_ = bytes_left_ = kUnlimited; }

void Budget::stop() const {
  const auto millions = [&](long long each) {
    return std::to_string(allowance(instruction_limit_, each) / 1'000'000);
  };
  std::string cause = "instruction_limit (" + std::to_string(instruction_limit_) + ")";
  if (bytes_left_ < 0) {
    cause += ", by a trace that holds over " + millions(kBytesPerInstruction) + " MB";
  } else if (items_left_ < 0) {
    cause += ", by a trace that visits over " + millions(kItemsPerInstruction) + " million items";
  }
  graph_break(Reason::Limit, std::move(cause));
}

void Budget::check_signals() {
  until_signal_check_ = kTicksBetweenSignalChecks;
  check(PyErr_CheckSignals());
  check(Py_MakePendingCalls());
}

std::size_t footprint(PyObject* object) {
  const std::size_t fixed = Py_TYPE(object)->tp_basicsize;
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    PyLong_AsLongLongAndOverflow(object, &overflow);
    return fixed + (overflow == 0 ? 0 : PyLong_AsSize_t(call_python(attribute(object, "bit_length"))) / 8);
  }
  if (PyUnicode_Check(object)) return fixed + PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object);
  if (PyBytes_Check(object)) return fixed + PyBytes_GET_SIZE(object);
  if (PyAnySet_Check(object)) return fixed + PySet_GET_SIZE(object) * 3 * sizeof(setentry);
  return fixed;
}

}  // namespace torchtrace
