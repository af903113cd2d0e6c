// A group stays open, and takes more members, until something outside it needs one of its results. Then it is
// closed and given its place in the order. Open groups read only what is already placed, so any two can merge
// without making a cycle.
//
// A buffer may be written more than once. Within a group all that touch it must then visit its elements in
// one order, so that a tile sees just what the tile itself has done.
#include "fusion/grouping.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "targets/cpu/kernel.h"

namespace torchtrace::fusion {
namespace {

constexpr std::size_t kMemberLimit = 512;
constexpr std::int64_t kSliver = 16;  // times smaller than what it is cut from

// Where a primitive would stand in a group.
struct Position {
  Size count;
  Size row_length;
  bool is_per_row;
  bool ends_group = false;  // with a reduction that takes many tiles, which must be the only one

  // False, with nothing changed, if the two contradict each other.
  bool combine(const Position& other) {
    const bool rows_agree =
        (row_length == other.row_length && !ends_group) || row_length == 1 || other.row_length == 1;
    if (count != other.count || is_per_row != other.is_per_row || !rows_agree) return false;
    if (row_length == 1) row_length = other.row_length;
    return true;
  }
};

class Grouper {
 public:
  Grouper(const std::vector<Buffer>& buffers, c10::Device device)
      : buffers_(buffers), has_tiles_(device.is_cpu()), producers_(buffers.size()) {}

  void add(LibraryCall call) {
    for (const Term& operand : call.operands) close(group_of(operand.buffer));
    if (call.target() >= 0) close_readers(call.target(), [](const Read& /*read*/) { return true; });
    // Should it raise, the stores before it must have been made.
    if (call.instruction->has_effect) {
      for (const BufferId buffer : std::exchange(stored_outside_, {})) close(group_of(buffer));
    }
    close_hoarders(1);
    order_.emplace_back(std::move(call));
  }

  void add(Primitive primitive) {
    const std::size_t placed = order_.size();
    const BufferId result = primitive.result;
    const bool follows_last_write = std::ranges::any_of(
        primitive.sources, [&](const Source& source) { return group_of(source.buffer) == group_of(result); });
    if (!follows_last_write || producers_[result].access != primitive.result_access) close(group_of(result));
    close_readers(result, [&](const Read& read) { return read.access != primitive.result_access; });
    std::optional<Position> position;
    while (!position) position = position_among_producers(primitive);

    const int id = merge_producers(primitive);
    close_readers(result, [&](const Read& read) { return group_of(read.reader) != id; });
    note_reads(primitive);
    Group& group = open_[id];
    group.count = position->count;
    group.row_length = position->row_length;
    group.columns = primitive.columns;
    producers_[result] = {id, position->is_per_row || primitive.is_reduction(), primitive.result_access};
    if (buffers_[result].kind == Buffer::Kind::Outside) stored_outside_.push_back(result);
    if (std::ranges::any_of(primitive.sources, [&](const Source& source) { return is_held(source.buffer); }))
      holding_.insert(id);
    group.members.push_back({std::move(primitive), position->is_per_row});
    if (position->ends_group || group.members.size() >= kMemberLimit) close(id);
    if (order_.size() > placed) close_hoarders(3);
  }

  std::vector<Work> finish() {
    while (!open_.empty()) close(open_.begin()->first);
    return std::move(order_);
  }

 private:
  struct Producer {
    int group = -1;
    bool is_per_row = false;
    Access access{};
  };

  // Of a buffer that is stored to, by the primitive whose result is `reader`.
  struct Read {
    BufferId reader;
    std::optional<Access> access;  // none if it may be of any element
  };

  void note_reads(const Primitive& primitive) {
    for (const Source& source : primitive.sources) {
      if (source.buffer < 0 || !buffers_[source.buffer].is_stored_to) continue;
      reads_[source.buffer].push_back(
          {primitive.result, primitive.op == Op::Take ? std::nullopt : std::optional(source.access)});
    }
  }

  template <typename Test>
  void close_readers(BufferId buffer, Test must_come_first) {
    if (!buffers_[buffer].is_stored_to) return;
    std::erase_if(reads_[buffer], [&](const Read& read) {
      if (must_come_first(read)) close(group_of(read.reader));
      return group_of(read.reader) < 0;
    });
  }

  // -1 unless an open group writes to the buffer.
  int group_of(BufferId buffer) const { return buffer >= 0 ? producers_[buffer].group : -1; }

  // Whether it is a large temporary that is already in memory.
  bool is_held(BufferId buffer) const {
    return buffer >= 0 && group_of(buffer) < 0 && buffers_[buffer].kind == Buffer::Kind::Made &&
           buffers_[buffer].bytes().hint() > kLargeBytes;
  }

  void close(int id) {
    if (id < 0) return;
    holding_.erase(id);
    auto entry = open_.extract(id);
    for (const Group::Member& member : entry.mapped().members) producers_[member.primitive.result].group = -1;
    order_.emplace_back(std::move(entry.mapped()));
  }

  // Nothing unless the primitive reads each element just where its producer makes it.
  std::optional<Position> position_beside(const Source& source, const Primitive& primitive) const {
    const Producer& producer = producers_[source.buffer];
    const Group& group = open_.at(producer.group);
    const Access& as_made = producer.access;
    if (primitive.op == Op::Take) return std::nullopt;
    if (source.access == as_made) return Position{group.count, group.row_length, producer.is_per_row};
    if (producer.is_per_row && as_made == Access::dense(buffers_[source.buffer].extent) &&
        source.access == as_made.repeated(group.row_length) && primitive.count == group.count)
      return Position{group.count, group.row_length, false};
    return std::nullopt;
  }

  // Nothing if it had to close a group, which may change the answer.
  std::optional<Position> position_among_producers(const Primitive& primitive) {
    const Position alone{
        primitive.count, primitive.row_length, false,
        primitive.columns != 1 || (has_tiles_ && is_less(kernels::kLongestWholeRow, primitive.row_length))};
    std::optional<Position> position;
    if (primitive.is_reduction()) position = alone;
    for (const Source& source : primitive.sources) {
      if (group_of(source.buffer) < 0) continue;
      const std::optional<Position> beside = position_beside(source, primitive);
      if (!beside || (position && !position->combine(*beside))) {
        close(group_of(source.buffer));
        return std::nullopt;
      }
      if (!position) position = beside;
    }
    return position.value_or(alone);
  }

  int merge_producers(const Primitive& primitive) {
    int id = -1;
    for (const Source& source : primitive.sources) {
      int other = group_of(source.buffer);
      if (other < 0 || other == id) continue;
      // The older group comes first, so that values are computed near their uses.
      if (id < 0 || other < id) std::swap(id, other);
      if (other < 0) continue;
      if (holding_.erase(other) > 0) holding_.insert(id);
      auto entry = open_.extract(other);
      for (Group::Member& member : entry.mapped().members) {
        producers_[member.primitive.result].group = id;
        open_[id].members.push_back(std::move(member));
      }
    }
    return id >= 0 ? id : next_id_++;
  }

  // A waiting group keeps its operands alive, which eager would have freed. One operand stands for the result
  // that eager would hold instead, unless the result is reduced or much smaller.
  void close_hoarders(std::size_t allowed) {
    std::vector<int> hoarders;
    for (const int id : holding_) {
      const Group& group = open_.at(id);
      std::set<BufferId> held;
      for (const Group::Member& member : group.members) {
        for (const Source& source : member.primitive.sources) {
          if (is_held(source.buffer)) held.insert(source.buffer);
        }
      }
      const bool reads_a_sliver = std::ranges::any_of(held, [&](BufferId buffer) {
        return kSliver * group.count.hint() < buffers_[buffer].extent.hint();
      });
      if (reads_a_sliver || held.size() + (group.row_length != 1 ? 1 : 0) > allowed) hoarders.push_back(id);
    }
    for (const int id : hoarders) close(id);
  }

  const std::vector<Buffer>& buffers_;
  bool has_tiles_;
  std::vector<Producer> producers_;
  std::map<int, Group> open_;
  std::set<int> holding_;  // the open groups that read a held buffer
  std::unordered_map<BufferId, std::vector<Read>> reads_;
  std::vector<BufferId> stored_outside_;
  std::vector<Work> order_;
  int next_id_ = 0;
};

}  // namespace

std::vector<Work> form_groups(std::vector<Task> tasks, const std::vector<Buffer>& buffers,
                              c10::Device device) {
  Grouper grouper(buffers, device);
  for (Task& task : tasks) std::visit([&](auto& work) { grouper.add(std::move(work)); }, task);
  return grouper.finish();
}

}  // namespace torchtrace::fusion
