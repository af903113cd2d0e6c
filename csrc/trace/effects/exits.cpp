#include "trace/effects/exits.h"

#include <algorithm>
#include <unordered_set>

#include "trace/effects/handlers.h"
#include "trace/effects/states.h"
#include "trace/interpreter.h"
#include "trace/protocols/keys.h"
#include "trace/rules.h"

namespace torchtrace {
namespace {

using Kind = Value::Kind;

// Searches visit no more values than this for each turn, so that tracing stays linear.
constexpr int kVisitsPerTurn = 256;
constexpr int kVisitsPerGradient = 8;

// Errs towards no. rewrite/rebuild.cpp has the last word.
bool is_surely_rebuildable(const Value* value, bool is_in_frame) {
  if (value->kind == Kind::Iterator) {
    const auto* iterator = static_cast<const Iterator*>(value);
    const Value* container = iterator->container;
    if (!is_in_frame || iterator->original != nullptr) return false;
    if (container->kind == Kind::Dict)
      return static_cast<const Dict*>(container)->key_changes == iterator->key_changes;
    return container->kind != Kind::List ||
           iterator->position <= std::ssize(static_cast<const List*>(container)->items);
  }
  if (value->kind == Kind::Late) return static_cast<const Late*>(value)->node >= 0;
  if (value->kind == Kind::Generator) {
    const Values inner = inner_iterators(value);
    const auto is_fit = [](const Value* each) {
      return each->is_outside() || is_surely_rebuildable(each, true);
    };
    return is_in_frame && !inner.empty() && std::ranges::all_of(inner, is_fit);
  }
  if (value->type == &PyFunction_Type)
    return owner_of(decode(PyFunction_GET_CODE(value->real.get()))) != Owner::StandIn;
  if (value->kind == Kind::Address || value->kind == Kind::PendingText) return true;
  if (value->kind == Kind::Object)
    return value->attributes_or_null && value->attributes_or_null->recipe.function;
  if (value->kind != Kind::Set) return true;
  return value->type == &PySet_Type && keeps_order_when_refilled(static_cast<const Set*>(value)->keys);
}

// Finds the tensors that the trace has made and that some values lead to.
class Search {
 public:
  void add(const Value* value, bool is_in_frame = false) {
    ++visits;
    is_all_rebuildable = is_all_rebuildable && (value == nullptr || !value->is_hollow);
    if (value == nullptr || value->is_outside() || value->kind == Kind::Constant) return;
    if (value->kind == Kind::Tensor) nodes.push_back(static_cast<const Tensor*>(value)->node);
    if (value->kind == Kind::Late) nodes.push_back(static_cast<const Late*>(value)->node);
    if (value->kind == Kind::Tensor && !value->attributes_or_null) return;
    is_all_rebuildable = is_all_rebuildable && is_surely_rebuildable(value, is_in_frame);
    if (seen_.insert(value).second) pending_.push_back(value);
  }

  void add(const Frame& frame, std::size_t stack_depth) {
    for (const Value* value : frame.locals) add(value, /*is_in_frame=*/true);
    for (const Value* value : std::span(frame.stack).first(std::min(stack_depth, frame.stack.size())))
      add(value, /*is_in_frame=*/true);
  }

  void finish() {
    while (!pending_.empty()) {
      const Value* holder = pending_.back();
      pending_.pop_back();
      const Values inner = inner_iterators(holder);
      for (const Value* part : inner) add(part, /*is_in_frame=*/true);
      if (inner.empty()) for_each_reference(holder, [&](const Value* part) { add(part); });
    }
  }

  std::vector<NodeId> nodes;
  int visits = 0;
  bool is_all_rebuildable = true;

 private:
  std::unordered_set<const Value*> seen_;
  std::vector<const Value*> pending_;
};

void add_effects(const Trace& trace, Search& search) {
  for (const Effect& effect : trace.journal.effects) {
    for (const Value* item : effect.items) search.add(item);
    for (const Value* value : effect.call.args.positional) search.add(value);
    for (const auto& keyword : effect.call.args.keywords) search.add(keyword.second);
  }
  for (const List* list : trace.journal.written_lists) {
    for (const Value* item : list->items) search.add(item);
  }
  for (const auto& entry : trace.journal.context_values) search.add(entry.second);
  search.add(trace.handled_exceptions.front());
}

Search search_everything(const Trace& trace) {
  Search search;
  add_effects(trace, search);
  for (const Frame* frame = trace.frame; frame != nullptr; frame = frame->caller)
    search.add(*frame, frame->stack.size());
  search.finish();
  std::erase_if(search.nodes, [&](NodeId id) { return id < 0 || id >= trace.recording.graph.size(); });
  return search;
}

// What the effects so far would store, and the frames that a handler would go on in.
void search_for_exit(const Trace& trace, Search& search) {
  add_effects(trace, search);
  bool goes_on = false;
  for (const Frame* frame = trace.frame; frame != nullptr; frame = frame->caller) {
    const Handler handler = goes_on ? Handler() : acting_handler(*frame);
    goes_on = goes_on || handler.exists();
    if (goes_on) search.add(*frame, handler.exists() ? handler.depth : frame->stack.size());
  }
  search.finish();
}

}  // namespace

std::vector<NodeId> nodes_at_hand(const Trace& trace) { return search_everything(trace).nodes; }

void Exits::note_effect() { last_effect_step_ = trace_.current_step(); }

void Exits::note_check_step() {
  Search search = search_everything(trace_);
  at_check_step_ = std::move(search.nodes);
  can_return_to_check_step_ = search.is_all_rebuildable && generators_with_cleanup == 0;
}

bool Exits::prepare_for_check() {
  if (!first_committed_) return true;
  const Step step = trace_.current_step();
  if (last_effect_step_ == step) return false;
  check_steps.push_back(step);
  if (!trace_.settings.check_steps.contains(step)) return true;  // the next trace will know
  if (!can_return_to_check_step_) return false;
  for (const NodeId id : at_check_step_) {
    int& kept_until = trace_.recording.graph[id].exit.kept_until;
    kept_until = std::max(kept_until, next_turn() + 1);
  }
  return true;
}

NodeId Exits::add_operation(Node node, bool may_fail) {
  Graph& graph = trace_.recording.graph;
  if (trace_.subgraph != nullptr) return graph.add(std::move(node));  // the call of the subgraph has the turn
  const int turn = node.exit.turn = next_turn();
  if (failure && failure->raised == nullptr && failure->turn == turn) raise_failure();

  TryBlock block;
  for (const Frame* frame = trace_.frame; frame != nullptr && block.frame == nullptr; frame = frame->caller) {
    const Handler handler = frame->owner == Owner::User ? catching_handler(*frame) : Handler();
    if (handler.exists()) block = {frame, handler.target};
  }
  leave_try(block);

  if (first_committed_ && !(failure && failure->raised != nullptr)) {
    if (turn > searched_until_) keep_what_is_needed();
    node.exit.kept_until = searched_until_ > turn ? searched_until_ : -1;
    node.exit.newest_needed = may_fail ? newest_needed_ : -1;
    node.exit.takes_signals = is_all_rebuildable_ && can_frames_be_left();
    if (may_fail && !node.exit.takes_signals && trace_.settings.may_break)
      graph_break(Reason::TensorOperation,
                  "it may fail after a write, amid a generator or a raised exception");
  }
  return nodes_.emplace_back(graph.add(std::move(node)));
}

void Exits::keep_what_is_needed() {
  Search search;
  search_for_exit(trace_, search);
  is_all_rebuildable_ = search.is_all_rebuildable;
  // Estimating would end the stretch at each of an optimizer's writes, so gradients don't count.
  const int allowance = kVisitsPerTurn + kVisitsPerGradient * trace_.recording.gradients;
  searched_until_ = next_turn() + search.visits / allowance;
  newest_needed_ = -1;
  if (searched_until_ > next_turn()) {
    // Whatever comes to be needed before the next search is at hand now, or is made meanwhile.
    for (const Frame* frame = trace_.frame; frame != nullptr; frame = frame->caller)
      search.add(*frame, frame->stack.size());
    search.finish();
    searched_until_ = newest_needed_ = next_turn() + search.visits / allowance;
  }
  for (const NodeId id : search.nodes) {
    if (id < 0 || id >= trace_.recording.graph.size()) continue;
    ExitNotes& notes = trace_.recording.graph[id].exit;
    notes.kept_until = std::max(notes.kept_until, searched_until_);
    newest_needed_ = std::max(newest_needed_, notes.turn);
  }
}

bool Exits::can_frames_be_left() const {
  for (const Frame* frame = trace_.frame; frame != nullptr && !frame->is_resumable; frame = frame->caller) {
    if (acting_handler(*frame).exists()) return false;
  }
  return generators_with_cleanup == 0;
}

void Exits::leave_try(TryBlock next) {
  const TryBlock left = std::exchange(try_block_, next);
  if (left == next) return;
  const int start = std::exchange(try_start_, next_turn());
  if (left.frame == nullptr || nodes_.empty()) return;
  ExitNotes& last = trace_.recording.graph[nodes_.back()].exit;
  last.ends_try = true;
  last.try_start = start;
}

void Exits::raise_failure() {
  failure->raised = trace_.known(failure->exception);
  failure->context = handled_exception(trace_);
  failure->step = trace_.current_step();
  if (failure->pursuit != Failure::Pursuit::None) throw TracedException{failure->raised};
  for (; trace_.frame != nullptr; trace_.frame = trace_.frame->caller) note_unwinding(failure->raised);
  trace_.handled_exceptions = {trace_.initially_handled};
  throw Stop{};
}

void Exits::note_unwinding(const Value* exception) {
  if (!is_failure(exception)) return;
  Frame& frame = *trace_.frame;
  std::vector<Failure::Reached>& reached = failure->frames;
  if (frame.owner != Owner::StandIn && std::ranges::count(reached, &frame, &Failure::Reached::frame) == 0)
    reached.push_back({&frame, frame.line(), frame.locals});
  const Handler& handler = frame.instruction().handler;
  if (!frame.is_resumable || !handler.exists()) return;
  if (failure->pursuit == Failure::Pursuit::ToAnyHandler ||
      (failure->pursuit == Failure::Pursuit::ToHandler && kind_of(frame, handler) != HandlerKind::Passing)) {
    frame.anchor = &frame;
    trace_.stop_at = trace_.steps + 1;
  }
}

}  // namespace torchtrace
