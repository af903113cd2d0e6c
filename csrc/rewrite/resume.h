// Stopped frames as real code. Their values travel as one flat tuple, the state, laid out as Start describes.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "bytecode/writer.h"
#include "trace/tracer.h"

namespace torchtrace {

// The ways in which the instruction at a break can end.
enum Way : std::uint8_t { kFallsThrough, kJumps, kRaises, kWayCount };

using Successors = std::array<std::optional<Start>, kWayCount>;
using ResumeStubs = std::array<Ref, kWayCount>;

// Where tracing goes on once the innermost frame has run its next instruction.
Successors successors_of(const std::vector<FrameShape>& frames);

// Takes the state off the stack, runs that instruction under real frames, and returns stub(new state) for the
// way that it ended. The writer's code is the outermost frame.
void write_step(CodeWriter& writer, std::span<const FrameShape> frames, const ResumeStubs& stubs);

// Returns stub(state), with the state on the stack.
void write_resume(CodeWriter& writer, PyObject* stub);

// A callable that takes the state as a list, empties that, and finishes the frames in CPython.
// With `raises_at`, the list ends with an exception, which the innermost frame raises as if at that
// instruction.
Ref make_continuation(std::span<const FrameShape> frames, std::optional<int> raises_at = std::nullopt);

}  // namespace torchtrace
