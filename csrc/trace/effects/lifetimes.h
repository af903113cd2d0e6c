// Nothing counts references to traced values, yet a finalizer or a weak reference shows when an object dies.
#pragma once

#include <span>

#include "trace/trace.h"

namespace torchtrace {

// Those of a resumed frame's values that nothing else holds, and whose death the program could notice.
std::vector<PyObject*> find_mortals(std::span<PyObject* const> state);
// Whether one of them is a mortal for a reason that takes no search, which is cheap enough for each call.
bool has_plain_mortal(std::span<PyObject* const> state);

// Ends the trace once its frames have let go of a mortal, which then dies before the next instruction.
void check_mortals(Trace& trace);

// Break the graph before an outside object lets go of something that has a finalizer, which must run at once.
// Otherwise they note the place, in Updates::overwritten.
void check_replaced_item(Trace& trace, Dict* dict, Value* key);
void check_replaced_items(Trace& trace, Value* container);
void check_replaced_field(Trace& trace, Value* owner, PyObject* descriptor);

}  // namespace torchtrace
