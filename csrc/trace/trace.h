// One run of the symbolic interpreter: the values that it made, and the graph, guards and effects so far.
// Tracing changes nothing outside. Every read of outside state goes through read(), which guards it.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <memory_resource>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "guards/guard_set.h"
#include "trace/effects/exits.h"
#include "trace/effects/journal.h"
#include "trace/effects/updates.h"
#include "trace/settings.h"
#include "trace/tensors/examples.h"
#include "trace/tensors/graph_so_far.h"
#include "trace/tensors/tallies.h"
#include "trace/values/breaks.h"
#include "trace/values/budget.h"
#include "trace/values/frame.h"
#include "trace/values/values.h"

namespace torchtrace {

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
  struct Destroy {
    void operator()(Value* value) const { std::destroy_at(value); }
  };

 public:
  Trace(std::span<PyObject* const> arguments, const TraceSettings& settings);

  template <typename T>
  T* make(PyTypeObject* type) {
    T* value = new (arena_.allocate(sizeof(T), alignof(T))) T();
    values_.emplace_back(value);
    value->type = type;
    value->birth = current_step();
    budget.count_bytes(sizeof(T) + kBytesAroundAValue);
    return value;
  }
  const std::vector<std::unique_ptr<Value, Destroy>>& values() const { return values_; }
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

  // What one file remembers for the length of the trace. It defines T, so nobody else can touch it.
  template <typename T>
  T& notes() const {
    static const std::size_t slot = note_kinds_++;
    if (slot >= notes_.size()) notes_.resize(slot + 1);
    if (!notes_[slot]) notes_[slot] = std::make_shared<T>();
    return *static_cast<T*>(notes_[slot].get());
  }

  const TraceSettings& settings;
  Budget budget;

  // What was read of the outside.
  GuardSet guards;
  std::vector<Ref> examples;           // the value of each source on this call
  std::unordered_set<SourceId> drawn;  // Python's random numbers, and what is computed from them
  std::unordered_set<SourceId> made_by_numpy;
  std::vector<PyObject*> mortals;  // see lifetimes.h
  HashInputs hash_inputs;
  bool has_compared_ids_of_constants = false;  // or kept one as a key

  // What is to be done to it.
  Journal journal;
  Updates updates;
  bool has_written_to_class = false;

  // Tensors.
  Recording recording;
  Subgraph* subgraph = nullptr;  // the innermost that is being traced
  Exits exits{*this};
  Overrides overrides;
  Preview preview;
  Tallies tallies{*this};

  // Where the interpreter is.
  Frame* frame = nullptr;  // left at the innermost frame when a GraphBreak passes through
  Step steps = 0;
  Step stop_at = -1;
  bool is_resumed = false;
  bool is_dry_run = false;                          // any instruction that could have an effect breaks
  const Generator* unfinished_generator = nullptr;  // see drop_generators
  // The exception being handled: that of the thread, then one for each running generator.
  Values handled_exceptions;
  Value* initially_handled = nullptr;

  // What may make tracer.cpp trace the frames again, with other settings.
  std::set<const Tensor*> buffers_read;  // whose values are guarded
  bool wants_real_examples = false;
  std::set<const Code*> marked_constant;  // the functions under assume_constant_result that were inlined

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

  static inline std::atomic<std::size_t> note_kinds_ = 0;
  mutable std::vector<std::shared_ptr<void>> notes_;
  std::span<PyObject* const> arguments_;
  std::vector<Ref> kept_;
  std::pmr::monotonic_buffer_resource arena_;
  std::vector<std::unique_ptr<Value, Destroy>> values_;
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
