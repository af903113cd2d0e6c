#include "frame/break.h"

#include "frame/stubs.h"

namespace torchtrace {

Break Break::in(const Site& site, GraphBreak cause, const std::vector<Frame*>& frames) {
  Break at = {std::move(cause), {}};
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
