// The code that runs instead of a traced frame: it calls the graph, applies the effects, and returns or
// resumes.
#pragma once

#include <vector>

#include "rewrite/resume.h"

namespace torchtrace {

struct Rewritten {
  // Takes a tuple of the values of `sources`, the first of which are the graph's inputs.
  Ref function;
  std::vector<SourceId> sources;

  // What it does between the graph and the result or the state. Slots count from that of the inputs.
  struct Step {
    Op op;
    int arg;
    Ref object;
  };
  std::vector<Step> steps{};
  std::size_t output_count = 0;
};

struct Exit {
  PyObject* compiled_stub = nullptr;  // null if there is no graph
  std::vector<FrameShape> frames{};   // none for a return
  ResumeStubs resume_stubs{};
  bool returns_extras = false;   // outputs that a pass or backend appends to the graph join the result
  bool runs_instruction = true;  // otherwise the stub for kFallsThrough gets the frames as they are
  // If given, they are called before and after the effects, and no other thread runs in between. The first
  // returns whether there are any.
  PyObject* begin_updates = nullptr;
  PyObject* end_updates = nullptr;
};

// Also gives the graph its output. Throws CannotRebuild, or a GraphBreak at a limit.
Rewritten rewrite(Traced& traced, const Code& root, PyObject* globals, const Exit& exit);

}  // namespace torchtrace
