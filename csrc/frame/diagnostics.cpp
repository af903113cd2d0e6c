#include "frame/diagnostics.h"

#include "log/log.h"
#include "python/package.h"
#include "torch/function_modes.h"

namespace torchtrace {
namespace {

using log::Topic;

std::string site_name(const Site& site, const std::string& function) {
  return site.stub ? stub_of(site.stub).name + " of " + function : function;
}

std::string place_of(const SourceLine& line) {
  return str_of(line.filename) + ":" + std::to_string(line.line);
}

std::string indented(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += "\n  " + line;
  return text;
}

std::vector<std::string> sizes_in(Stub& stub) {
  const Ref lines = call_python(package::tensor_sizes(), graph_module_of(stub));
  std::vector<std::string> sizes;
  for (PyObject* line : tuple_items(lines)) sizes.push_back(str_of(line));
  return sizes;
}

}  // namespace

void throw_graph_break_error(const Break& at) {
  std::vector<Ref> stack;
  stack.reserve(at.stack.size());
  for (const SourceLine& line : at.stack)
    stack.push_back(make_tuple({line.filename, make_int(line.line), line.function}));
  throw PythonError(call_python(package::graph_break_error(), make_str(at.cause.text()),
                                make_str(hint_for(at.cause.reason)), make_list(stack)));
}

void throw_recompile_error(const Site& site, std::span<PyObject* const> arguments) {
  std::vector<std::string> nearest;
  for (const auto& entry : std::vector(site.entries)) {
    const auto found = differences(*entry->guards, arguments, FunctionModesSuspended::modes_of_call());
    if (found.empty() || (!nearest.empty() && nearest.size() <= found.size())) continue;
    nearest.clear();
    for (const Difference& difference : found) nearest.push_back(to_string(difference));
  }
  const std::string name = site_name(site, str_of(attribute(site.subject.code, "co_qualname")));
  throw_python(PyExc_RuntimeError, "the stance is 'fail_on_recompile', and " + name +
                                       " has no graph for this call" + (nearest.empty() ? "" : ":") +
                                       indented(nearest));
}

void log_break(const Break& at) {
  if (!log::enabled(Topic::GraphBreaks)) return;
  const SourceLine& line = at.stack.back();
  const char* hint = hint_for(at.cause.reason);
  log::write(Topic::GraphBreaks,
             place_of(line) + " in " + str_of(line.function) + ": " + at.cause.text() + ". " + hint,
             {{"reason", at.cause.text()},
              {"hint", hint},
              {"filename", str_of(line.filename)},
              {"lineno", std::int64_t{line.line}}});
}

void warn_of_limit(const Break& at) {
  const SourceLine& line = at.stack.front();
  const std::string message = "torchtrace runs " + str_of(line.function) + " eagerly, because " +
                              at.cause.text() + ". " + hint_for(at.cause.reason);
  check(PyErr_WarnExplicitObject(PyExc_UserWarning, make_str(message), line.filename, line.line, nullptr,
                                 nullptr));
}

void report_internal_fault(const Site& site, const std::string& function, const std::string& what) {
  call_python(package::report_internal_fault(), make_str(site_name(site, function)), make_str(what));
}

void log_recompile(const Site& site, const std::string& function,
                   const std::vector<Difference>& differences) {
  if (!log::enabled(Topic::Recompiles)) return;
  std::vector<std::string> lines;
  lines.reserve(differences.size());
  for (const Difference& difference : differences) lines.push_back(to_string(difference));
  log::write(Topic::Recompiles, "recompiling " + site_name(site, function) + ":" + indented(lines),
             {{"function", function}});
}

void log_compilation(const Site& site, const std::string& function, const Entry& entry, Stub* compiled,
                     const Outline* outline) {
  const std::string name =
      compiled != nullptr ? compiled->name + " of " + function : site_name(site, function);
  std::vector<log::Field> fields = {{"function", function}, {"stub", {}}};
  if (compiled != nullptr) fields.back().value = compiled->name;
  if (compiled != nullptr && log::enabled(Topic::GraphCode)) {
    log::write(Topic::GraphCode, name + ":" + str_of(attribute(graph_module_of(*compiled), "code")), fields);
  }
  if (compiled != nullptr && log::enabled(Topic::GraphSizes))
    log::write(Topic::GraphSizes, name + ":" + indented(sizes_in(*compiled)), fields);
  if (log::enabled(Topic::Guards))
    log::write(Topic::Guards, name + ":" + indented(conditions(*entry.guards)), fields);
  if (compiled != nullptr && log::enabled(Topic::Plan) && plan_of(*compiled).get() != Py_None)
    log::write(Topic::Plan, name + ":\n" + str_of(plan_of(*compiled)), fields);
  if (compiled != nullptr) outline = compiled->outline.get();
  if (outline == nullptr || !(log::enabled(Topic::Source) || log::enabled(Topic::Bytecode))) return;
  const Ref outlined = outline->to_python(*entry.guards, compiled != nullptr ? compiled->name : "");
  if (log::enabled(Topic::Source)) {
    log::write(Topic::Source, name + ":\n" + str_of(call_python(package::source_of(), outlined)), fields);
  }
  if (log::enabled(Topic::Bytecode)) {
    log::write(
        Topic::Bytecode,
        name + ":\n" + str_of(call_python(package::describe_bytecode(), site.code, entry.function, outlined)),
        fields);
  }
}

void log_timing(const Site& site, const std::string& function, const std::string& message) {
  log::write(Topic::Timing, site_name(site, function) + ": " + message, {{"function", function}});
}

}  // namespace torchtrace
