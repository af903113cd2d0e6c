#include "fx/spelling.h"

#include <algorithm>
#include <cmath>

#include "python/objects.h"

namespace torchtrace {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

std::string as_identifier(std::string_view text) {
  std::string name(text);
  std::ranges::replace_if(name, [](char c) { return !is_letter(c) && !is_digit(c); }, '_');
  if (name.empty() || is_digit(name.front())) name.insert(name.begin(), '_');
  return name;
}

// Python refuses to print or parse a very long integer; every limit that can be set allows these.
bool is_short_integer(PyObject* integer) {
  constexpr long kMaxBits = 2000;
  int overflow = 0;
  PyLong_AsLongLongAndOverflow(integer, &overflow);
  return overflow == 0 || PyLong_AsLong(call_python(attribute(integer, "bit_length"))) <= kMaxBits;
}

// A complex repr is arithmetic, which loses the signs of zeros, and there is no `nanj` or `infj`.
bool survives_repr(Py_complex value) {
  if (!std::isfinite(value.real) || !std::isfinite(value.imag)) return false;
  if (value.real == 0) return !std::signbit(value.real) && !std::signbit(value.imag);
  return value.imag != 0 || !std::signbit(value.imag);
}

// FX marks lines of its source with a comment, and then drops every line that looks like one.
bool looks_like_marker(PyObject* text) { return repr_of(text).find("# COUNTER") != std::string::npos; }

}  // namespace

std::string Identifiers::take(std::string_view wish) {
  std::string base = as_identifier(wish);
  const auto [entry, is_new] = last_suffix_.try_emplace(base, 0);
  if (is_new && check(PySet_Contains(reserved_, make_str(base))) == 0 && taken_.insert(base).second)
    return base;
  while (true) {
    std::string name = base + "_" + std::to_string(++entry->second);
    if (taken_.insert(name).second) return name;
  }
}

bool is_literal(PyObject* constant, PyObject* torch_types) {
  const auto literal = [&](PyObject* part) { return is_literal(part, torch_types); };
  if (constant == Py_None || constant == Py_Ellipsis || PyBool_Check(constant)) return true;
  if (PyLong_CheckExact(constant)) return is_short_integer(constant);
  if (PyFloat_CheckExact(constant)) {
    const double value = PyFloat_AS_DOUBLE(constant);
    return !std::isnan(value) || !std::signbit(value);
  }
  if (PyTuple_CheckExact(constant)) return std::ranges::all_of(tuple_items(constant), literal);
  if (PySlice_Check(constant) || PyRange_Check(constant)) {
    return literal(attribute(constant, "start")) && literal(attribute(constant, "stop")) &&
           literal(attribute(constant, "step"));
  }
  if (PyUnicode_CheckExact(constant) || PyBytes_CheckExact(constant)) return !looks_like_marker(constant);
  if (PyComplex_CheckExact(constant)) return survives_repr(PyComplex_AsCComplex(constant));
  return check(PySet_Contains(torch_types, as_object(Py_TYPE(constant)))) != 0;
}

bool is_number(PyObject* constant) {
  return PyLong_CheckExact(constant) || PyFloat_CheckExact(constant) || PyComplex_CheckExact(constant);
}

bool starts_with_minus(PyObject* constant) {
  return is_number(constant) && repr_of(constant).starts_with('-');
}

}  // namespace torchtrace
