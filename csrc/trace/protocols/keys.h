// Keys whose __hash__ and __eq__ are the program's own. In a real set or tuple, a proxy stands for such a
// key, and traces __eq__ whenever CPython compares it.
#pragma once

#include "trace/protocols/protocols.h"

namespace torchtrace {

// Whether the real key is a proxy, or a tuple or frozenset with one inside.
bool has_proxy(PyObject* key);
// A set's order depends on its history, of which adding its items one by one may not be the equal.
bool keeps_order_when_refilled(PyObject* keys);

// Whether it is, or is a tuple with, the result of id().
bool has_address(Trace& trace, Value* key);

// Guards and the rewritten code hash the real key at other moments, so what its methods read must not change.
// `key` is the hash of the one entry of a dict that is meant, if it is just one.
constexpr Py_hash_t kWhole = -1;
void note_read(Trace& trace, const Value* container, Py_hash_t key = kWhole);
void check_write(const Trace& trace, const Value* container, Py_hash_t key = kWhole);

// Throws what ended the tracing of a proxy's __eq__, which could only pass through CPython as a failure.
void rethrow_from_proxy();

// Runs `search`, which may compare proxies.
template <typename Search>
auto comparing_keys(const Search& search) {
  try {
    return search();
  } catch (const PythonError&) {
    rethrow_from_proxy();
    throw;
  }
}

}  // namespace torchtrace
