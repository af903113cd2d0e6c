#include "trace/interpreter.h"

#include <algorithm>

#include "python/c_stack.h"
#include "python/introspection.h"
#include "python/native_function.h"
#include "trace/effects/lifetimes.h"
#include "trace/protocols/class_statements.h"
#include "trace/protocols/names.h"
#include "trace/tensors/checks.h"

namespace torchtrace {
namespace {

// Much that handles a chain of frames recurses, and resumed frames have used no C stack that would show it.
constexpr std::size_t kStackPerFrame = 4096;

bool only_chooses_a_handler(Op op) {
  constexpr std::array kOps = {Op::Nop,        Op::PopTop,        Op::Copy,       Op::Swap,
                               Op::LoadConst,  Op::LoadGlobal,    Op::BuildTuple, Op::PushExcInfo,
                               Op::PopExcept,  Op::CheckExcMatch, Op::Jump,       Op::JumpIfFalse,
                               Op::JumpIfTrue, Op::Reraise,       Op::Return};
  return std::ranges::find(kOps, op) != kOps.end();
}

class Interpreter {
 public:
  explicit Interpreter(Trace& trace) : trace_(trace), frame_(*trace.frame), stack_(frame_.stack) {}

  Resumption run(Value* thrown) {
    while (true) {
      if (thrown != nullptr) unwind(thrown);
      try {
        while (!outcome_) step();
        trace_.frame = frame_.caller;
        return *outcome_;
      } catch (const TracedException& raised) {
        thrown = raised.exception;
      }
    }
  }

 private:
  void step() {
    if (frame_.anchor == &frame_) {
      frame_.step = ++trace_.steps;
      if (frame_.step == trace_.stop_at) throw Stop{};
      if (!trace_.mortals.empty()) check_mortals(trace_);
      if (trace_.settings.check_steps.contains(frame_.step)) trace_.exits.note_check_step();
    }
    trace_.budget.count_instruction();
    if (trace_.is_dry_run && !only_chooses_a_handler(frame_.instruction().op)) unsupported("an effect");
    next_ = frame_.index + 1;
    execute(frame_.instruction());
    if (!outcome_) frame_.index = next_;
  }

  void unwind(Value* exception) {
    trace_.exits.note_unwinding(exception);
    const Handler& handler = frame_.instruction().handler;
    if (!handler.exists()) {
      // Only a real frame can add its line to the traceback of a real exception.
      if (exception->is_outside() && frame_.caller != nullptr && !trace_.exits.is_failure(exception))
        unsupported("passing on an exception that exists already");
      trace_.frame = frame_.caller;
      throw TracedException{exception};
    }
    stack_.resize(handler.depth);
    if (handler.pushes_lasti) push(trace_.lasti());
    push(exception);
    frame_.index = handler.target;
  }

  void push(Value* value) { stack_.push_back(value); }
  void push(bool value) { push(trace_.boolean(value)); }
  Value*& peek(int depth = 1) { return stack_[stack_.size() - depth]; }
  Value* pop() {
    Value* top = stack_.back();
    stack_.pop_back();
    return top;
  }
  Values pop(int count) {
    Values values(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }
  void jump_if(bool condition, const Instruction& jump) { next_ = condition ? jump.target : next_; }

  void execute(const Instruction& instruction);

  Value* bound(Value* value, int local) {
    if (value == nullptr) unsupported("the unbound variable " + str_of(frame_.code->local_names[local]));
    return value;
  }

  Value* cell_contents(int local) {
    Value* contents = bound(get_field(trace_, frame_.locals[local], "cell_contents"_py), local);
    if (frame_.caller == nullptr) name_local(trace_, contents, frame_.code->local_names[local]);
    return contents;
  }

  // left, right -- result
  template <typename Operation>
  void apply_to_two(const Operation& operation) {
    Value* right = pop();
    Value* left = pop();
    push(operation(left, right));
  }

  // start, stop -- slice
  void build_slice(int count) {
    const Values parts = pop(count);
    push(make_slice(trace_, parts[0], parts[1], count == 3 ? parts[2] : trace_.none()));
  }

  // value if not deleting, container, key --
  void store_item(bool is_deleting) {
    const Values operands = pop(2);
    set_item(trace_, operands[0], operands[1], is_deleting ? nullptr : pop());
  }

  // value if not deleting, owner --
  void store_attr(PyObject* name, bool is_deleting) {
    Value* owner = pop();
    set_attr(trace_, owner, name, is_deleting ? nullptr : pop());
  }

  void build_dict(const Values& keys, const Values& values) {
    Dict* dict = make_dict(trace_);
    for (std::size_t index = 0; index < keys.size(); ++index)
      dict_set(trace_, dict, keys[index], values[index]);
    push(dict);
  }

  void build_dict_from_pairs(int count) {
    Values keys(count);
    Values values(count);
    while (count-- > 0) {
      values[count] = pop();
      keys[count] = pop();
    }
    build_dict(keys, values);
  }

  void build_string(int count) {
    Value* text = trace_.string("");
    for (Value* part : pop(count))
      text = binary_op(trace_, static_cast<int>(BinaryOperator::Add), text, part);
    push(text);
  }

  // Calls a method of a built-in collection that a display or comprehension is filling.
  void add_to_collection(PyTypeObject& type, PyObject* method, int depth, int operands = 1) {
    const Args args = {pop(operands)};
    call(trace_, trace_.known(find_in_mro(&type, method)), args.with_first(peek(depth)));
  }

  // mapping --
  void merge_dict(int depth, bool allows_repeats) {
    Value* mapping = pop();
    auto* dict = require<Dict>(peek(depth));
    Dict* source = as<Dict>(mapping);
    if (source == nullptr || source->type != &PyDict_Type) {
      source = require<Dict>(call_stand_in(trace_, "mapping_to_dict", {mapping}));
    }
    for (const auto [key, value] : entries_of(trace_, source)) {
      if (!allows_repeats && dict_get(trace_, dict, key) != nullptr)
        unsupported("a repeated keyword argument");
      dict_set(trace_, dict, key, value);
    }
  }

  [[noreturn]] void raise_unpacking(std::size_t expected, bool is_starred, std::size_t got) {
    raise(trace_, PyExc_ValueError,
          std::string("not enough values to unpack (expected ") + (is_starred ? "at least " : "") +
              std::to_string(expected) + ", got " + std::to_string(got) + ")");
  }

  bool is_iterable(Value* value) {
    return type_attribute(trace_, type_of(value), "__iter__"_py) != nullptr ||
           type_attribute(trace_, type_of(value), "__getitem__"_py) != nullptr;
  }

  Value* pop_for_unpacking() {
    if (is_iterable(peek())) return pop();
    raise(trace_, PyExc_TypeError, "cannot unpack non-iterable " + type_name(peek()) + " object");
  }

  // The operand of a star in a call or display, whose error each Python words in its own way.
  void check_starred() {
    if (!is_iterable(peek())) unsupported("* of a " + type_name(peek()));
  }

  void unpack(std::size_t count) {
    Value* iterable = pop_for_unpacking();
    Value* iterator = get_iter(trace_, iterable);
    Values items;
    while (Value* item = next(trace_, iterator)) {
      if (items.size() == count)
        call_stand_in(trace_, "raise_too_many", {iterable, trace_.integer(std::ssize(items))});
      items.push_back(item);
    }
    if (items.size() < count) raise_unpacking(count, false, items.size());
    stack_.insert(stack_.end(), items.rbegin(), items.rend());
  }

  void unpack_starred(int before, int after) {
    const Values items = collect(trace_, pop_for_unpacking());
    if (std::ssize(items) < before + after) raise_unpacking(before + after, true, items.size());
    stack_.insert(stack_.end(), items.rbegin(), items.rbegin() + after);
    push(trace_.list({items.begin() + before, items.end() - after}));
    stack_.insert(stack_.end(), items.rend() - before, items.rend());
  }

  // two slots -- result
  void call_with(Args args) {
    Value* upper = pop();
    Value* lower = pop();
    if (lower != nullptr && upper != nullptr) args.positional.insert(args.positional.begin(), upper);
    push(call(trace_, lower != nullptr ? lower : upper, args, /*is_direct=*/true));
  }

  void call_with_stack(int count, PyObject* names) {
    Args args;
    if (names != nullptr) {
      const auto keywords = tuple_items(names);
      const Values values = pop(static_cast<int>(keywords.size()));
      for (std::size_t index = 0; index < values.size(); ++index)
        args.keywords.emplace_back(keywords[index], values[index]);
      count -= static_cast<int>(values.size());
    }
    args.positional = pop(count);
    call_with(std::move(args));
  }

  void call_unpacked(bool has_mapping) {
    Value* mapping = has_mapping ? pop() : nullptr;
    check_starred();
    Args args = {collect(trace_, pop())};
    if (mapping != nullptr) args.keywords = keywords_from(trace_, require<Dict>(mapping));
    call_with(std::move(args));
  }

  void set_function_part(Value* function, int part, Value* value) {
    switch (part) {
      case kDefaults: return set_field(trace_, function, "__defaults__"_py, value);
      case kKeywordDefaults: return set_field(trace_, function, "__kwdefaults__"_py, value);
      case kAnnotate: return set_field(trace_, function, "__annotate__"_py, value);
      case kAnnotations:
        return set_field(trace_, function, "__annotations__"_py,
                         call_stand_in(trace_, "pairs_to_dict", {value}));
      default:
        function->attributes().recipe.args.positional.back() = value;
        return set_field(trace_, function, "__closure__"_py, value);
    }
  }

  void make_function(int parts) {
    Value* code = pop();
    Value* globals = trace_.known(frame_.globals);
    Value* none = trace_.none();
    Value* function = make_object(trace_, &PyFunction_Type, as_object(&PyFunction_Type),
                                  {{code, globals, none, none, none}});
    function->real = steal_or_throw(PyFunction_New(trace_.pin(code), frame_.globals));
    set_field(trace_, function, "__code__"_py, code);
    set_field(trace_, function, "__globals__"_py, globals);
    for (int part = kAnnotate; part != 0; part >>= 1) {
      if ((parts & part) != 0) set_function_part(function, part, pop());
    }
    push(function);
  }

  void unary(UnaryOperator op) {
    const Op following = op == UnaryOperator::ToBool ? frame_.code->instructions[next_].op : Op::Nop;
    if (following == Op::JumpIfTrue || following == Op::JumpIfFalse)
      return push(decide_jump(trace_, pop(), next_));
    push(unary_op(trace_, op, pop()));
  }

  void jump_or_pop(bool condition, const Instruction& jump) {
    if (is_true(trace_, peek()) == condition) {
      next_ = jump.target;
    } else {
      pop();
    }
  }

  void for_iter(const Instruction& loop) {
    if (Value* item = next(trace_, peek())) {
      push(item);
    } else {
      pop();
      next_ = loop.target;
    }
  }

  // iterator, sent -- result. While the inner iterator yields, the frame is suspended at this instruction.
  void yield_from() {
    Value* sent = pop();
    const Resumption inner = delegate(trace_, peek(), sent, nullptr);
    if (inner.has_returned) {
      peek() = inner.value;
    } else {
      outcome_ = inner;
    }
  }

  [[noreturn]] void raise_from_stack(int count) {
    if (count == 0) {
      Value* handled = handled_exception(trace_);
      if (is_none(handled)) unsupported("raise with no exception to raise again");
      throw TracedException{handled};
    }
    Value* cause = count == 2 ? pop() : nullptr;
    Value* exception = to_exception(trace_, pop());
    if (cause != nullptr) {
      set_cause(trace_, exception, is_none(cause) ? cause : to_exception(trace_, cause));
    }
    raise(trace_, exception);
  }

  void push_exc_info() {
    Value* exception = pop();
    push(std::exchange(trace_.handled_exceptions.back(), exception));
    push(exception);
  }

  Value* special_method(Value* owner, PyObject* name) {
    Value* method = type_attribute(trace_, type_of(owner), name);
    if (method == nullptr) unsupported("a " + type_name(owner) + " without " + str_of(name));
    return bind(trace_, method, owner, type_of(owner));
  }

  void before_with() {
    Value* manager = pop();
    Value* enter = special_method(manager, "__enter__"_py);
    push(special_method(manager, "__exit__"_py));
    push(call(trace_, enter, {}));
  }

  void with_except_start(int exit_depth) {
    Value* exception = peek();
    push(call(trace_, peek(exit_depth),
              {{trace_.class_of(exception), exception, get_field(trace_, exception, "__traceback__"_py)}}));
  }

  // super, class, self -- attribute
  void load_super_attr(const Instruction& instruction) {
    const Args both = {pop(2)};
    Value* proxy = call(trace_, pop(), instruction.arg != 0 ? both : Args());
    push(get_attr(trace_, proxy, instruction.object));
  }

  // subject, class, names -- attributes or None
  void match_class(int positional_count) {
    Values operands = pop(3);
    operands.push_back(trace_.integer(positional_count));
    push(call_stand_in(trace_, "match_class", std::move(operands)));
  }

  Trace& trace_;
  Frame& frame_;
  Values& stack_;
  int next_ = 0;
  std::optional<Resumption> outcome_;
};

// NOLINTNEXTLINE(readability-function-cognitive-complexity): one case for each instruction
void Interpreter::execute(const Instruction& instruction) {
  const int arg = instruction.arg;
  PyObject* const object = instruction.object;
  Values& locals = frame_.locals;
  switch (instruction.op) {
    case Op::Nop: return;
    case Op::PopTop: pop(); return;
    case Op::PushNull: return stack_.push_back(nullptr);
    case Op::Copy: return push(peek(arg));
    case Op::Swap: return std::swap(peek(), peek(arg));

    case Op::LoadConst: return push(trace_.known(object));
    case Op::LoadLocal: return push(bound(locals[arg], arg));
    case Op::TakeLocal: return push(std::exchange(locals[arg], nullptr));
    case Op::StoreLocal: locals[arg] = pop(); return;
    case Op::DeleteLocal: bound(std::exchange(locals[arg], nullptr), arg); return;
    case Op::MakeCell: locals[arg] = make_cell(trace_, locals[arg]); return;
    case Op::LoadDeref: return push(cell_contents(arg));
    case Op::StoreDeref: return set_field(trace_, locals[arg], "cell_contents"_py, pop());
    case Op::DeleteDeref:
      cell_contents(arg);
      return set_field(trace_, locals[arg], "cell_contents"_py, nullptr);
    case Op::LoadGlobal: return push(load_global(trace_, object));
    case Op::StoreGlobal: return store_global(trace_, object, pop());
    case Op::DeleteGlobal: return store_global(trace_, object, nullptr);

    case Op::LoadAttr: return push(get_attr(trace_, pop(), object));
    case Op::StoreAttr: return store_attr(object, false);
    case Op::DeleteAttr: return store_attr(object, true);
    case Op::LoadSuperAttr: return load_super_attr(instruction);
    case Op::LoadSpecial: return push(special_method(pop(), object));
    case Op::GetSlice: build_slice(2); [[fallthrough]];
    case Op::GetItem:
      return apply_to_two([&](Value* container, Value* key) { return get_item(trace_, container, key); });
    case Op::SetSlice: build_slice(2); [[fallthrough]];
    case Op::SetItem: return store_item(false);
    case Op::DeleteItem: return store_item(true);

    case Op::Unary: return unary(static_cast<UnaryOperator>(arg));
    case Op::Binary:
      return apply_to_two([&](Value* left, Value* right) { return binary_op(trace_, arg, left, right); });
    case Op::Compare:
      return apply_to_two([&](Value* left, Value* right) { return compare(trace_, arg, left, right); });
    case Op::Is:
      return apply_to_two(
          [&](Value* left, Value* right) { return is_same(trace_, left, right) == (arg == 0); });
    case Op::Contains:
      return apply_to_two(
          [&](Value* item, Value* container) { return contains(trace_, container, item) == (arg == 0); });

    case Op::BuildTuple: return push(trace_.tuple(pop(arg)));
    case Op::BuildList: return push(trace_.list(pop(arg)));
    case Op::BuildSet: return push(make_set(trace_, pop(arg)));
    case Op::BuildDict: return build_dict_from_pairs(arg);
    case Op::BuildConstKeyDict: {
      const Values keys = items_of(trace_, pop());
      return build_dict(keys, pop(arg));
    }
    case Op::BuildSlice: return build_slice(arg);
    case Op::BuildString: return build_string(arg);
    case Op::ListAppend: return add_to_collection(PyList_Type, "append"_py, arg);
    case Op::ListExtend: check_starred(); return add_to_collection(PyList_Type, "extend"_py, arg);
    case Op::SetAdd: return add_to_collection(PySet_Type, "add"_py, arg);
    case Op::SetUpdate: return add_to_collection(PySet_Type, "update"_py, arg);
    case Op::DictAdd: return add_to_collection(PyDict_Type, "__setitem__"_py, arg, 2);
    case Op::DictUpdate: return merge_dict(arg, true);
    case Op::DictMerge: return merge_dict(arg, false);
    case Op::ListToTuple: return push(trace_.tuple(items_of(trace_, pop())));
    case Op::Unpack: return unpack(arg);
    case Op::UnpackStarred: return unpack_starred(arg & 0xFF, arg >> 8);
    case Op::Convert: return push(to_text(trace_, pop(), arg));
    case Op::Format:
      if (arg == 0) push(trace_.string(""));
      return apply_to_two([&](Value* value, Value* spec) { return format(trace_, value, spec); });

    case Op::Call: return call_with_stack(arg, object);
    case Op::CallUnpacked: return call_unpacked(arg != 0);
    case Op::MakeFunction: return make_function(arg);
    case Op::SetFunctionPart:
      return apply_to_two([&](Value* value, Value* function) {
        set_function_part(function, arg, value);
        return function;
      });
    case Op::Return: outcome_ = {pop(), true}; return;

    case Op::Jump: return jump_if(true, instruction);
    case Op::JumpIfTrue: return jump_if(decide_jump(trace_, pop(), frame_.index), instruction);
    case Op::JumpIfFalse: return jump_if(!decide_jump(trace_, pop(), frame_.index), instruction);
    case Op::JumpIfNone: return jump_if(is_none(pop()), instruction);
    case Op::JumpIfNotNone: return jump_if(!is_none(pop()), instruction);
    case Op::JumpIfTrueOrPop: return jump_or_pop(true, instruction);
    case Op::JumpIfFalseOrPop: return jump_or_pop(false, instruction);
    case Op::GetIter:
    case Op::GetYieldFromIter: return push(get_iter(trace_, pop()));
    case Op::ForIter: return for_iter(instruction);

    case Op::StartGenerator: outcome_ = {nullptr, false}; return;
    case Op::Yield: outcome_ = {pop(), false}; return;
    case Op::YieldFrom: return yield_from();
    case Op::StopIterationToError: return;  // send() does this for every version

    case Op::Raise: raise_from_stack(arg);
    case Op::Reraise: throw TracedException{pop()};
    case Op::PushExcInfo: return push_exc_info();
    case Op::PopExcept: trace_.handled_exceptions.back() = pop(); return;
    case Op::CheckExcMatch: {
      Value* classes = pop();
      return push(matches_exception(trace_, peek(), classes));
    }
    case Op::BeforeWith: return before_with();
    case Op::WithExceptStart: return with_except_start(arg);

    case Op::ImportName:
      return apply_to_two(
          [&](Value* level, Value* names) { return import_module(trace_, object, level, names); });
    case Op::ImportFrom: return push(import_from(trace_, peek(), object));

    case Op::GetLength: return push(length(trace_, peek()));
    case Op::MatchMapping: return push(PyType_HasFeature(type_of(peek()), Py_TPFLAGS_MAPPING) != 0);
    case Op::MatchSequence: return push(PyType_HasFeature(type_of(peek()), Py_TPFLAGS_SEQUENCE) != 0);
    case Op::MatchKeys: return push(call_stand_in(trace_, "match_keys", {peek(2), peek()}));
    case Op::MatchClass: return match_class(arg);

    case Op::Untraceable:
      if (!run_class_instruction(trace_, instruction)) unsupported("the instruction " + str_of(object));
  }
}

}  // namespace

void enter(Trace& trace, Frame& frame, bool is_direct) {
  Frame* caller = trace.frame;
  frame.caller = caller;
  frame.origin = nullptr;
  frame.depth = caller != nullptr ? caller->depth + 1 : 0;
  if (frame.depth > trace.settings.limits.inline_depth) {
    graph_break(Reason::Limit,
                "inline_depth_limit (" + std::to_string(trace.settings.limits.inline_depth) + ")");
  }
  if (frame.depth * kStackPerFrame > stack_room().left)
    graph_break(Reason::Limit, "inline_depth_limit, by the size of this thread's C stack");
  frame.is_resumable =
      caller == nullptr || (caller->is_resumable && is_direct && frame.owner != Owner::StandIn);
  frame.anchor =
      caller == nullptr || (frame.is_resumable && frame.owner != Owner::Library) ? &frame : caller->anchor;
  trace.frame = &frame;
}

Resumption run(Trace& trace, Value* thrown) {
  descend(trace);
  return Interpreter(trace).run(thrown);
}

}  // namespace torchtrace
