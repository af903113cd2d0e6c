#include "trace/protocols/names.h"

#include "python/native_function.h"

namespace torchtrace {
namespace {

Dict* named_dict(Trace& trace, PyObject* dict, const auto& make_label) {
  auto* value = require<Dict>(trace.known(dict));
  if (!trace.guards.labels.contains(value->source)) trace.guards.labels[value->source] = make_label();
  return value;
}

PyObject* builtins_of(PyObject* globals) {
  PyObject* builtins = PyDict_GetItem(globals, "__builtins__"_py);
  if (builtins == nullptr) return PyEval_GetBuiltins();
  return PyModule_Check(builtins) ? PyModule_GetDict(builtins) : builtins;
}

Value* loaded_module(Trace& trace, PyObject* name) {
  PyObject* modules = PyImport_GetModuleDict();
  // Importing runs once in a process, so when a break is not allowed it is done ahead of the graph.
  if (!trace.settings.may_break && PyDict_GetItem(modules, name) == nullptr &&
      !Ref::steal(PyImport_Import(name))) {
    raise(trace, PythonError());
  }
  Value* module =
      dict_get(trace, named_dict(trace, modules, [] { return "sys.modules"; }), trace.known(name));
  if (module == nullptr || is_none(module)) graph_break(Reason::FirstUse, "importing " + str_of(name));
  return module;
}

}  // namespace

Dict* named_globals(Trace& trace, PyObject* globals) {
  return named_dict(trace, globals, [&]() -> std::string {
    const Frame* root = trace.frame;
    while (root->caller != nullptr) root = root->caller;
    PyObject* name = PyDict_GetItem(globals, "__name__"_py);
    return root->globals == globals || name == nullptr ? "G" : "vars(" + str_of(name) + ")";
  });
}

Dict* globals_of(Trace& trace) { return named_globals(trace, trace.frame->globals); }

Value* load_global(Trace& trace, PyObject* name) {
  PyObject* globals = trace.frame->globals;
  PyObject* builtins = builtins_of(globals);
  if (!PyDict_CheckExact(globals) || !PyDict_CheckExact(builtins))
    unsupported("globals that are not a plain dict");
  if (trace.frame->owner == Owner::StandIn) {  // our own globals never change
    PyObject* found = PyDict_GetItem(globals, name);
    return trace.known(found != nullptr ? found
                                        : trace.keep(steal_or_throw(PyObject_GetItem(builtins, name))));
  }
  // The miss is guarded too: adding this global later would shadow the builtin.
  Value* key = trace.known(name);
  if (Value* found = dict_get(trace, globals_of(trace), key)) return found;
  if (Value* found = dict_get(trace, named_dict(trace, builtins, [] { return "builtins"; }), key))
    return found;
  raise(trace, PyExc_NameError, "name '" + str_of(name) + "' is not defined");
}

void store_global(Trace& trace, PyObject* name, Value* value) {
  Dict* globals = globals_of(trace);
  Value* key = trace.known(name);
  if (value == nullptr && dict_get(trace, globals, key) == nullptr) unsupported("deleting a missing global");
  dict_set(trace, globals, key, value);
}

Value* import_module(Trace& trace, PyObject* name, Value* level, Value* names) {
  std::string path = str_of(name);
  if (const Py_ssize_t dots = index_from(trace, level); dots > 0) {
    const Args args = {{trace.string(std::string(dots, '.') + path), load_global(trace, "__package__"_py)}};
    path = str_of(trace.pin(fold(trace, global<"importlib.util", "resolve_name">(), args)));
  }
  Value* module = loaded_module(trace, trace.keep(make_str(path)));
  return is_none(names) ? loaded_module(trace, trace.keep(make_str(path.substr(0, path.find('.'))))) : module;
}

Value* import_from(Trace& trace, Value* module, PyObject* name) {
  if (Value* found = find_attr(trace, module, name)) return found;
  const std::string package = str_of(name_from(trace, get_attr(trace, module, "__name__"_py)));
  return loaded_module(trace, trace.keep(make_str(package + "." + str_of(name))));
}

void name_local(Trace& trace, Value* value, PyObject* name) {
  if (value->kind == Value::Kind::Unread && !trace.guards.labels.contains(value->source)) {
    trace.guards.labels[value->source] = "L['" + str_of(name) + "']";
  }
}

}  // namespace torchtrace
