#include "trace/effects/lifetimes.h"

#include <algorithm>

#include "python/introspection.h"
#include "python/native_function.h"
#include "torch/leaves.h"
#include "trace/builtins/builtin.h"

namespace torchtrace {
namespace {

constexpr int kSearchDepth = 3;

bool is_death_noticed(PyObject* object, int depth) {
  if (Py_TYPE(object)->tp_finalize != nullptr || first_weak_reference(object) != nullptr) {
    return true;
  }
  return depth > 0 && std::ranges::any_of(referents(object), [&](PyObject* part) {
           return Py_REFCNT(part) == 1 && is_death_noticed(part, depth - 1);
         });
}

bool refers_to(PyObject* holder, PyObject* target, int depth) {
  if (holder == target) return true;
  if (depth == 0 || PyType_Check(holder) || PyModule_Check(holder) || PyFunction_Check(holder)) return false;
  return std::ranges::any_of(referents(holder),
                             [&](PyObject* part) { return refers_to(part, target, depth - 1); });
}

bool is_in_a_frame(const Trace& trace, PyObject* object) {
  const auto is_it = [&](const Value* value) { return value != nullptr && value->real.get() == object; };
  for (const Frame* frame = trace.frame; frame != nullptr; frame = frame->caller) {
    if (std::ranges::any_of(frame->locals, is_it) || std::ranges::any_of(frame->stack, is_it)) return true;
  }
  return false;
}

// A resumed frame may be all that holds the target, and did not know it for a mortal when it began.
Value* trace_new_reference(const Invocation& call) {
  const bool may_die = call.trace.is_resumed && as_class(call[0]) == nullptr;
  return may_die || !resolve(call[0])->is_outside() ? nullptr : trace_reading(call);
}

Value* trace_dereference(const Invocation& call) {
  Value* target = trace_reading(call);
  if (target == nullptr || target->real.get() == Py_None || !call.trace.settings.may_break) return target;
  for (const auto& value : call.trace.values()) {
    if (value->is_written && refers_to(value->real, target->real, kSearchDepth))
      graph_break(Reason::UnknownCall, "a weak reference to an object that may have been let go");
  }
  return target;
}

// Its compilers note the tensors that they have seen, which is nothing to the program.
bool is_pytorchs(PyObject* callback) {
  PyObject* module = PyFunction_Check(callback) ? PyFunction_GET_MODULE(callback) : nullptr;
  return module != nullptr && str_of(module).starts_with("torch.");
}

// Whether its death would run code: its own, a weak reference's, or that of something which only it holds.
bool runs_code_at_death(PyObject* object, int depth) {
  if (PyType_Check(object) || PyModule_Check(object) || is_constant_type(Py_TYPE(object))) return false;
  if (Py_TYPE(object)->tp_finalize != nullptr) return true;
  for (auto* reference = first_weak_reference(object); reference != nullptr; reference = reference->wr_next) {
    if (reference->wr_callback != nullptr && !is_pytorchs(reference->wr_callback)) return true;
  }
  return depth > 0 && std::ranges::any_of(referents(object), [&](PyObject* part) {
           return Py_REFCNT(part) == 1 && runs_code_at_death(part, depth - 1);
         });
}

bool has_finalizer(PyObject* object) { return runs_code_at_death(object, kSearchDepth); }

// (dict, key)
Ref item_at(Positional args) {
  PyObject* item = PyDict_GetItem(args[0], args[1]);
  return item != nullptr ? Ref::create(item) : none();
}

// (container)
Ref all_items(Positional args) { return tuple_of(referents(args[0])); }

// (owner, descriptor)
Ref field_at(Positional args) {
  Ref field = Ref::steal(Py_TYPE(args[1])->tp_descr_get(args[1], args[0], nullptr));
  if (!field) PyErr_Clear();
  return field ? field : none();
}

// (tensor)
Ref gradient_at(Positional args) { return stored_gradient(args[0]); }

Ref item_has_finalizer(Positional args) { return make_bool(has_finalizer(item_at(args))); }
Ref field_has_finalizer(Positional args) { return make_bool(has_finalizer(field_at(args))); }

Ref any_has_finalizer(Positional args) {
  return make_bool(std::ranges::any_of(referents(args[0]), has_finalizer));
}

// The guards ask again, so that what is replaced may be anything else without a recompile.
void check_replaced(Trace& trace, PyObject* question, WrittenPlace place) {
  if (trace.settings.may_break && trace.pin(trace.read_call(question, place.operands)) == Py_True)
    unsupported("letting go of an object that has a finalizer");
  trace.updates.overwritten.push_back(std::move(place));
}

const BuiltinTable lifetimes_table = {
    {"weakref", "ref", trace_new_reference, 1, 1},
    {"weakref", "ref.__call__", trace_dereference, 1, 1},
};

}  // namespace

std::vector<PyObject*> find_mortals(std::span<PyObject* const> state) {
  std::vector<PyObject*> mortals;
  std::ranges::copy_if(state, std::back_inserter(mortals), [&](PyObject* object) {
    return Py_REFCNT(object) == std::ranges::count(state, object) && is_death_noticed(object, kSearchDepth);
  });
  return mortals;
}

bool has_plain_mortal(std::span<PyObject* const> state) {
  return std::ranges::any_of(state, [](PyObject* object) {
    return Py_REFCNT(object) == 1 &&
           (Py_TYPE(object)->tp_finalize != nullptr || first_weak_reference(object) != nullptr);
  });
}

void check_replaced_item(Trace& trace, Dict* dict, Value* key) {
  if (key->kind != Value::Kind::Constant) return check_replaced_items(trace, dict);
  check_replaced(trace, native_function<item_has_finalizer, 2>("item_has_finalizer"),
                 {native_function<item_at, 2>("item_at"), {dict, key}});
}

void check_replaced_items(Trace& trace, Value* container) {
  check_replaced(trace, native_function<any_has_finalizer, 1>("any_has_finalizer"),
                 {native_function<all_items, 1>("all_items"), {container}});
}

void check_replaced_field(Trace& trace, Value* owner, PyObject* descriptor) {
  if (owner->kind != Value::Kind::Tensor) {
    check_replaced(trace, native_function<field_has_finalizer, 2>("field_has_finalizer"),
                   {native_function<field_at, 2>("field_at"), {owner, trace.known(descriptor)}});
  } else if (PyDescr_NAME(descriptor) == "grad"_py) {
    trace.updates.overwritten.push_back({native_function<gradient_at, 1>("gradient_at"), {owner}});
  }
}

void check_mortals(Trace& trace) {
  for (PyObject* mortal : trace.mortals) {
    if (!is_in_a_frame(trace, mortal)) graph_break(Reason::Lifetime, "a " + type_name(Py_TYPE(mortal)));
  }
}

}  // namespace torchtrace
