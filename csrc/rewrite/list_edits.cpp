#include "rewrite/list_edits.h"

#include <algorithm>
#include <ranges>

#include "rewrite/runtime.h"

namespace torchtrace {
namespace {

using Items = std::span<Value* const>;

// An item that was looked at is another Value with the same source.
bool is_same_item(const Value* before, const Value* after) {
  return before == after || (before->is_outside() && before->source == after->source);
}

std::size_t common_length(const auto& before, const auto& after) {
  return std::ranges::mismatch(before, after, is_same_item).in1 - before.begin();
}

// How many items were taken from the front, if all the others are still there, in order and in front.
std::optional<std::size_t> taken_from_front(Items before, Items after) {
  if (before.empty()) return 0;
  if (after.empty()) return std::nullopt;
  const auto first =
      std::ranges::find_if(before, [&](const Value* item) { return is_same_item(item, after[0]); });
  const Items rest(first, before.end());
  if (rest.empty() || common_length(rest, after) != rest.size()) return std::nullopt;
  return before.size() - rest.size();
}

}  // namespace

std::vector<Effect> edits_of(Trace& trace, List* list, Items before, Items after) {
  std::vector<Effect> edits;
  const auto add = [&](PyObject* function, Values args, Items items) {
    args.insert(args.end(), items.begin(), items.end());
    edits.push_back({{Ref::create(function), {std::move(args)}}});
  };
  const auto replace = [&](std::size_t start, std::size_t count, Items items) {
    const auto number = [&](std::size_t value) { return trace.integer(static_cast<long long>(value)); };
    if (count > 0 || !items.empty())
      add(runtime::replace_items(), {list, number(start), number(count)}, items);
  };

  if (const auto taken = taken_from_front(before, after)) {
    replace(0, *taken, {});
    const Items added = after.subspan(before.size() - *taken);
    if (!added.empty()) add(runtime::append_items(), {list}, added);
    return edits;
  }
  const std::size_t start = common_length(before, after);
  before = before.subspan(start);
  after = after.subspan(start);
  const std::size_t kept = common_length(before | std::views::reverse, after | std::views::reverse);
  replace(start, before.size() - kept, after.first(after.size() - kept));
  return edits;
}

}  // namespace torchtrace
