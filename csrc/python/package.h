// All that C++ uses of the Python package. No other file names one of its modules, and
// tests/python/test_package_names.py checks each row.
#pragma once

#include <string>

#include "python/objects.h"

namespace torchtrace::package {

// Imported on first use, and never freed.
struct Name {
  const char* module;
  const char* attribute = "";
  PyObject* object = nullptr;

  PyObject* operator()() {
    if (object == nullptr)
      object = imported((std::string("torchtrace.") + module).c_str(), attribute).release();
    return object;
  }
};

// The module of the functions by which stand-ins speak to the tracer. Each has a row in some BuiltinTable.
inline constexpr const char* kIntrinsics = "torchtrace._tracing.standins.intrinsics";

inline constinit Name set_inference_mode = {"_C", "set_inference_mode"};

inline constinit Name config = {"_base.config", "config"};
inline constinit Name has_pytorchs_own_override = {"_base.cuda", "has_pytorchs_own_override"};
inline constinit Name size_of_pool = {"_base.cuda", "size_of_pool"};
inline constinit Name backend_error = {"_base.errors", "BackendError"};
inline constinit Name graph_break_error = {"_base.errors", "graph_break_error"};
inline constinit Name is_from_signal_handler = {"_base.errors", "is_from_signal_handler"};
inline constinit Name report_internal_fault = {"_base.errors", "report_internal_fault"};

inline constinit Name unbound = {"_capture.callables", "unbound"};
inline constinit Name describe_bytecode = {"_capture.describe", "bytecode"};
inline constinit Name tensor_sizes = {"_capture.describe", "tensor_sizes"};
inline constinit Name note_reached = {"_capture.methods", "note_reached"};
inline constinit Name parts_of = {"_capture.methods", "parts_of"};
inline constinit Name reduce_optimized = {"_capture.optimize", "reduce_optimized"};
inline constinit Name compile_graph = {"_capture.pipeline", "compile_graph"};
inline constinit Name text_of_plan = {"_capture.plans", "text_of"};
inline constinit Name source_of = {"_capture.source", "source_of"};
inline constinit Name forced_options = {"_capture.stances", "forced"};
inline constinit Name is_under_other_tracer = {"_capture.stances", "is_under_other_tracer"};
inline constinit Name read_stance = {"_capture.stances", "read"};
inline constinit Name notify_of_stub = {"_capture.stubs", "notify"};
inline constinit Name forget_unused = {"_capture.unused", "forget"};

inline constinit Name whole_trace = {"_export.capture", "Trace"};

inline constinit Name fx_builder = {"_fx.builder", "Builder"};
inline constinit Name is_held_constant = {"_fx.builder", "is_held_constant"};
inline constinit Name read_data = {"_fx.data", "read"};
inline constinit Name replace_data = {"_fx.data", "replace"};
inline constinit Name stoppage_of = {"_fx.failure", "stoppage_of"};
inline constinit Name backward = {"_fx.gradients", "backward"};
inline constinit Name drop_gradient = {"_fx.gradients", "drop"};
inline constinit Name grad = {"_fx.gradients", "grad"};
inline constinit Name attach_symbols = {"_fx.meta", "attach_symbols"};
inline constinit Name edited_facts = {"_fx.meta", "edited_facts"};
inline constinit Name lazy_meta = {"_fx.meta", "LazyMeta"};
inline constinit Name wrong_outputs = {"_fx.outputs", "wrong_outputs"};
inline constinit Name unalias = {"_fx.targets", "unalias"};
inline constinit Name autograd_function = {"_fx.transforms", "autograd_function"};
inline constinit Name subgraph_targets = {"_fx.transforms", "TARGETS"};

inline constinit Name save_graph = {"_inspect.dump", "save_graph"};
inline constinit Name save_stub = {"_inspect.dump", "save_stub"};

inline constinit Name copy_generator = {"_tracing.arrays", "copy_generator"};
inline constinit Name evaluate_numpy = {"_tracing.arrays", "evaluate"};
inline constinit Name lookups_of = {"_tracing.callees", "lookups_of"};
inline constinit Name stock_methods = {"_tracing.callees", "STOCK_METHODS"};
inline constinit Name has_log_listener = {"_tracing.deferred", "has_log_listener"};
inline constinit Name has_warning_hook = {"_tracing.deferred", "has_warning_hook"};
inline constinit Name sample_number = {"_tracing.deferred", "sample_number"};
inline constinit Name sample_tensor = {"_tracing.deferred", "sample_tensor"};
inline constinit Name state_of_log_handlers = {"_tracing.deferred", "state_of_log_handlers"};
inline constinit Name state_of_operator = {"_tracing.deferred", "state_of_operator"};
inline constinit Name state_of_warning_hooks = {"_tracing.deferred", "state_of_warning_hooks"};
inline constinit Name warning_can_raise = {"_tracing.deferred", "warning_can_raise"};
inline constinit Name dummy_tensor = {"_tracing.dummies", "tensor"};
inline constinit Name handler_arguments = {"_tracing.dummies", "handler_arguments"};
inline constinit Name is_only_a_class = {"_tracing.dummies", "is_only_a_class"};
inline constinit Name overriding_class = {"_tracing.dummies", "overriding_class"};
inline constinit Name is_function_of_numbers = {"_tracing.numbers", "is_function_of_numbers"};
inline constinit Name may_fail_on_numbers = {"_tracing.numbers", "may_fail"};
inline constinit Name takes_floats = {"_tracing.numbers", "takes_floats"};
inline constinit Name around_step = {"_tracing.rules", "AROUND_STEP"};
inline constinit Name folded_methods = {"_tracing.rules", "FOLDED_METHODS"};
inline constinit Name has_substitute = {"_tracing.rules", "has_substitute"};
inline constinit Name is_dynamo_wrapper = {"_tracing.rules", "is_dynamo_wrapper"};
inline constinit Name is_pytorch = {"_tracing.rules", "is_pytorch"};
inline constinit Name makes_type_hints = {"_tracing.rules", "makes_type_hints"};
inline constinit Name may_return_operand = {"_tracing.rules", "MAY_RETURN_OPERAND"};
inline constinit Name name_of = {"_tracing.rules", "name_of"};
inline constinit Name name_of_library_call = {"_tracing.rules", "name_of_library_call"};
inline constinit Name owner_of = {"_tracing.rules", "owner_of"};
inline constinit Name passing_exits = {"_tracing.rules", "PASSING_EXITS"};
inline constinit Name role_of = {"_tracing.rules", "role_of"};
inline constinit Name scaled_by_floats = {"_tracing.rules", "SCALED_BY_FLOATS"};
inline constinit Name size_questions = {"_tracing.rules", "SIZE_QUESTIONS"};
inline constinit Name size_sensitive = {"_tracing.rules", "SIZE_SENSITIVE"};
inline constinit Name tensor_attributes = {"_tracing.rules", "TENSOR_ATTRIBUTES"};
inline constinit Name stand_in_files = {"_tracing.standins", "FILES"};
inline constinit Name stand_in_for = {"_tracing.standins", "stand_in_for"};
inline constinit Name missing = {"_tracing.standins.intrinsics", "MISSING"};
inline constinit Name from_array = {"_tracing.standins.legacy", "from_array"};
inline constinit Name index_from_arrays = {"_tracing.standins.legacy", "index_from_arrays"};
inline constinit Name before_step = {"_tracing.standins.optimizers", "before_step"};
inline constinit Name protocol_stand_ins = {"_tracing.standins.protocols"};
inline constinit Name format_fields = {"_tracing.standins.text", "format_fields"};
inline constinit Name interpolate = {"_tracing.standins.text", "interpolate"};
inline constinit Name names_attributes = {"_tracing.standins.text", "names_attributes"};
inline constinit Name substitute_for = {"_tracing.substitutes", "substitute_for"};

}  // namespace torchtrace::package
