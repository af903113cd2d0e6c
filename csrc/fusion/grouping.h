// Decides which primitives share one pass over memory.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "fusion/dataflow.h"

namespace torchtrace::fusion {

// Its members count through the same `count` elements, or through the rows that those make.
struct Group {
  struct Member {
    Primitive primitive;
    bool is_per_row;  // a reduction itself is not
  };
  Size count{};
  Size row_length = 1;
  Size columns = 1;  // as of the reduction that ends it
  std::vector<Member> members{};
  std::string name{};                                  // for the profiler
  std::vector<const ir::Instruction*> instructions{};  // that it computes
  std::vector<Group> companions{};                     // in its launch on a GPU; those two cover them too

  template <typename Visit>
  void for_each_primitive(Visit&& visit) const {
    for (const Member& member : members) visit(member.primitive);
    for (const Group& companion : companions) companion.for_each_primitive(visit);
  }
};

using Work = std::variant<Group, LibraryCall>;

// In an order in which they can run.
std::vector<Work> form_groups(std::vector<Task> tasks, const std::vector<Buffer>& buffers,
                              c10::Device device);

}  // namespace torchtrace::fusion
