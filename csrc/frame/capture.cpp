#include "frame/capture.h"

#include <algorithm>
#include <stdexcept>

#include "frame/recheck.h"
#include "python/collector.h"
#include "rewrite/rebuild.h"
#include "trace/tensors/sizes.h"

namespace torchtrace {
namespace {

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

class Capturer {
 public:
  Capturer(Session& session, Site& site, std::span<PyObject* const> arguments, TraceSettings& settings,
           Captured& result)
      : session_(session), site_(site), arguments_(arguments), settings_(settings), result_(result) {}

  // Traces until it has an exit that can be rewritten. Each round stops earlier than the one before.
  void run() {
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

 private:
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
    if (trace.updates.are_any) {
      exit_.begin_updates = Recheck::begin_updates();
      exit_.end_updates = Recheck::end_updates();
    }
    for (const Frame* frame : traced_.frames) exit_.frames.push_back(FrameShape::of(*frame, trace));
    if (!exit_.frames.empty()) plan_resumption();
    exit_.returns_extras = compiled_ && exit_.frames.empty() && !session_.may_break;
    if (compiled_) stub_of(compiled_).returns_extras = exit_.returns_extras;

    PyObject* globals = site_.start.frames.empty() ? PyFunction_GET_GLOBALS(arguments_[0])
                                                   : site_.start.frames[0].globals.get();
    Rewritten rewritten = rewrite(traced_, decode(site_.code), globals, exit_);
    entry_.function = rewritten.function;
    result_.wanted = rewritten.sources;
    result_.outline =
        std::make_unique<Outline>(site_, exit_, std::move(rewritten), trace.recording.inputs.size());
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
      const Shared<Site> next = session_.resume_site(*successors[way], site_);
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

  Session& session_;
  Site& site_;
  std::span<PyObject* const> arguments_;
  TraceSettings& settings_;
  Captured& result_;
  Traced& traced_ = result_.traced;
  std::optional<Break>& break_ = result_.ending;
  Exit& exit_ = result_.exit;
  Ref& compiled_ = result_.compiled;
  Entry& entry_ = result_.entry;
  std::optional<GraphBreak> unrebuildable_;  // until the trace that stops there has found its line
  std::string first_cause_;
};

}  // namespace

Captured capture(Session& session, Site& site, std::span<PyObject* const> arguments,
                 TraceSettings& settings) {
  Captured captured;
  Capturer(session, site, arguments, settings, captured).run();
  return captured;
}

std::shared_ptr<const GuardSet> finished_guards(Captured& captured) {
  if (!captured.entry.guards) {
    Trace& trace = *captured.traced.trace;
    guard_backends_assumptions(trace);
    trace.guard_aliasing();
    captured.entry.guards = std::make_shared<GuardSet>(std::move(trace.guards));
  }
  return captured.entry.guards;
}

}  // namespace torchtrace
