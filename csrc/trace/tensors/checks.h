// A check lets a trace go on as if it knew a late number. If it fails, the graph stops, and CPython takes
// over from before the check: from the start of the frames, or after a write by a side exit.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

enum class Expectation : std::uint8_t {
  Required,  // by the program, which otherwise raises
  Guessed,   // by us. After one wrong guess the code is traced again, with a break
};

// Checks a late bool. False if no check can be made here.
bool expect(Trace& trace, Late* condition, bool expected, Expectation expectation);
// For the condition of a jump in the current frame, which is about to be taken on its truth.
bool decide_jump(Trace& trace, Value* condition, int jump);
// The constant that a steady number is guessed to be. Null if it is not steady.
Value* try_settle(Trace& trace, Late* number);
// That constant, or else the value itself.
Value* settled(Trace& trace, Value* value);

}  // namespace torchtrace
