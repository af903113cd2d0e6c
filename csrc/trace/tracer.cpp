#include "trace/tracer.h"

#include <algorithm>

#include "trace/builtins/context_variables.h"
#include "trace/effects/deferred.h"
#include "trace/effects/lifetimes.h"
#include "trace/interpreter.h"
#include "trace/protocols/names.h"
#include "trace/rules.h"
#include "trace/tensors/torch_function.h"

namespace torchtrace {
namespace {

using Slot = FrameShape::Slot;

Value* argument(Trace& trace, int index) {
  return trace.read({.kind = Source::Kind::Argument, .index = index});
}

Value* run_function(Trace& trace) {
  Value* function = argument(trace, 0);
  trace.guards.labels[function->source] = str_of(attribute(function->real, "__name__"));
  Frame& frame = *frame_for(trace, function);
  for (int index = 0; index < frame.code->parameter_count(); ++index) {
    frame.locals[index] = argument(trace, index + 1);
    name_local(trace, frame.locals[index], frame.code->local_names[index]);
  }
  enter(trace, frame, /*is_direct=*/true);
  return run(trace).value;
}

Frame& restore(Trace& trace, const FrameShape& shape, int& next_argument) {
  Frame& frame = *trace.make_frame(decode(shape.code));
  frame.globals = shape.globals;
  frame.owner = owner_of(*frame.code);
  frame.index = shape.index;
  const auto value_for = [&](Slot slot) {
    if (slot == Slot::Value) return argument(trace, next_argument++);
    return slot == Slot::Lasti ? trace.lasti() : nullptr;
  };
  for (const Slot slot : shape.locals) {
    Value* value = value_for(slot);
    if (value != nullptr) name_local(trace, value, frame.code->local_names[frame.locals.size()]);
    frame.locals.push_back(value);
  }
  for (const int local : shape.varying_locals) {
    if (frame.locals[local] != nullptr) as_variable(frame.locals[local]);
  }
  for (const Slot slot : shape.stack) {
    Value* value = value_for(slot);
    if (value != nullptr) name_local(trace, value, make_str("stack" + std::to_string(frame.stack.size())));
    frame.stack.push_back(value);
  }
  return frame;
}

Value* run_continued(Trace& trace, const Start& start) {
  int next_argument = 0;
  for (const FrameShape& shape : start.frames) {
    Frame& frame = restore(trace, shape, next_argument);
    enter(trace, frame, /*is_direct=*/true);
    frame.anchor = &frame;  // its caller is past the start of the call, so a break can't land there
  }
  if (start.has_call_result) as_variable(trace.frame->stack.back());

  Value* thrown = nullptr;
  while (true) {
    try {
      Value* result = run(trace, std::exchange(thrown, nullptr)).value;
      if (trace.frame == nullptr) return result;
      trace.frame->stack.push_back(result);
      ++trace.frame->index;
    } catch (const TracedException& raised) {
      if (trace.frame == nullptr) throw;
      thrown = raised.exception;
    }
  }
}

}  // namespace

FrameShape FrameShape::of(const Frame& frame, const Trace& trace) {
  const auto slots_of = [&](const Values& values) {
    std::vector<Slot> slots;
    for (const Value* value : values)
      slots.push_back(value == nullptr ? Slot::Null : value == trace.lasti() ? Slot::Lasti : Slot::Value);
    return slots;
  };
  FrameShape shape = {Ref::create(frame.code->object), Ref::create(frame.globals), frame.index,
                      slots_of(frame.locals), slots_of(frame.stack)};
  for (int local = 0; local < std::ssize(frame.locals); ++local) {
    const Value* value = frame.locals[local];
    if (value != nullptr && (value->kind == Value::Kind::Late || trace.drawn.contains(value->source)))
      shape.varying_locals.push_back(local);
  }
  return shape;
}

int FrameShape::value_count() const {
  return static_cast<int>(std::ranges::count(locals, Slot::Value) + std::ranges::count(stack, Slot::Value));
}

bool FrameShape::operator==(const FrameShape& other) const {
  return code.get() == other.code.get() && globals.get() == other.globals.get() && index == other.index &&
         locals == other.locals && stack == other.stack;
}

namespace {

// Some breaks are only known to be needed once the trace has ended.
void break_where_hindsight_says(Traced& traced) {
  Trace& trace = *traced.trace;
  const auto breaks_at = [&](Step step, Reason reason, const char* detail = "") {
    if (step == 0) return false;
    traced.ending = Traced::Ending::Broke;
    traced.cause = {reason, detail};
    traced.break_step = step;
    return true;
  };
  breaks_at(first_call_that_cannot_wait(trace), Reason::UnknownCall,
            "a custom operator, log handler or warning hook that shares state with this code");
  if (traced.ending != Traced::Ending::Returned && traced.ending != Traced::Ending::Stopped) return;
  if (breaks_at(step_after_counters(trace), Reason::SharedCounter)) return;
  if (breaks_at(step_of_guarded_update(trace), Reason::SharedCounter)) return;
  if (breaks_at(step_of_shared_backward(trace), Reason::SharedGradient)) return;
  breaks_at(step_of_output_before_update(trace), Reason::UnknownCall,
            "output before an update that other threads may make too");
}

Traced trace_once(const Start& start, std::span<PyObject* const> arguments, const TraceSettings& settings,
                  Step stop_at, std::optional<Failure> failure) {
  const ModesKept modes;
  Traced traced = {.trace = std::make_unique<Trace>(arguments, settings)};
  Trace& trace = *traced.trace;
  trace.stop_at = stop_at;
  trace.exits.failure = std::move(failure);
  trace.is_resumed = !start.frames.empty();
  if (trace.is_resumed) trace.mortals = find_mortals(arguments);
  try {
    read_function_modes(trace);
    traced.result = start.frames.empty() ? run_function(trace) : run_continued(trace, start);
  } catch (const Stop&) {
    traced.ending = Traced::Ending::Stopped;
  } catch (const GraphBreak& cause) {
    traced.ending = Traced::Ending::Broke;
    traced.cause = cause;
    traced.break_step = trace.current_step();
  } catch (const TracedException& raised) {
    traced.ending = Traced::Ending::Raised;
    traced.result = raised.exception;
  }
  trace.exits.finish();
  for (Frame* frame = trace.frame; frame != nullptr; frame = frame->caller) traced.frames.push_back(frame);
  std::ranges::reverse(traced.frames);
  if (!trace.exits.failure) break_where_hindsight_says(traced);
  if (traced.ending != Traced::Ending::Broke) drop_generators(trace);
  trace.budget.lift();
  trace.tallies.finish();
  write_function_modes(trace);
  write_context_variables(trace);
  return traced;
}

// Whether the trace has shown that another, with other settings, would do better.
bool learn_from(const Traced& traced, TraceSettings& settings) {
  const Trace& trace = *traced.trace;
  const bool has_broken = traced.ending == Traced::Ending::Broke;
  if (has_broken && trace.wants_real_examples && !settings.real_examples) {
    settings.real_examples = std::make_shared<RealExamples>();
    return true;
  }
  for (const Frame* frame : traced.frames) {
    if (has_broken && trace.marked_constant.contains(frame->code) &&
        settings.assumed_constant.insert(frame->code).second)
      return true;
  }
  if (trace.tallies.has_failed) return std::exchange(settings.follows_tallies, false);
  // The trace of a side exit would find another value there.
  if (std::ranges::any_of(trace.buffers_read, [](const Tensor* buffer) { return buffer->writes > 0; }))
    return std::exchange(settings.reads_buffers, false);
  // A failed check would then show its own error, and not the program's.
  if (trace.recording.has_checks && trace.exits.first_committed() && settings.may_break &&
      !settings.says_where_it_stops) {
    return std::exchange(settings.makes_checks, false);
  }
  const std::size_t count = settings.check_steps.size();
  settings.check_steps.insert(trace.exits.check_steps.begin(), trace.exits.check_steps.end());
  return settings.check_steps.size() > count;
}

}  // namespace

Traced trace_frames(const Start& start, std::span<PyObject* const> arguments, TraceSettings& settings,
                    Step stop_at, const std::optional<Failure>& failure) {
  while (true) {
    Traced traced = trace_once(start, arguments, settings, stop_at, failure);
    if (failure || !learn_from(traced, settings)) return traced;
  }
}

}  // namespace torchtrace
