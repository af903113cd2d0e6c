#include "frame/history.h"

namespace torchtrace {
namespace {

thread_local CallScope::Call current_call;
long long last_number = 0;  // the GIL guards it

}  // namespace

CallScope::CallScope(const Session& session) : current_(current_call), outer_(current_) {
  if (current_.session != &session) current_ = {&session, ++last_number};
}

void Visits::add() {
  ++count;
  const long long call = current_call.number;
  if (std::exchange(last_call, call) != call) order = ++last_number;
}

}  // namespace torchtrace
