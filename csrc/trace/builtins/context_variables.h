// contextvars. The trace keeps what it has set, and only what is still set at its end becomes an effect.
#pragma once

#include "trace/trace.h"

namespace torchtrace {

void write_context_variables(Trace& trace);

}  // namespace torchtrace
