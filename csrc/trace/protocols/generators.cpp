// Generators: frames that are suspended at a StartGenerator, Yield or YieldFrom.
#include "python/package.h"
#include "trace/builtins/builtin.h"
#include "trace/effects/handlers.h"
#include "trace/interpreter.h"

namespace torchtrace {
namespace {

using State = Generator::State;

// Hands a suspended frame what it was waiting for. Returns what it yields at once, if it stays suspended.
std::optional<Resumption> wake(Trace& trace, Frame& frame, Value* value, Value*& exception) {
  if (frame.instruction().op != Op::YieldFrom) {
    if (exception == nullptr) {
      frame.stack.push_back(value);
      ++frame.index;
    }
    return std::nullopt;
  }
  try {
    const Resumption inner = delegate(trace, frame.stack.back(), value, exception);
    if (!inner.has_returned) return inner;
    exception = nullptr;
    frame.stack.back() = inner.value;
    ++frame.index;
  } catch (const TracedException& raised) {
    exception = raised.exception;
  }
  return std::nullopt;
}

Resumption resume(Trace& trace, Generator* generator, Value* value, Value* exception) {
  if (generator->state == State::Running)
    unsupported("an iterator that resumes itself, or goes on after an error");
  if (generator->state == State::Finished) {
    if (exception != nullptr) throw TracedException{exception};
    return {trace.none(), true};
  }
  if (generator->state == State::Created && exception == nullptr && !is_none(value)) {
    unsupported("sending to a generator that has not started");
  }
  Frame& frame = *generator->frame;
  const auto has_cleanup = [&] {
    return generator->state == State::Suspended && acts_on_close(frame) ? 1 : 0;
  };
  trace.exits.generators_with_cleanup -= has_cleanup();
  generator->state = State::Running;
  trace.handled_exceptions.push_back(generator->handled_exception);
  const auto leave = [&](State state) {
    generator->state = state;
    trace.exits.generators_with_cleanup += has_cleanup();
    generator->handled_exception = trace.handled_exceptions.back();
    trace.handled_exceptions.pop_back();
    trace.frame = frame.caller;
  };
  enter(trace, frame, /*is_direct=*/false);
  try {
    const auto early = wake(trace, frame, value, exception);
    const Resumption outcome = early ? *early : run(trace, exception);
    leave(outcome.has_returned ? State::Finished : State::Suspended);
    // Many iterators in C have no end of their own, and ask their source again on the next call.
    const bool has_nothing_now =
        frame.owner == Owner::StandIn && outcome.value->real.get() == package::missing();
    return has_nothing_now ? Resumption{trace.none(), true} : outcome;
  } catch (const TracedException& raised) {
    // The map or zip that a stand-in models could go on after an error, but the stand-in can't.
    leave(frame.owner == Owner::StandIn ? State::Running : State::Finished);
    if (is_exception(trace, raised.exception, PyExc_StopIteration))
      unsupported("StopIteration inside a generator");
    throw;
  }
}

void close(Trace& trace, Generator* generator) {
  try {
    const auto [value, has_returned] =
        throw_into(trace, generator, to_exception(trace, trace.known(PyExc_GeneratorExit)));
    if (!has_returned || !is_none(value))
      unsupported("a generator that yields or returns a value when it is closed");
  } catch (const TracedException& raised) {
    if (!is_exception(trace, raised.exception, PyExc_GeneratorExit)) throw;
  }
}

Resumption delegate_to_object(Trace& trace, Value* iterator) {
  try {
    return {call_special(trace, iterator, "__next__"_py), false};
  } catch (const TracedException& raised) {
    if (!is_exception(trace, raised.exception, PyExc_StopIteration)) throw;
    return {get_field(trace, raised.exception, "value"_py), true};
  }
}

Value* trace_send(const Invocation& call) {
  return yielded_or_stop(call.trace, send(call.trace, require<Generator>(call[0]), call[1]));
}

// throw(exception), or the older throw(type, exception, traceback)
Value* trace_throw(const Invocation& call) {
  Value* exception = call.size() > 2 && !is_none(call[2]) ? call[2] : call[1];
  return yielded_or_stop(
      call.trace, throw_into(call.trace, require<Generator>(call[0]), to_exception(call.trace, exception)));
}

Value* trace_close(const Invocation& call) {
  close(call.trace, require<Generator>(call[0]));
  return call.trace.none();
}

const BuiltinTable generators_table = {
    {"types", "GeneratorType.send", trace_send, 2, 2},
    {"types", "GeneratorType.throw", trace_throw, 2, 4},
    {"types", "GeneratorType.close", trace_close, 1, 1},
};

}  // namespace

Value* yielded_or_stop(Trace& trace, const Resumption& outcome) {
  if (!outcome.has_returned) return outcome.value;
  raise(trace, PyExc_StopIteration, is_none(outcome.value) ? Values() : Values{outcome.value});
}

Resumption send(Trace& trace, Generator* generator, Value* value) {
  return resume(trace, generator, value, nullptr);
}

Resumption throw_into(Trace& trace, Generator* generator, Value* exception) {
  mark_raised(trace, exception, generator->handled_exception);
  return resume(trace, generator, nullptr, exception);
}

void drop_generators(Trace& trace) {
  trace.is_dry_run = true;
  for (std::size_t index = 0; index < trace.values().size(); ++index) {
    Value* value = trace.values()[index].get();
    auto* generator = value->kind == Value::Kind::Generator ? static_cast<Generator*>(value) : nullptr;
    if (generator == nullptr || generator->state != State::Suspended ||
        !generator->frame->instruction().handler.exists())
      continue;
    trace.unfinished_generator = generator;
    try {
      close(trace, generator);
    } catch (const GraphBreak&) {
      return;
    } catch (const TracedException&) {
      return;
    }
    trace.unfinished_generator = nullptr;
  }
}

Resumption delegate(Trace& trace, Value* iterator, Value* value, Value* exception) {
  if (Generator* inner = as<Generator>(iterator)) {
    if (exception == nullptr || !is_exception(trace, exception, PyExc_GeneratorExit))
      return resume(trace, inner, value, exception);
    close(trace, inner);
  } else if (exception == nullptr ? !is_none(value)
                                  : find_attr(trace, iterator, "throw"_py) != nullptr ||
                                        find_attr(trace, iterator, "close"_py) != nullptr) {
    unsupported("sending to or throwing into a " + type_name(iterator));
  }
  if (exception != nullptr) throw TracedException{exception};
  if (as<Iterator>(iterator) == nullptr) return delegate_to_object(trace, iterator);
  Value* item = next(trace, iterator);
  return {item != nullptr ? item : trace.none(), item == nullptr};
}

}  // namespace torchtrace
