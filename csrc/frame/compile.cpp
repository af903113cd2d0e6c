#include "frame/compile.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <stdexcept>

#include "log/log.h"
#include "python/collector.h"
#include "python/native_function.h"
#include "rewrite/rebuild.h"
#include "rewrite/rewrite.h"
#include "runtime/callable.h"
#include "torch/function_modes.h"
#include "trace/tensors/sizes.h"

namespace torchtrace {
namespace {

// A function that the hook picked up, and that has had no tensor work this many times, is left alone.
constexpr int kFruitlessCompiles = 4;

class Stopwatch {
 public:
  // The seconds since the last lap.
  double lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(last_, now)).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

// As in "1.25 ms".
std::string duration_text(double seconds) {
  const std::string milliseconds = std::to_string(seconds * 1000);
  return milliseconds.substr(0, milliseconds.find('.') + 3) + " ms";
}

// The code that the user thinks of as called. A function that the hook picked up may be a decorator's
// wrapper.
Ref called_code(const Site& site, std::span<PyObject* const> arguments) {
  constexpr int kMostDecorators = 64;  // __wrapped__ can lead in a circle
  if (!site.start.frames.empty() || site.subject.code.get() != site.code.get()) return site.subject.code;
  PyObject* function = arguments[0];
  for (int depth = 0; depth < kMostDecorators; ++depth) {
    PyObject* attributes = reinterpret_cast<PyFunctionObject*>(function)->func_dict;
    PyObject* wrapped = attributes != nullptr ? PyDict_GetItem(attributes, "__wrapped__"_py) : nullptr;
    if (wrapped == nullptr || !PyFunction_Check(wrapped)) break;
    function = wrapped;
  }
  return Ref::create(PyFunction_GET_CODE(function));
}

bool may_pass(Reason reason) { return reason == Reason::OperationRaises || reason == Reason::FirstUse; }

std::string resume_reason(const Break& at, Op op, Way way) {
  if (way == kRaises) return at.cause.text() + "; it raised";
  const bool jumps_if_true = op == Op::JumpIfTrue || op == Op::JumpIfTrueOrPop;
  if (jumps_if_true || op == Op::JumpIfFalse || op == Op::JumpIfFalseOrPop) {
    return at.cause.text() + (jumps_if_true == (way == kJumps) ? ": true" : ": false");
  }
  return at.cause.text() + (way == kJumps ? "; it is exhausted" : "");
}

int resume_line(const FrameShape& shape) {
  const Code& code = decode(shape.code);
  const auto located =
      std::ranges::find_if(std::span(code.instructions).subspan(shape.index),
                           [](const Instruction& instruction) { return instruction.position.line >= 0; });
  return located != std::span(code.instructions).end() ? located->position.line : code.object->co_firstlineno;
}

void adopt(PyObject* parent, PyObject* child) {
  std::vector<Ref>& children = stub_of(parent).children;
  if (std::ranges::find(children, child, &Ref::get) == children.end()) children.push_back(Ref::create(child));
}

// The entry is in the cache by now, so one callback's exception must not leave other stubs unannounced.
void announce_all(std::span<const Ref> stubs) {
  std::exception_ptr first_failure;
  for (const Ref& stub : stubs) {
    try {
      announce(stub);
    } catch (const PythonError& error) {
      if (!first_failure || !error.matches(PyExc_Exception)) first_failure = std::current_exception();
    }
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

class Compilation {
 public:
  Compilation(Session& session, Site& site, std::span<PyObject* const> arguments,
              std::vector<Difference> causes = {})
      : session_(session),
        options_(session.options),
        site_(site),
        arguments_(arguments),
        called_(called_code(site, arguments)) {
    const auto* code = reinterpret_cast<PyCodeObject*>(called_.get());
    record_.function = {Ref::create(code->co_filename), Ref::create(code->co_qualname), code->co_firstlineno};
    record_.is_recompile =
        !causes.empty() || std::ranges::any_of(site.history.traces, [&](const auto& earlier) {
          return is_for_this_function(*earlier);
        });
    record_.differences = std::move(causes);
    settings_.options = options_;
    settings_.limits = read_limits();
    settings_.may_break = session.may_break;
  }

  void run() {
    if (!options_ || !may_recompile()) return;
    try {
      capture();
    } catch (const PythonError& error) {
      if (error.matches(PyExc_RecursionError))
        return;  // the frame itself may need less depth than tracing it
      if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
      return fail(error.what());
    } catch (const std::logic_error& error) {
      return fail(error.what());
    }
    if (break_ && break_->cause.reason == Reason::Limit) return give_up(session_, site_, *break_);
    if (break_ && !session_.may_break) throw_graph_break_error(*break_);
    ++site_.compile_count;
    if (break_) log_break(*break_);
    record_.trace_seconds = stopwatch_.lap();
    const std::string backend = compiled_ ? ", backend " + compile_graph() : "";
    log_timing(site_, function_name(),
               "tracing and rewriting " + duration_text(record_.trace_seconds) + backend);
    if (!session_.is_retired()) install();
  }

  std::string function_name() const { return str_of(decode(own_code()).object->co_name); }

  bool has_read_data() const { return traced_.trace && traced_.trace->recording.reads_data; }

  // Whether the graph is more general than the user asked for.
  bool has_generalised() const {
    return traced_.trace && traced_.trace->recording.is_generalised &&
           settings_.numbers_vary == Variation::OnceSeen;
  }

 private:
  // A graph belongs to the function that it resumes, or else to the one that was called.
  const Ref& own_code() const { return site_.stub ? site_.start.frames.back().code : called_; }

  bool is_for_this_function(const TraceRecord& other) const {
    return other.function.function.get() == record_.function.function.get() &&
           other.function.line == record_.function.line;
  }

  std::string backend_lap() { return duration_text(record_.backend_seconds = stopwatch_.lap()); }

  void fail(const std::string& what) {
    report_internal_fault(site_, function_name(), what);
    site_.history.obstacle = Break::in(site_, {Reason::Unsupported, "torchtrace failed with " + what});
    site_.is_closed = true;
  }

  // Finds out why the nearest entry doesn't fit, and learns from that which numbers vary.
  bool may_recompile() {
    std::vector<Difference> nearest;
    for (const auto& entry : std::vector(site_.entries)) {
      auto found = differences(*entry->guards, arguments_, FunctionModesSuspended::modes_of_call());
      for (const Difference& difference : found)
        site_.varying.insert(difference.varied.begin(), difference.varied.end());
      if (record_.is_recompile && !is_for_this_function(*entry->record)) continue;
      if (nearest.empty() || (!found.empty() && found.size() < nearest.size())) nearest = std::move(found);
    }
    std::erase_if(site_.entries, [](const auto& entry) { return entry->guards->is_stale(); });
    if (!nearest.empty()) log_recompile(site_, function_name(), nearest);
    if (record_.is_recompile)
      record_.differences.insert(record_.differences.end(), nearest.begin(), nearest.end());
    const Ref dynamic = site_.stays_static ? make_bool(false) : attribute(options_, "dynamic");
    settings_.reads_data = !site_.reads_no_data && attribute(options_, "reads_data").get() == Py_True;
    settings_.makes_guesses = !site_.has_guessed_wrong;
    settings_.says_where_it_stops = attribute(options_, "says_where_it_stops").get() == Py_True;
    settings_.captures_steps = attribute(options_, "captures_steps").get() == Py_True;
    settings_.follows_tallies = settings_.captures_steps;
    settings_.varying = site_.varying;
    settings_.numbers_vary = dynamic.get() == Py_True    ? Variation::Always
                             : dynamic.get() == Py_False ? Variation::Never
                                                         : Variation::OnceSeen;

    if (site_.interest != Site::Interest::Unknown && !site_.has_graph &&
        site_.compile_count >= kFruitlessCompiles) {
      site_.is_closed = true;
    } else if (site_.compile_count >= settings_.limits.recompiles) {
      const std::string cause = nearest.empty() ? "" : "; last, " + to_string(nearest.front());
      give_up(
          session_, site_,
          Break::in(site_, {Reason::Limit, "recompile_limit (" + std::to_string(settings_.limits.recompiles) +
                                               ")" + cause}));
    }
    return !site_.is_closed;
  }

  // Traces until it has an exit that can be rewritten. Each round stops earlier than the one before.
  void capture() {
    const CollectorPause pause;
    for (Step stop_at = -1;;) {
      traced_ = {};  // so that two traces never take up memory at once
      traced_ = trace_frames(site_.start, arguments_, settings_, stop_at);
      if (varies_more_counters()) continue;
      const Step earlier = try_exit();
      if (earlier < 0) return;
      if (earlier == 0 || (stop_at >= 0 && earlier >= stop_at))
        throw std::logic_error("no place to break at: " + break_->cause.text());
      stop_at = earlier;
    }
  }

  bool varies_more_counters() {
    if (traced_.ending == Traced::Ending::Broke || settings_.numbers_vary == Variation::Never) return false;
    const std::size_t count = settings_.varying.size();
    for (const std::string& name : counters_to_vary(*traced_.trace)) {
      settings_.varying.insert(name);
      site_.varying.insert(name);
    }
    return settings_.varying.size() > count;
  }

  // The step to stop at next time, or -1 if this trace will do.
  Step try_exit() {
    if (traced_.ending == Traced::Ending::Broke) {
      break_ = Break::in(site_, *traced_.cause, traced_.frames);
      if (traced_.cause->reason == Reason::Limit || !session_.may_break) return -1;
      if (may_pass(traced_.cause->reason)) entry_.preconditions.push_back(std::move(traced_.trace->guards));
      return traced_.break_step;
    }
    // A reason that was found at the end of a trace has no line until one stops there.
    if (traced_.ending == Traced::Ending::Stopped && break_ &&
        (break_->cause.reason == Reason::SharedCounter || break_->cause.reason == Reason::SharedGradient))
      break_ = Break::in(site_, break_->cause, traced_.frames);
    if (traced_.ending == Traced::Ending::Stopped && unrebuildable_) {
      break_ = Break::in(site_, *std::exchange(unrebuildable_, std::nullopt), traced_.frames);
    }
    // A frame that is going to raise runs in CPython, which gives the exception its true traceback.
    if (traced_.ending == Traced::Ending::Raised) return -1;
    try {
      write_exit();
      return -1;
    } catch (const CannotRebuild& obstacle) {
      unrebuildable_ = {Reason::CannotRebuild, obstacle.what + first_cause()};
      return obstacle.birth;
    } catch (const GraphBreak& cause) {
      break_ = Break::in(site_, {Reason::Limit, cause.detail});
      return -1;
    }
  }

  // Without that break, the object would not have to outlive anything.
  std::string first_cause() {
    if (break_ && break_->cause.reason != Reason::CannotRebuild) {
      const SourceLine& at = break_->stack.back();
      first_cause_ = ", for the break in " + str_of(at.function) + " at line " + std::to_string(at.line) +
                     " (" + break_->cause.text() + ")";
    }
    return first_cause_;
  }

  void write_exit() {
    Trace& trace = *traced_.trace;
    compiled_ = trace.recording.tensor_operations > 0
                    ? make_stub({.subject = site_.subject, .parent = site_.stub})
                    : Ref();
    exit_ = {.compiled_stub = compiled_};
    for (const Frame* frame : traced_.frames) exit_.frames.push_back(FrameShape::of(*frame, trace));
    if (!exit_.frames.empty()) plan_resumption();
    exit_.returns_extras = compiled_ && exit_.frames.empty() && !session_.may_break;
    if (compiled_) stub_of(compiled_).returns_extras = exit_.returns_extras;

    PyObject* globals = site_.start.frames.empty() ? PyFunction_GET_GLOBALS(arguments_[0])
                                                   : site_.start.frames[0].globals.get();
    Rewritten rewritten = rewrite(traced_, decode(site_.code), globals, exit_);
    entry_.function = rewritten.function;
    wanted_ = rewritten.sources;
    outline_ = std::make_unique<Outline>(site_, exit_, std::move(rewritten), trace.recording.inputs.size());
    entry_.resumes = !exit_.frames.empty();
  }

  void plan_resumption() {
    // Once the program holds a frame object, that frame has to be the one that goes on.
    const bool is_inspected = break_->cause.reason == Reason::InspectsFrame;
    exit_.runs_instruction = !is_inspected && break_->cause.reason != Reason::Lifetime &&
                             break_->cause.reason != Reason::SharedCounter;
    const Successors successors =
        exit_.runs_instruction ? successors_of(exit_.frames)
                               : Successors{Start{.frames = exit_.frames, .is_left_to_python = is_inspected}};
    for (const Way way : {kFallsThrough, kJumps, kRaises}) {
      if (!successors[way]) continue;
      const std::shared_ptr<Site> next = session_.resume_site(*successors[way], site_);
      if (!next->stub || stub_of(next->stub).number == 0) {
        const FrameShape& shape = next->start.frames.back();
        const PyCodeObject* code = decode(shape.code).object;
        if (!next->stub)
          next->stub = make_stub({.kind = Stub::Kind::Resume,
                                  .subject = site_.subject,
                                  .function = Ref::create(code->co_name),
                                  .filename = Ref::create(code->co_filename),
                                  .line = resume_line(shape),
                                  .site = next});
        stub_of(next->stub).reason = resume_reason(*break_, exit_.frames.back().instruction().op, way);
      }
      exit_.resume_stubs[way] = next->stub;
    }
  }

  // A graph starts at its first operation in its own function.
  void locate(Stub& stub) const {
    const PyCodeObject* code = decode(own_code()).object;
    stub.function = Ref::create(code->co_name);
    stub.filename = Ref::create(code->co_filename);
    stub.line = site_.stub ? stub_of(site_.stub).line : code->co_firstlineno;
    const auto first =
        std::ranges::find_if(stub.graph.nodes(), [](const Node& node) { return node.origin != nullptr; });
    if (first == stub.graph.nodes().end()) return;
    for (const Origin* origin = first->origin.get(); origin != nullptr; origin = origin->caller.get()) {
      if (origin->function.get() == code->co_name && origin->filename.get() == code->co_filename)
        stub.line = origin->line;
    }
  }

  // Returns how long it took.
  std::string compile_graph() {
    Trace& trace = *traced_.trace;
    Stub& stub = stub_of(compiled_);
    stub.call.emplace(trace);
    stub.graph = std::move(trace.recording.graph);
    if (!has_symbols(trace)) stub.guards = finished_guards();  // a backend can add to those on symbols
    locate(stub);
    enroll(session_, compiled_);

    std::vector<Ref> examples;
    examples.reserve(trace.recording.inputs.size());
    for (const SourceId input : trace.recording.inputs) examples.push_back(trace.examples[input]);
    try {
      if (attribute(options_, "is_plain_native").get() == Py_True)
        return compile_natively(stub, torchtrace::make_tuple(examples));
      stub.compiled = run_backend(stub, std::move(examples));
      return backend_lap();
    } catch (...) {
      --site_.compile_count;
      std::erase_if(session_.stubs, [&](const Ref& other) { return other.get() == compiled_.get(); });
      throw;
    }
  }

  std::string compile_natively(Stub& stub, PyObject* examples) {
    const NativeOptions options = {attribute(options_, "uses_cuda_graphs").get() == Py_True,
                                   attribute(options_, "freezes_weights").get() == Py_True};
    stub.compiled =
        make_callable(Executor(Script(stub.graph, nullptr), tuple_items(examples), stub.name, options));
    return backend_lap() + " (" + std::to_string(executor_of(stub.compiled)->account().python_operations) +
           " of " + std::to_string(stub.graph.operation_count()) + " operations call back into Python)";
  }

  // A backend may run the graph, which must not harm the caller.
  Ref run_backend(Stub& stub, std::vector<Ref> examples) const {
    for (const int position : stub.call->written()) examples[position] = copy_of(examples[position]);
    const Isolation isolation;
    // The trace has inlined their __torch_function__. Otherwise the protocol stays on, for FX's proxies.
    std::optional<SubclassesDisabled> plain_tensors;
    const auto is_subclass = [](const Ref& input) {
      return is_tensor_type(Py_TYPE(input.get())) && !is_plain_tensor(input);
    };
    if (std::ranges::any_of(examples, is_subclass)) plain_tensors.emplace();
    PyObject* module = graph_module_of(stub, tuple_items(torchtrace::make_tuple(examples)));
    std::vector<Ref> written;
    for (const int position : stub.call->written()) written.push_back(make_int(position));
    check(PyObject_SetItem(attribute(module, "meta"), "written_inputs"_py, torchtrace::make_tuple(written)));
    annotate_symbols(*traced_.trace, stub.graph, module);
    return call_python(attribute(options_, "compile"), module, make_list(examples));
  }

  std::shared_ptr<const GuardSet> finished_guards() {
    if (!entry_.guards) {
      guard_backends_assumptions(*traced_.trace);
      traced_.trace->guard_aliasing();
      entry_.guards = std::make_shared<GuardSet>(std::move(traced_.trace->guards));
    }
    return entry_.guards;
  }

  std::shared_ptr<TraceRecord> finished_record() {
    if (compiled_) record_.stub = stub_of(compiled_).name;
    record_.ending = break_;
    record_.raises = !entry_.function;
    for (const Ref& next : exit_.resume_stubs) {
      if (next) record_.successors.emplace_back(stub_of(next).site);
    }
    return std::make_shared<TraceRecord>(std::move(record_));
  }

  void install() {
    entry_.checker = std::make_unique<Checker>(finished_guards(), std::move(wanted_));
    entry_.compiled = compiled_;
    entry_.settings = settings_;
    entry_.lacks_mortals = traced_.trace->is_resumed && traced_.trace->mortals.empty();
    entry_.needs_recheck = compiled_ && traced_.trace->updates.are_any;
    std::vector<Ref> fresh;
    if (compiled_) {
      stub_of(compiled_).outline = std::move(outline_);
      site_.has_graph = true;
      stub_of(compiled_).guards = entry_.guards;
      fresh.push_back(compiled_);
      if (site_.stub) adopt(site_.stub, compiled_);
    }
    const Ref parent = compiled_ ? compiled_ : site_.stub;
    for (const Way way : {kFallsThrough, kJumps, kRaises}) {
      const Ref& next = exit_.resume_stubs[way];
      if (!next) continue;
      Stub& stub = stub_of(next);
      if (stub.number == 0 && !stub.parent) stub.parent = parent;
      if (stub.number == 0 && way == kRaises) continue;  // few are ever reached, so it is named when it is
      if (stub.number == 0) enroll(session_, fresh.emplace_back(next));
      if (parent) adopt(parent, next);
    }
    entry_.record = site_.history.traces.emplace_back(finished_record());
    site_.entries.insert(site_.entries.begin(), std::make_shared<Entry>(std::move(entry_)));
    const auto installed = site_.entries.front();
    installed->record->entry = installed;
    announce_all(fresh);
    log_compilation(site_, function_name(), *installed, compiled_ ? &stub_of(compiled_) : nullptr,
                    outline_.get());
    if (compiled_ &&
        std::getenv("TORCHTRACE_DUMP") != nullptr)  // NOLINT(concurrency-mt-unsafe): under the GIL
      call_python(global<"torchtrace._inspect.dump", "save_stub">(), compiled_);
  }

  Session& session_;
  const Ref options_;  // the session drops its own if reset() is called meanwhile
  Site& site_;
  std::span<PyObject* const> arguments_;
  Ref called_;
  TraceRecord record_;
  TraceSettings settings_;
  Stopwatch stopwatch_;

  Traced traced_;
  std::optional<Break> break_;
  std::optional<GraphBreak> unrebuildable_;  // until the trace that stops there has found its line
  std::string first_cause_;
  Exit exit_;
  Ref compiled_;
  Entry entry_;
  std::vector<SourceId> wanted_;
  std::unique_ptr<Outline> outline_;
};

}  // namespace

Limits read_limits() {
  const auto read = [](const char* name) {
    return PyLong_AsLongLong(attribute(global<"torchtrace._base.config", "config">(), name));
  };
  return {read("recompile_limit"), read("instruction_limit"), read("node_limit"), read("inline_depth_limit")};
}

void compile(Session& session, Site& site, std::span<PyObject* const> arguments) {
  // A reset() in the meantime can't drop what is added to the session after it.
  struct Tidy {
    Session& session;
    ~Tidy() {
      if (session.is_retired()) session.retire();
    }
  } const tidy = {session};
  for (std::vector<Difference> causes;;) {
    Compilation compilation(session, site, arguments, causes);
    try {
      return compilation.run();
    } catch (const PythonError& error) {
      const bool reads_data = compilation.has_read_data() && session.may_break;
      if (!error.matches(global<"torchtrace._base.errors", "BackendError">()) ||
          !(reads_data || compilation.has_generalised())) {
        throw;
      }
      causes = {
          {"the backend", reads_data ? "given a graph that reads data" : "given a generalised graph",
           std::string(reads_data ? "given several, after " : "given static ones, after ") + error.what()}};
      log_recompile(site, compilation.function_name(), causes);
      site.stays_static |= !reads_data;
      site.reads_no_data = session.may_break;
    }
  }
}

void give_up(const Session& session, Site& site, const Break& at) {
  if (!session.may_break) throw_graph_break_error(at);
  site.is_closed = true;
  site.history.obstacle = at;
  log_break(at);
  if (at.cause.reason == Reason::Limit) warn_of_limit(at);
}

}  // namespace torchtrace
