// The changes to the outside that a trace has put off. The rewritten code makes them in this order.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "bytecode/code.h"
#include "torch/tensors.h"
#include "trace/values/values.h"

namespace torchtrace {

// A line of the user's program.
struct CallSite {
  const Code* code;
  PyObject* globals;
  Position position;
};

// A change to the outside, made by the rewritten code after the graph has run.
struct Effect {
  Recipe call;
  std::vector<CallSite> callers{};  // outermost first, for callees that look at who called them

  std::optional<Modes> modes_on_failure{};  // of a call that can fail: as they are once the error has left
  // Instead of a call: this outside list is brought to hold these items, or if it is not loaded, to end in
  // them.
  List* list = nullptr;
  Values items{};
  bool is_list_loaded = false;

  bool is_output() const { return !callers.empty(); }
};

struct Journal {
  std::vector<Effect> effects;       // only Trace::add_effect adds to them
  std::vector<List*> written_lists;  // outside ones, whose edits are worked out at the end
  int outside_list_writes = 0;
  std::map<Value*, Value*> context_values;  // of the context variables that the trace has set
  bool has_put_off_print = false;           // which may fail, and must then be the last thing that was done
};

}  // namespace torchtrace
