// Traces from the start of a function, or from where a break left off, to an exit.
#pragma once

#include <compare>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "trace/trace.h"

namespace torchtrace {

// A frame that has stopped, less its values.
struct FrameShape {
  enum class Slot : std::uint8_t { Value, Null, Lasti };

  Ref code;
  Ref globals;
  int index = 0;  // the innermost frame's next instruction; in the others, the call in progress
  std::vector<Slot> locals;
  std::vector<Slot> stack;
  std::vector<int> varying_locals{};  // numbers that are likely to be others on the next call

  static FrameShape of(const Frame& frame, const Trace& trace);
  const Instruction& instruction() const { return decode(code).instructions[index]; }
  int value_count() const;
  bool operator==(const FrameShape& other) const;
};

// Where to start. With no frames, the arguments are a function and then its bound parameters. Otherwise they
// are the values of the frames, outermost first, each with its locals and then its stack.
struct Start {
  std::vector<FrameShape> frames;
  bool has_call_result = false;    // on top of the stack, from a call that the trace could not follow
  bool is_left_to_python = false;  // not to be traced at all
  bool operator==(const Start&) const = default;
};

struct Traced {
  enum class Ending : std::uint8_t {
    Returned,
    Stopped,  // where it was told to; `frames` are whole, and the innermost is about to run an instruction
    Broke,    // in the middle of an instruction: trace again, and stop at `break_step`
    Raised,
  };
  Ending ending = Ending::Returned;
  std::unique_ptr<Trace> trace;
  Value* result = nullptr;     // or the exception
  std::vector<Frame*> frames;  // outermost first
  std::optional<GraphBreak> cause;
  Step break_step = 0;
};

// Leaves the thread's modes as it found them. It may trace more than once, and adds what it learns to the
// settings.
Traced trace_frames(const Start& start, std::span<PyObject* const> arguments, TraceSettings& settings,
                    Step stop_at, const std::optional<Failure>& failure = std::nullopt);

}  // namespace torchtrace
