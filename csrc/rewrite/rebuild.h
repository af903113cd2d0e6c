// Bytecode that makes real what a trace only imagined: its new objects, and its changes to outside ones.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "bytecode/writer.h"
#include "trace/trace.h"

namespace torchtrace {

// A value has no real counterpart that could be made after the fact. A break at its birth gives it one.
struct CannotRebuild {
  Step birth;
  std::string what;
};

class Rebuilder {
 public:
  // `inputs` and `outputs` are the local variables that hold the values of `sources()` and `nodes()`.
  Rebuilder(Trace& trace, CodeWriter& writer, int inputs, int outputs);

  // Each calls its function. From the first to the second, or to a return, nothing releases the GIL.
  void begin_updates(PyObject* begin);
  void end_updates(PyObject* end);
  // Makes every object that `values` or the effects reach, with its aliasing and cycles, then applies the
  // effects.
  void apply_effects(const Values& values);
  // Pushes one of those values.
  void load_result(Value* value);
  // Unbinds the local variables that this has used, so that the user's code can't see them.
  void forget();

  const std::vector<SourceId>& sources() const { return sources_; }
  const std::vector<NodeId>& nodes() const { return nodes_; }

 private:
  void load(Value* value);
  void load_all(const Values& values);
  void load_indexed(int local, int index);
  void create(Value* value);
  void create_tuple(Tuple* tuple);
  void create_set(Set* set);
  void create_iterator(Iterator* iterator);
  void create_stand_in(Generator* generator);
  void prepare_result(Value* value);
  void fill(Value* value);
  void fill_dict(Value* owner, Dict* dict, PyObject* filler);
  void fill_keyed(Value* container);
  void fill_objects();
  void fill_pending();
  void prepare(Value* value);
  void prepare_text(const Value* text, const Args& args);
  void begin_call(PyObject* function);
  void call(const Recipe& recipe);
  void call_from(const Effect& effect);
  std::vector<Effect> gather_effects();
  void remember(Value* value);

  Trace& trace_;
  CodeWriter& writer_;
  int inputs_;
  int outputs_;
  std::optional<int> overwritten_;  // the local variable that holds what updates replace
  long long load_count_ = 0;
  std::vector<SourceId> sources_;
  std::vector<NodeId> nodes_;
  std::unordered_map<SourceId, int> source_positions_;
  std::unordered_map<NodeId, int> node_positions_;
  std::unordered_map<const Value*, int> locals_;
  std::unordered_map<const Value*, Value*> dict_owners_;
  Values unfilled_;
  Values unkeyed_;  // dicts and sets that lack only their entries
};

}  // namespace torchtrace
