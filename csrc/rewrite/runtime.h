// The functions that rewritten code calls. They go around whatever a class overrides, since the trace has run
// that.
#pragma once

#include "torch/tensors.h"

namespace torchtrace::runtime {

PyObject* fill_dict();        // (dict, key, value, key, value, ...)
PyObject* fill_attributes();  // (object, name, value, name, value, ...)
PyObject* replace_items();    // (list or deque, start, count, *items)
PyObject* append_items();     // (list or deque, *items)
PyObject* raise_only_item();  // ([exception])
PyObject* advanced();         // (iterable, count) is an iterator that has yielded that many items
PyObject* set_handled();      // (exception or None)
PyObject* raise_interrupt();  // (): the one that came during the graph, if any
PyObject* with_extras();      // (result, outputs, count) appends the graph's outputs past the first `count`

// The function, but if it raises the thread is given these modes.
Ref restoring(const Modes& modes, PyObject* function);
// Stands for the graph in rewritten code: it returns `outputs`, whatever it is given.
Ref returning(PyObject* outputs);

// A callable of one argument that runs a CodeWriter's code without the hook taking it for the user's.
Ref callable_for(PyObject* code, PyObject* globals);

}  // namespace torchtrace::runtime
