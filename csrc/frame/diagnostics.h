// What the user is told about a compilation: errors, warnings and the log topics other than `stubs`.
#pragma once

#include <string>
#include <vector>

#include "frame/stubs.h"
#include "guards/explain.h"

namespace torchtrace {

[[noreturn]] void throw_graph_break_error(const Break& at);
[[noreturn]] void throw_recompile_error(const Site& site, std::span<PyObject* const> arguments);
void log_break(const Break& at);
void warn_of_limit(const Break& at);
// Warns once, or throws under TORCHTRACE_STRICT. Called while the fault is being handled.
void report_internal_fault(const Site& site, const std::string& function, const std::string& what);

void log_recompile(const Site& site, const std::string& function, const std::vector<Difference>& differences);
// `outline` is for an entry that has no compiled stub to keep it.
void log_compilation(const Site& site, const std::string& function, const Entry& entry, Stub* compiled,
                     const Outline* outline);
void log_timing(const Site& site, const std::string& function, const std::string& message);

}  // namespace torchtrace
