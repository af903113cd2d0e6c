#include "frame/break.h"

#include <algorithm>

#include "frame/stubs.h"
#include "python/package.h"

namespace torchtrace {
namespace {

// What a library does inside means little to the user, so this names the call on the user's own line.
GraphBreak in_users_terms(GraphBreak cause, const std::vector<Frame*>& frames) {
  const auto last_user = std::ranges::find(frames.rbegin(), frames.rend(), Owner::User, &Frame::owner);
  const auto called = std::ranges::find(last_user.base(), frames.end(), Owner::Library, &Frame::owner);
  if (called == frames.end() || cause.reason == Reason::Limit) return cause;
  const Ref name =
      call_python(package::name_of_library_call(), as_object((*called)->code->object), (*called)->globals);
  if (cause.reason == Reason::Disabled || cause.reason == Reason::Requested) cause.reason = Reason::KeptOut;
  if (cause.reason == Reason::DataDependentShape) {
    cause.detail = str_of(name) + " needs to know it";
  } else if (cause.reason == Reason::UnknownCall || cause.reason == Reason::KeptOut) {
    cause.detail = str_of(name);
  } else {
    cause.detail = (cause.detail.empty() ? "" : cause.detail + ", ") + "inside " + str_of(name);
  }
  return cause;
}

}  // namespace

Break Break::in(const Site& site, GraphBreak cause, const std::vector<Frame*>& frames) {
  Break at = {in_users_terms(std::move(cause), frames), {}};
  for (const Frame* frame : frames) {
    const PyCodeObject* code = frame->code->object;
    if (frame->owner == Owner::User)
      at.stack.push_back({Ref::create(code->co_filename), Ref::create(code->co_name), frame->line()});
  }
  if (at.stack.empty()) {
    const auto* code = reinterpret_cast<PyCodeObject*>(site.subject.code.get());
    at.stack.push_back({Ref::create(code->co_filename), Ref::create(code->co_name),
                        site.stub ? stub_of(site.stub).line : code->co_firstlineno});
  }
  return at;
}

}  // namespace torchtrace
