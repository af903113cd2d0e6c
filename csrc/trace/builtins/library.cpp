// The rest of the standard library that is written in C, and the intrinsics that stand-ins use.
#include "python/native_function.h"
#include "trace/builtins/builtin.h"
#include "trace/names.h"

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

const BuiltinTable table = {
    {"builtins", "bin chr hex oct ord", trace_pure},
    {"math",
     "acos acosh asin asinh atan atan2 atanh cbrt comb copysign cos cosh degrees dist erf erfc exp exp2 "
     "expm1 fabs "
     "factorial fma fmod frexp fsum gamma gcd hypot isclose isfinite isinf isnan isqrt lcm ldexp lgamma log "
     "log10 "
     "log1p log2 modf nextafter perm pow radians remainder sin sinh sqrt tan tanh ulp",
     trace_pure},
    {"re", "compile escape findall fullmatch match search split sub", trace_pure},
    {"bisect", "bisect_left bisect_right", trace_pure},
    {"_collections_abc", "_CallableGenericAlias", trace_pure},
    {"sys", "intern", trace_pure},
    {"sys", "getrecursionlimit", trace_reading},
    {"abc", "get_cache_token", trace_reading},
    {"contextvars", "ContextVar.get", trace_reading},
    {"_thread", "get_ident", [](const Invocation& call) { return as_variable(trace_reading(call)); }, 0, 0},
    {"builtins", "globals", [](const Invocation& call) -> Value* { return globals_of(call.trace); }, 0, 0},
    {"builtins", "breakpoint", trace_inspection},
    {"sys", "_getframe settrace setprofile", trace_inspection},
    {"torchtrace._tracing.standins.intrinsics", "unsupported", trace_unsupported, 1, 1},
    {"torchtrace._tracing.standins.intrinsics", "evaluate", trace_evaluate, 1},
    {"torchtrace._tracing.standins.intrinsics", "is_constant", trace_is_constant, 1, 1},
    {"torchtrace._tracing.standins.intrinsics", "read", trace_read, 2},
};

}  // namespace
}  // namespace torchtrace
