// Python's object protocol over traced values. Instructions and builtins are both written in terms of these,
// so each rule of the language is stated once. All may throw GraphBreak and TracedException.
#pragma once

#include <optional>
#include <span>

#include "bytecode/instruction.h"
#include "trace/trace.h"

namespace torchtrace {

// classes.cpp

// What the MRO holds under an interned name, or null.
Value* type_attribute(Trace& trace, PyTypeObject* type, PyObject* name);
// The same, skipping the MRO up to and including `after`.
Value* type_attribute_after(Trace& trace, PyTypeObject* type, PyTypeObject* after, PyObject* name);
bool is_subtype(Trace& trace, PyTypeObject* type, PyTypeObject* base);
inline bool has_type(Trace& trace, Value* value, PyTypeObject* base) {
  return is_subtype(trace, type_of(value), base);
}
// Null if the value is not a class.
PyTypeObject* as_class(Value* value);
bool is_instance(Trace& trace, Value* value, Value* classes);
bool is_subclass(Trace& trace, Value* derived, Value* classes);
// base.__new__(type, *args), for a base written in C.
Value* allocate(Trace& trace, PyTypeObject* base, PyTypeObject* type, const Args& args);
// A new object of a C type, which the rewritten code can make with function(*args).
template <typename T = Object>
Value* make_object(Trace& trace, PyTypeObject* type, PyObject* function, Args args) {
  Value* object = trace.make<T>(type);
  object->attributes().recipe = {Ref::create(function), std::move(args)};
  return object;
}
Value* make_super(Trace& trace, Value* start, Value* self);

// attributes.cpp. Names are interned.

Value* get_attr(Trace& trace, Value* owner, PyObject* name);
// Null instead of an AttributeError.
Value* find_attr(Trace& trace, Value* owner, PyObject* name);
// A null value deletes.
void set_attr(Trace& trace, Value* owner, PyObject* name, Value* value);
// What a descriptor gives for an instance, or for the class itself if `instance` is null.
Value* bind(Trace& trace, Value* descriptor, Value* instance, PyTypeObject* type);
Value* make_method(Trace& trace, Value* function, Value* self);
// The interned name that a string value holds.
PyObject* name_from(Trace& trace, Value* string);

// fields.cpp: an object's own storage. Null stands for unset.

Dict* instance_dict(Trace& trace, Value* owner);
Value* get_field(Trace& trace, Value* owner, PyObject* name);
void set_field(Trace& trace, Value* owner, PyObject* name, Value* value);
// The same through a member or getset descriptor that the program found, which may be one that we don't
// model.
Value* read_descriptor(Trace& trace, Value* owner, PyObject* descriptor);
void write_descriptor(Trace& trace, Value* owner, PyObject* descriptor, Value* value);
Value* make_cell(Trace& trace, Value* contents);
Value* make_slice(Trace& trace, Value* start, Value* stop, Value* step);

// calls.cpp

// `is_direct` says that the running instruction does nothing with the result but push it.
Value* call(Trace& trace, Value* callee, const Args& args, bool is_direct = false);
// Calls a special method, looked up on the type. Null if there is none.
Value* call_special(Trace& trace, Value* self, PyObject* name, const Values& args = {});
// A frame for a Python function, with its free variables in place and nothing else bound.
Frame* frame_for(Trace& trace, Value* function);
std::vector<std::pair<PyObject*, Value*>> keywords_from(Trace& trace, Dict* dict);
// Calls one of torchtrace._tracing.standins.protocols.
Value* call_stand_in(Trace& trace, const char* name, Values args);

// operators.cpp

bool is_true(Trace& trace, Value* value);
bool is_same(Trace& trace, Value* left, Value* right);
Value* unary_op(Trace& trace, UnaryOperator op, Value* operand);
// `op` is a BinaryOperator, with kInPlace added for `+=` and its like.
Value* binary_op(Trace& trace, int op, Value* left, Value* right);
Value* compare(Trace& trace, int op, Value* left, Value* right);
bool contains(Trace& trace, Value* container, Value* item);
Value* get_item(Trace& trace, Value* container, Value* key);
// A null value deletes.
void set_item(Trace& trace, Value* container, Value* key, Value* value);
Value* length(Trace& trace, Value* value);
// operator.index(value), guarded.
Py_ssize_t index_from(Trace& trace, Value* value);
Value* not_implemented(Trace& trace);

// text.cpp

// `conversion` is 's', 'r' or 'a'.
Value* to_text(Trace& trace, Value* value, int conversion);
Value* format(Trace& trace, Value* value, Value* spec);

// iteration.cpp

Value* get_iter(Trace& trace, Value* iterable);
// Null when it is exhausted.
Value* next(Trace& trace, Value* iterator);
Values collect(Trace& trace, Value* iterable);
Iterator* make_iterator(Trace& trace, Value* container, Iterator::Over over);

// generators.cpp

struct Resumption {
  Value* value;
  bool has_returned;
};
// What it yielded. If it has returned, this raises StopIteration.
Value* yielded_or_stop(Trace& trace, const Resumption& outcome);
Resumption send(Trace& trace, Generator* generator, Value* value);
Resumption throw_into(Trace& trace, Generator* generator, Value* exception);
// One turn of a `yield from`, with either a value or an exception for the inner iterator.
Resumption delegate(Trace& trace, Value* iterator, Value* value, Value* exception);

// CPython closes a generator when it is dropped, at a moment that a trace can't know. This finds any for
// which that would do something, such as run a `finally` block, and notes it as Trace::unfinished_generator.
void drop_generators(Trace& trace);

// exceptions.cpp

// Gives an exception the context and traceback that raising does.
void mark_raised(Trace& trace, Value* exception, Value* context);
[[noreturn]] void raise(Trace& trace, Value* exception);
[[noreturn]] void raise(Trace& trace, PyObject* type, Values args);
[[noreturn]] void raise(Trace& trace, PyObject* type, const std::string& message);
// Raises in the traced program what a real call raised.
[[noreturn]] void raise(Trace& trace, const PythonError& error);
// An exception from what `raise` was given: an instance or a class.
Value* to_exception(Trace& trace, Value* value);
bool is_exception(Trace& trace, Value* exception, PyObject* type);
// The test of an `except` clause.
bool matches_exception(Trace& trace, Value* exception, Value* classes);
void set_cause(Trace& trace, Value* exception, Value* cause);
// sys.exception()
Value* handled_exception(Trace& trace);

// constants.cpp

// Opens a level of recursion that the program's data controls: it may be too deep, or branch without end.
void descend(Trace& trace);
// A real copy of a value made of constants and built-in containers, guarded; otherwise null.
Ref to_plain(Trace& trace, Value* value);
// The inverse, for the result of a real call.
Value* from_plain(Trace& trace, PyObject* object);
// Calls a pure function for real. Null if the arguments are not plain.
Value* try_fold(Trace& trace, PyObject* function, const Args& args);
Value* fold(Trace& trace, PyObject* function, const Args& args);
// A constant that changes from call to call and has not been pinned.
bool is_variable(Value* value);
Value* as_variable(Value* unread);
bool is_enum_member(Value* value);
inline bool is_address(Value* value) { return as<Address>(value) != nullptr; }
inline bool is_address_of_constant(Value* value) {
  return is_address(value) && as<Address>(value)->target()->kind == Value::Kind::Constant;
}

// A value that guards can compute: this one, or the twin of a new tuple, list or id() of such. Otherwise
// null.
Value* with_source(Trace& trace, Value* value);

// keys.cpp

// A real object that is no other resolved value's: the outside object itself, or a token for a new one.
PyObject* identity_of(Value* value);
Key key_for(Trace& trace, Value* value);
Value* value_of_key(Trace& trace, PyObject* key);

// containers.cpp

const Values& items_of(Trace& trace, Tuple* tuple);
const Values& items_of(Trace& trace, List* list);
// Of a tuple or a list.
const Values& items_of(Trace& trace, Value* sequence);
Values& writable_items(Trace& trace, List* list);
void append(Trace& trace, List* list, Value* item);

Dict* make_dict(Trace& trace, PyTypeObject* type = &PyDict_Type);
// Null if the key is absent.
Value* dict_get(Trace& trace, Dict* dict, Value* key);
// A null value removes.
void dict_set(Trace& trace, Dict* dict, Value* key, Value* value);
// The same, leaving it to the caller to record the effect.
void dict_store(Trace& trace, Dict* dict, Value* key, Value* value);
Py_ssize_t dict_size(Trace& trace, Dict* dict);
void load(Trace& trace, Dict* dict);
std::vector<Dict::Entry> entries_of(Trace& trace, Dict* dict);

Set* make_set(Trace& trace, const Values& items, PyTypeObject* type = &PySet_Type);
// The real set of its keys.
PyObject* keys_of(Trace& trace, Set* set);
Values items_of(Trace& trace, Set* set);

}  // namespace torchtrace
