// The rest of the standard library that is written in C, and the intrinsics that stand-ins use.
#include "python/native_function.h"
#include "python/package.h"
#include "torch/profiler.h"
#include "trace/builtins/builtin.h"
#include "trace/protocols/names.h"

namespace torchtrace {
namespace {

Value* trace_inspection(const Invocation& call) {
  graph_break(Reason::InspectsFrame, str_of(attribute(call.callee, "__name__")) + "()");
}

Value* trace_unsupported(const Invocation& call) { unsupported(str_of(call.trace.pin(call[0]))); }

Value* trace_evaluate(const Invocation& call) {
  return fold(call.trace, call.trace.pin(resolve(call[0])), call.args.without_first());
}

Value* trace_is_constant(const Invocation& call) {
  return call.trace.boolean(as<Constant>(call[0]) != nullptr);
}

Value* trace_read(const Invocation& call) {
  if (!resolve(call[1])->is_outside()) return nullptr;
  return trace_reading({call.trace, call.trace.pin(resolve(call[0])), call.args.without_first(), 0, false});
}

Ref ask_for_profiler(Positional /*args*/) { return make_bool(is_profiling()); }

const BuiltinTable library_table = {
    {"builtins", "bin chr hex oct ord", trace_pure},
    {"re", "compile escape findall fullmatch match search split sub", trace_pure},
    {"bisect", "bisect_left bisect_right", trace_pure},
    {"_collections_abc", "_CallableGenericAlias", trace_pure},
    {"sys", "intern", trace_pure},
    {"sys", "getrecursionlimit", trace_reading},
    {"abc", "get_cache_token", trace_reading},
    {"_thread", "get_ident", [](const Invocation& call) { return as_variable(trace_reading(call)); }, 0, 0},
    {"builtins", "globals", [](const Invocation& call) -> Value* { return globals_of(call.trace); }, 0, 0},
    {"builtins", "breakpoint", trace_inspection},
    {"sys", "_getframe settrace setprofile", trace_inspection},
    {package::kIntrinsics, "unsupported", trace_unsupported, 1, 1},
    {package::kIntrinsics, "evaluate", trace_evaluate, 1},
    {package::kIntrinsics, "is_constant", trace_is_constant, 1, 1},
    {package::kIntrinsics, "may_break",
     [](const Invocation& call) { return call.trace.boolean(call.trace.settings.may_break); }, 0, 0},
    {package::kIntrinsics, "is_profiling",
     [](const Invocation& call) {
       return call.trace.read_call(native_function<ask_for_profiler, 0>("is_profiling"), {});
     },
     0, 0},
    {package::kIntrinsics, "read", trace_read, 2},
};

}  // namespace
}  // namespace torchtrace
