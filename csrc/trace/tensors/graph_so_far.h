// The graph that a trace is making, with what is known of it. recording.h adds the nodes.
#pragma once

#include <unordered_map>
#include <vector>

#include "sizes/symbols.h"
#include "trace/values/values.h"

namespace torchtrace {

// See sizes.h.
struct SymbolicSizes {
  Symbols symbols;
  bool are_in_use = false;
  std::unordered_map<int, Source> sources;       // of each symbol
  std::unordered_map<SourceId, Tensor*> inputs;  // the outside tensors that have symbols
  std::unordered_map<SourceId, Size> of_source;
  std::unordered_map<const Polynomial*, Value*> values;
  std::unordered_map<SourceId, bool> comes_from_size;
  std::unordered_map<SourceId, bool> has_changed;
  Ref for_backend;  // a torchtrace._fx.symbols.Symbols
};

// The graph, and what it takes to call it.
struct Recording {
  Graph graph;
  std::vector<SourceId> inputs;
  int tensor_operations = 0;
  bool is_random = false;
  // An operation has changed whether some memory requires grad, and not all its views are known to follow.
  bool has_stale_views = false;
  std::vector<Tensor*> tensors;  // all that are in the graph
  Values written_inputs;         // tensors, and generators of random numbers
  int writes_to_inputs = 0;
  int random_operations = 0;
  bool has_unseen_writes = false;   // to inputs, which leave their versions as they were
  bool has_other_effects = false;   // than writes and random draws, such as a warning or a custom operator
  bool runs_foreign_code = false;   // which may include a generator of random numbers
  bool calls_foreign_code = false;  // a custom operator, or a function that is allowed in graphs
  bool reads_data = false;          // it has something that TraceSettings::reads_data allows
  bool has_checks = false;
  int gradients = 0;                 // the outside tensors whose `.grad` it sets
  bool replaces_data = false;        // by assigning to `.data`
  std::vector<Recipe> mode_changes;  // made without a graph, if there is no tensor operation
  std::vector<Tensor*> snapshots;    // tensors that a deferred call must see as they are now
  std::unordered_map<SourceId, NodeId> number_nodes;
  // It has numbers, sizes or operations that a graph for this call alone would not, and a backend may not
  // support.
  bool is_generalised = false;

  SymbolicSizes sizes;
};

}  // namespace torchtrace
