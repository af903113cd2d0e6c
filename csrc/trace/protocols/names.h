// Globals, builtins and imports, and the names by which the user knows a frame's inputs.
#pragma once

#include "trace/protocols/protocols.h"

namespace torchtrace {

Dict* named_globals(Trace& trace, PyObject* globals);
// Those of the current frame.
Dict* globals_of(Trace& trace);
Value* load_global(Trace& trace, PyObject* name);
// A null value deletes.
void store_global(Trace& trace, PyObject* name, Value* value);

Value* import_module(Trace& trace, PyObject* name, Value* level, Value* names);
Value* import_from(Trace& trace, Value* module, PyObject* name);

// Calls an outside value L['name'] in guards and placeholders, unless it has a name already.
void name_local(Trace& trace, Value* value, PyObject* name);

}  // namespace torchtrace
