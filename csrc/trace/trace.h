// One run of the symbolic interpreter: the values that it made, and the graph, guards and effects so far.
// Tracing changes nothing outside. Every read of outside state goes through read(), which guards it.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "guards/guard_set.h"
#include "infer/dataless_run.h"
#include "trace/effects/exits.h"
#include "trace/effects/updates.h"
#include "trace/tensors/examples.h"
#include "trace/tensors/tallies.h"
#include "trace/values/breaks.h"
#include "trace/values/budget.h"
#include "trace/values/frame.h"
#include "trace/values/values.h"

namespace torchtrace {

// Which outside numbers become inputs rather than constants.
enum class Variation : std::uint8_t { Never, OnceSeen, Always };

struct TraceSettings {
  PyObject* options = Py_None;  // a torchtrace._capture.options.Options, which an export need not have
  bool is_export = false;
  Limits limits;
  bool may_break = true;
  Variation numbers_vary = Variation::OnceSeen;
  std::set<std::string> varying;  // names of the sources that have been seen to change
  bool reads_data = false;        // whether the graph may have late numbers, and what else few backends take
  bool reads_buffers = true;      // see is_setting_in_buffer
  bool makes_checks = true;
  bool makes_guesses = true;
  bool says_where_it_stops = true;  // the backend does, for certain

  bool captures_steps = false;  // the graph may have backward passes; see gradients.h
  bool follows_tallies = false;
  TallyValues tallies_before;
  // What earlier traces of the same frames have found out.
  std::shared_ptr<RealExamples> real_examples;  // null while made-up ones will do
  std::set<Step> check_steps;                   // those that a side exit goes back to
  std::set<const Code*> assumed_constant;       // functions that are marked so, and can't be traced
};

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

// The traced thread's __torch_function__ state; see torch_function.h.
struct Overrides {
  Values modes;  // innermost last
  Values modes_on_entry;
  Values disablers;  // the DisableTorchFunction and DisableTorchFunctionSubclass objects that are entered

  bool operator==(const Overrides&) const = default;
};

// What the program's own __hash__ and __eq__ have read of keys; see keys.h.
struct HashInputs {
  int depth = 0;                                        // of the calls in progress
  std::set<std::pair<const Value*, Py_hash_t>> places;  // a container, and the hash of a dict's key
};

class Subgraph;

class Trace {
 public:
  Trace(std::span<PyObject* const> arguments, const TraceSettings& settings);

  template <typename T>
  T* make(PyTypeObject* type) {
    auto owned = std::make_unique<T>();
    T* value = owned.get();
    value->type = type;
    value->birth = current_step();
    values_.push_back(std::move(owned));
    budget.count_bytes(sizeof(T) + kBytesAroundAValue);
    return value;
  }
  const std::vector<std::unique_ptr<Value>>& values() const { return values_; }
  Frame* make_frame(const Code& code);
  // Keeps a real object alive as long as the trace.
  PyObject* keep(Ref object) { return kept_.emplace_back(std::move(object)); }

  Constant* constant(Ref object);
  Value* none() { return none_; }
  Value* boolean(bool value) { return value ? true_ : false_; }
  Value* integer(long long value) { return constant(make_int(value)); }
  Value* string(std::string_view text) { return constant(make_str(text)); }
  // Stands for the instruction offset that CPython pushes for some exception handlers.
  Value* lasti() const { return lasti_; }
  Tuple* tuple(Values items, PyTypeObject* type = &PyTuple_Type);
  List* list(Values items);

  // The value at a source, guarded to exist; or null, guarded to be absent.
  Value* read(Source source);
  // function(*args), to be evaluated again on each call. Null if it raises.
  Value* read_call(PyObject* function, const Values& args);
  // An object that is part of the program, such as a literal or a class, however it was reached.
  Value* known(PyObject* object);
  Value* class_of(Value* value) { return known(as_object(type_of(value))); }
  Value* resolve(Unread* unread);
  // Whether all that is asked of it on each call can be answered from the outside.
  static bool has_source(Value* value) { return value->is_outside() || value->kind == Value::Kind::Constant; }
  SourceId source_of(Value* value);

  // The real object behind a constant or an outside value, guarded to stay what it is. Null for a new object.
  // It breaks the graph for a random number.
  PyObject* pin(Value* value);
  Py_ssize_t guard_length(Value* container);
  void add_effect(Effect effect);
  void add_effect(PyObject* function, Values args) {
    add_effect({{Ref::create(function), {std::move(args)}}});
  }
  // For an outside object whose fields or metadata are about to change.
  void mark_written(Value* value);
  // Adds the guards that keep objects apart, once it is known which were written or compared.
  void guard_aliasing();

  Step current_step() const { return frame != nullptr ? frame->anchor->step : 0; }

  const TraceSettings& settings;
  Budget budget;
  GuardSet guards;
  std::vector<Ref> examples;  // the value of each source on this call
  Recording recording;
  std::vector<Effect> effects;
  std::vector<List*> written_lists;  // outside ones, whose edits are worked out at the end
  Exits exits{*this};
  Updates updates;
  Overrides overrides;
  std::map<Value*, Value*> context_values;  // of the context variables that the trace has set
  std::map<Value*, Value*>
      outermost_tokens;  // for each, the newest token that leads back to the outside's value
  Preview preview;
  DatalessRun dataless_run;
  Tallies tallies{*this};
  std::set<const Tensor*> buffers_read;  // whose values are guarded
  bool wants_real_examples = false;
  Subgraph* subgraph = nullptr;  // the innermost that is being traced

  Frame* frame = nullptr;  // left at the innermost frame when a GraphBreak passes through
  Step steps = 0;
  Step stop_at = -1;
  bool is_dry_run = false;                          // any instruction that could have an effect breaks
  const Generator* unfinished_generator = nullptr;  // see drop_generators

  bool has_put_off_print = false;  // which may fail, and must then be the last thing that was done
  bool is_resumed = false;
  std::vector<PyObject*> mortals;  // see lifetimes.h
  // The objects that a custom operator, log handler or warning hook can reach, each with the first call that
  // it will get.
  std::unordered_map<PyObject*, Step> shared_with_listeners;
  int outside_list_writes = 0;
  std::unordered_set<SourceId> drawn;  // Python's random numbers, and what is computed from them
  std::unordered_set<SourceId> made_by_numpy;
  std::set<const Code*> marked_constant;  // the functions under assume_constant_result that were inlined
  HashInputs hash_inputs;

  // The exception being handled: that of the thread, then one for each running generator.
  Values handled_exceptions;
  Value* initially_handled = nullptr;

  std::map<std::pair<PyTypeObject*, PyObject*>, Value*> type_attributes;
  bool has_written_to_class = false;
  std::unordered_map<PyObject*, Value*> keyed_by_identity;  // by their Key's object
  std::unordered_map<PyObject*, Value*> addresses;          // the results of id()
  // Where in a key there has been an id(), and an int that could be a saved one; see keys.cpp.
  std::set<std::size_t> places_of_addresses;
  std::set<std::size_t> places_of_large_ints;
  bool has_compared_ids_of_constants = false;  // or kept one as a key
  std::unordered_map<PyObject*, int> roles;    // what torchtrace._tracing.rules says of each callable

 private:
  // The allocator's overhead, its place in `values_`, and its share of what only some values have.
  static constexpr std::size_t kBytesAroundAValue = 40;

  SourceId add_source(Source source, Ref example);
  Value* classify(PyObject* object, SourceId source);
  Value* bound_method(PyObject* object, SourceId source);
  bool varies(const Unread* constant) const;
  void guard_same(SourceId source, const Value* first);
  template <typename T>
  T* make_outside(PyObject* object, SourceId source);

  std::span<PyObject* const> arguments_;
  std::vector<Ref> kept_;
  std::vector<std::unique_ptr<Value>> values_;
  std::deque<Frame> frames_;
  std::unordered_map<PyObject*, Value*> by_identity_;
  // Until it is written, each path to a tensor or its __dict__ gives a value of its own, so that one graph
  // serves f(x, x) and f(x, y). This counts the values of each object.
  std::unordered_map<PyObject*, int> value_counts_;
  std::unordered_map<PyObject*, Value*> known_;
  std::unordered_map<PyObject*, SourceId> known_sources_;
  std::map<std::vector<SourceId>, Value*> calls_;
  Value* none_ = nullptr;
  Value* true_ = nullptr;
  Value* false_ = nullptr;
  Value* lasti_ = nullptr;
};

// Types whose instances never change and are compared by value.
bool is_constant_type(PyTypeObject* type);

}  // namespace torchtrace
