// One run of a stretch's schedule. It needs no GIL.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <string>

#include "runtime/schedule.h"

namespace torchtrace {

// The real values of one call of a function, and what its symbols are.
struct Registers {
  c10::IValue* values;
  SymbolValues symbols;
};

// Makes the call through the dispatcher, on real values.
void call_operator(const ir::Instruction& instruction, Registers registers, Stack& stack);

// Why a stretch can't start. It has then done nothing.
enum class Obstacle : std::uint8_t { None, Layout, Overlap, Number };

// A library call's result is not as its rule said.
struct Misprediction {
  std::string what;
};

struct StretchHooks {
  c10::function_ref<void()> on_start;  // once it is sure to
  // It may throw. Otherwise a result with other strides is copied, and one with other sizes is an error.
  c10::function_ref<void(const Misprediction&, bool has_had_effect)> on_misprediction;
};

Obstacle run_stretch(const Schedule& schedule, Registers registers, StretchHooks hooks);

}  // namespace torchtrace
