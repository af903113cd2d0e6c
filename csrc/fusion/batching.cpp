#include "fusion/batching.h"

#include <algorithm>
#include <set>

namespace torchtrace::fusion {
namespace {

// More would take long to compile, or outgrow the 4 KB that a kernel's parameters may have.
constexpr std::size_t kMostGroups = 24;
constexpr std::size_t kMostParameters = 400;
// All the results of a launch are allocated before any of its operands is freed.
constexpr std::int64_t kMostNewBytes = 16 << 20;

// What a launch touches.
struct Reach {
  std::set<BufferId> read;
  std::set<BufferId> written;
  std::size_t parameters = 0;  // at most
  std::int64_t new_bytes = 0;

  Reach(const Group& group, const std::vector<Buffer>& buffers) {
    const auto count_parameters = [&](const Access& access) {
      parameters += access.offset.is_constant() ? 0 : 1;
      for (const auto& run : access.runs) parameters += !run.size.is_constant() + !run.stride.is_constant();
    };
    for (const Group::Member& member : group.members) {
      const Primitive& primitive = member.primitive;
      for (const Source& source : primitive.sources) {
        if (written.contains(source.buffer)) continue;
        if (source.buffer >= 0) read.insert(source.buffer);
        count_parameters(source.access);
      }
      written.insert(primitive.result);
      count_parameters(primitive.result_access);
      // Few of the values on the way reach memory.
      const Buffer& result = buffers[primitive.result];
      if (result.kind == Buffer::Kind::Made && (result.is_exported || &member == &group.members.back()))
        new_bytes += result.bytes().hint();
    }
    parameters += read.size() + written.size() + 2;
  }

  // Apart from stores, those that write to one buffer write to different parts of it.
  bool admits(const Reach& later, const std::vector<Buffer>& buffers) const {
    const auto is_written = [&](BufferId id) { return written.contains(id); };
    const auto is_overwritten = [&](BufferId id) {
      return buffers[id].is_stored_to && (read.contains(id) || written.contains(id));
    };
    return parameters + later.parameters <= kMostParameters && new_bytes + later.new_bytes <= kMostNewBytes &&
           std::ranges::none_of(later.read, is_written) &&
           std::ranges::none_of(later.written, is_overwritten);
  }

  void add(Reach later) {
    read.merge(later.read);
    written.merge(later.written);
    parameters += later.parameters;
    new_bytes += later.new_bytes;
  }
};

}  // namespace

std::vector<Work> share_launches(std::vector<Work> works, const std::vector<Buffer>& buffers) {
  std::vector<Work> launches;
  std::optional<Reach> open;  // of the last launch, while it may take more
  for (Work& work : works) {
    Group* const group = std::get_if<Group>(&work);
    std::optional<Reach> reach;
    if (group != nullptr && group->row_length == 1) reach.emplace(*group, buffers);
    if (!reach || !open || !open->admits(*reach, buffers)) {
      open = std::move(reach);
      launches.push_back(std::move(work));
      continue;
    }
    std::vector<Group>& companions = std::get<Group>(launches.back()).companions;
    companions.push_back(std::move(*group));
    open->add(*std::move(reach));
    if (companions.size() + 1 == kMostGroups) open.reset();
  }
  return launches;
}

}  // namespace torchtrace::fusion
