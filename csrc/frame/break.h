// A graph break, located in the user's program.
#pragma once

#include <vector>

#include "trace/values/breaks.h"
#include "trace/values/frame.h"

namespace torchtrace {

struct Site;

struct SourceLine {
  Ref filename;
  Ref function;
  int line = 0;
};

struct Break {
  GraphBreak cause;
  std::vector<SourceLine> stack;  // outermost first; never empty

  static Break in(const Site& site, GraphBreak cause, const std::vector<Frame*>& frames = {});
};

}  // namespace torchtrace
