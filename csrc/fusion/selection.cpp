#include "fusion/selection.h"

#include <algorithm>
#include <ranges>

#include "fusion/batching.h"
#include "torch/cuda_driver.h"

namespace torchtrace::fusion {
namespace {

// Up to here, avoiding the dispatcher pays even for a call that fuses with nothing.
constexpr std::int64_t kSmallCount = 4096;

Selection group_what_is_used(const std::vector<Operation>& operations, const std::vector<Buffer>& buffers,
                             c10::Device device) {
  std::vector<bool> is_used;
  is_used.reserve(buffers.size());
  for (const Buffer& buffer : buffers) is_used.push_back(buffer.is_seen_outside());
  const auto uses = [&](BufferId buffer) { return buffer >= 0 && is_used[buffer]; };
  const auto use = [&](BufferId buffer) {
    if (buffer >= 0) is_used[buffer] = true;
  };

  std::vector<Task> tasks;
  int fused_calls = 0;
  for (int position = static_cast<int>(operations.size()) - 1; position >= 0; --position) {
    const Operation& operation = operations[position];
    const std::vector<BufferId>& results = operation.call.results;
    const bool is_used_at_all = std::ranges::any_of(results, uses) || uses(operation.call.target());
    const bool follows_recipe =
        !operation.recipe.empty() &&
        std::ranges::none_of(results | std::views::drop(operation.recipe_results), uses);
    if (follows_recipe) {
      fused_calls += is_used_at_all ? 1 : 0;
      for (const Primitive& primitive : operation.recipe | std::views::reverse) {
        if (!uses(primitive.result)) continue;
        for (const Source& source : primitive.sources) use(source.buffer);
        std::get<Primitive>(tasks.emplace_back(primitive)).operation = position;
      }
    }
    if (follows_recipe ? operation.check.has_value() : operation.must_run || is_used_at_all) {
      for (const Term& operand : operation.call.operands) use(operand.buffer);
      LibraryCall& call = std::get<LibraryCall>(tasks.emplace_back(operation.call));
      if (follows_recipe) call.unless = operation.check;
      if (follows_recipe) call.results.clear();
    }
  }
  std::ranges::reverse(tasks);
  return {form_groups(std::move(tasks), buffers, device), fused_calls};
}

// LibTorch's kernels for these handle one element at a time.
bool is_slow_in_library(const Primitive& primitive, const std::vector<Buffer>& buffers) {
  return primitive.operand_type == Type::Bool || primitive.op == Op::Where ||
         buffers[primitive.result].dtype == c10::kBool;
}

// On the CPU, a large call that shares no pass with another is better off in the kernel that was written for
// it.
bool drop_lone_recipes(const std::vector<Work>& works, std::vector<Operation>& operations,
                       const std::vector<Buffer>& buffers) {
  std::vector<bool> is_large(operations.size());
  std::vector<bool> gains(operations.size());
  for (const Work& work : works) {
    const Group* const group = std::get_if<Group>(&work);
    if (group == nullptr) continue;
    const int first = group->members.front().primitive.operation;
    for (const auto& [primitive, is_per_row] : group->members) {
      if (group->count.hint() > kSmallCount) is_large[primitive.operation] = true;
      if (primitive.operation != first) gains[primitive.operation] = gains[first] = true;
      if (is_slow_in_library(primitive, buffers)) gains[primitive.operation] = true;
    }
  }
  bool has_dropped = false;
  for (std::size_t position = 0; position < operations.size(); ++position) {
    if (!is_large[position] || gains[position] || operations[position].keeps_recipe) continue;
    operations[position].recipe.clear();
    has_dropped = true;
  }
  return has_dropped;
}

// As in "fused(mul, add, relu)", with each operator once.
std::string name_of(const Group& group, const std::vector<Operation>& operations) {
  std::vector<std::string_view> named;
  std::string name = "fused(";
  group.for_each_primitive([&](const Primitive& primitive) {
    const std::string& op = operations[primitive.operation].call.call().facts->name;
    if (std::ranges::count(named, op) > 0) return;
    name += (named.empty() ? "" : ", ") + op;
    named.emplace_back(op);
  });
  return name + ")";
}

}  // namespace

Selection select_work(std::vector<Operation> operations, const std::vector<Buffer>& buffers,
                      c10::Device device) {
  Selection selection = group_what_is_used(operations, buffers, device);
  if (device.is_cpu() && drop_lone_recipes(selection.works, operations, buffers))
    selection = group_what_is_used(operations, buffers, device);
  if (device.is_cuda() && cuda::is_preview_on())
    selection.works = share_launches(std::move(selection.works), buffers);
  for (Work& work : selection.works) {
    Group* const group = std::get_if<Group>(&work);
    if (group == nullptr) continue;
    group->name = name_of(*group, operations);
    group->for_each_primitive([&](const Primitive& primitive) {
      group->instructions.push_back(operations[primitive.operation].call.instruction);
    });
  }
  return selection;
}

}  // namespace torchtrace::fusion
