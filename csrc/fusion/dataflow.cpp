#include "fusion/dataflow.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "fusion/channels_last.h"
#include "fusion/recipe.h"
#include "torch/cuda_driver.h"
#include "torch/layout.h"

namespace torchtrace::fusion {
namespace {

using ir::ValueId;

class Flattener {
  using Kind = ir::Instruction::Kind;

 public:
  Flattener(const ir::Function& function, std::span<const ir::Instruction> stretch,
            const std::vector<bool>& escapes, Recipes recipes)
      : function_(function), stretch_(stretch), recipes_(recipes) {
    flow_.device = device_of(function, stretch[0]);
    if (flow_.device.is_cuda() && recipes == Recipes::Written && cuda::is_preview_on())
      own_layouts_ = choose_channels_last(function, stretch, escapes);
    // Before any recipe is written, since one may take a tensor that is never stored to for its first
    // contents.
    for (const ir::Instruction& instruction : stretch) {
      for (const ValueId id : instruction.results) {
        if (id >= 0) define(id);
      }
      if (instruction.kind == Kind::Store)
        flow_.buffers[window_of(instruction.operands[0]).buffer].is_stored_to = true;
    }
    plan_real_tensors(escapes);
  }

  Dataflow run() {
    for (const ir::Instruction& instruction : stretch_) {
      if (instruction.kind != Kind::View && instruction.kind != Kind::Record) add_operation(instruction);
    }
    return std::move(flow_);
  }

 private:
  struct Window {
    BufferId buffer;
    Size offset;
    bool is_outside;
  };

  std::shared_ptr<const TensorMeta> own_layout_of(ValueId id) const {
    const auto found = own_layouts_.find(id);
    return found != own_layouts_.end() ? found->second : nullptr;
  }

  const TensorMeta& meta_of(ValueId id) const {
    return own_layouts_.contains(id) ? *own_layout_of(id) : function_.meta(id);
  }

  BufferId new_buffer(Buffer::Kind kind, ValueId id) {
    const TensorMeta& meta = meta_of(id);
    const Size extent =
        meta.has_symbols() ? extent_of(meta.all_sizes(), meta.all_strides()) : extent_of(meta);
    flow_.buffers.push_back({.kind = kind,
                             .dtype = dtype_of(meta),
                             .extent = extent,
                             .value = id,
                             .meta = &meta,
                             .own_layout = own_layout_of(id)});
    return static_cast<BufferId>(flow_.buffers.size()) - 1;
  }

  const Window& window_of(ValueId id) {
    const auto found = windows_.find(id);
    return found != windows_.end() ? found->second
                                   : windows_[id] = {new_buffer(Buffer::Kind::Outside, id), 0, true};
  }

  void define(ValueId id) {
    const ir::Value& value = function_.values[id];
    if (value.base < 0) {
      windows_[id] = {new_buffer(Buffer::Kind::Made, id), 0, false};
      return;
    }
    const Window base = window_of(value.base);
    windows_[id] = {base.buffer, extent_of(*value.meta) == 0 ? 0 : base.offset + value.offset, false};
  }

  void plan_real_tensors(const std::vector<bool>& escapes) {
    Epilogue& epilogue = flow_.epilogue;
    for (const ir::Instruction& instruction : stretch_) {
      for (const ValueId id : instruction.results) {
        Buffer* buffer = id >= 0 && escapes[id] ? &flow_.buffers[window_of(id).buffer] : nullptr;
        if (buffer != nullptr && buffer->kind == Buffer::Kind::Made &&
            !std::exchange(buffer->is_exported, true))
          epilogue.exported.push_back(window_of(id).buffer);
      }
    }
    std::unordered_set<ValueId> on_the_way;
    const auto is_real = [&](ValueId id) { return escapes[id] || on_the_way.contains(id); };
    for (const ir::Instruction& instruction : stretch_ | std::views::reverse) {
      const bool is_made =
          instruction.kind == Kind::View && std::ranges::any_of(instruction.results, is_real);
      const bool is_counted = instruction.kind == Kind::Store &&
                              flow_.buffers[window_of(instruction.operands[0]).buffer].is_exported;
      if (is_made || is_counted) on_the_way.insert(instruction.operands[0]);
      if (is_made || instruction.kind == Kind::Record) epilogue.calls.push_back(&instruction);
      if (is_made) on_the_way.insert(instruction.results.begin(), instruction.results.end());
    }
    std::ranges::reverse(epilogue.calls);
    std::ranges::copy_if(on_the_way, std::back_inserter(epilogue.dropped),
                         [&](ValueId id) { return !escapes[id]; });
  }

  Term term_of(ValueId id) {
    const ir::Value& value = function_.values[id];
    if (value.is_number) return {.value = id, .dtype = dtype_of(*value.meta), .is_number = true};
    const Window& window = window_of(id);
    Term term = Term::of(window.buffer, meta_of(id), window.offset);
    if (window.is_outside) term.value = id;
    return term;
  }

  void add_operation(const ir::Instruction& instruction) {
    std::vector<Epilogue::Store>& stores = flow_.epilogue.stores;
    Operation operation{
        .call = {.instruction = &instruction, .earlier_stores = static_cast<int>(stores.size())},
        .must_run = must_run(function_, instruction)};
    LibraryCall& call = operation.call;
    call.operands.reserve(instruction.operands.size());
    for (const ValueId id : instruction.operands) call.operands.push_back(term_of(id));
    const auto has_own_layout = [&](ValueId id) { return own_layouts_.contains(id); };
    call.has_own_layouts = std::ranges::any_of(instruction.operands, has_own_layout) ||
                           std::ranges::any_of(instruction.results, has_own_layout);
    std::vector<Term> results;
    for (const ValueId id : instruction.results) {
      call.results.push_back(id >= 0 ? window_of(id).buffer : -1);
      if (id >= 0) results.push_back(term_of(id));
    }
    if (instruction.kind == Kind::Store) {
      const Buffer& target = flow_.buffers[call.target()];
      if (target.is_seen_outside())
        stores.push_back(
            {&instruction, target.is_exported ? instruction.operands[0] : target.value, !target.is_exported});
      if (is_copy_onto_itself(call)) return;
      if (keeps_dtype(call)) write_recipe(operation, {call.operands[0]});
      operation.keeps_recipe = true;
    } else if (!results.empty() && results.size() == call.results.size()) {
      write_recipe(operation, std::move(results));
    }
    flow_.operations.push_back(std::move(operation));
  }

  // As `x[i] += y` ends with. Operands that share a store's buffer are the very same view.
  static bool is_copy_onto_itself(const LibraryCall& store) {
    return store.call().facts->name == "copy" && store.operands.size() == 2 &&
           store.operands[1].buffer == store.target();
  }

  // Otherwise eager computes in another dtype than the target's.
  static bool keeps_dtype(const LibraryCall& store) {
    const Term& target = store.operands[0];
    return store.call().facts->name == "copy" || store.call().facts->name == "masked_fill" ||
           std::ranges::all_of(store.operands, [&](const Term& other) {
             return common_dtype(target, other) == target.dtype;
           });
  }

  void write_recipe(Operation& operation, std::vector<Term> results) {
    const Rule::Write rule = Rule::find(operation.call.call());
    if (rule == nullptr || recipes_ == Recipes::None || results[0].count() == 0) return;
    const BufferId first_result = results[0].buffer;
    const std::size_t buffer_count = flow_.buffers.size();
    Recipe recipe(operation.call, std::move(results), flow_.buffers, flow_.device.is_cuda());
    try {
      rule(recipe);
    } catch (const std::runtime_error&) {  // a constant that doesn't fit the dtype
      recipe.refuse_unless(false);
      operation.must_run = true;
    }
    if (recipe.is_refused() || (operation.call.instruction->has_effect && !recipe.check()))
      return flow_.buffers.resize(buffer_count);
    operation.check = recipe.check();
    operation.recipe_results = recipe.results_given();
    operation.keeps_recipe = recipe.beats_library;
    operation.recipe = recipe.finish();
    if (!flow_.buffers[first_result].is_stored_to) flow_.buffers[first_result].filler = recipe.filler();
  }

  const ir::Function& function_;
  std::span<const ir::Instruction> stretch_;
  Recipes recipes_;
  Layouts own_layouts_;
  Dataflow flow_;
  std::unordered_map<ValueId, Window> windows_;
};

}  // namespace

Term Term::of(BufferId buffer, const TensorMeta& meta, const Size& offset) {
  Term term{.buffer = buffer, .dtype = dtype_of(meta), .offset = offset};
  for (int dim = 0; dim < meta.rank(); ++dim) {
    term.sizes.push_back(meta.size(dim));
    term.strides.push_back(meta.stride(dim));
  }
  return term;
}

Access Term::row_major() const {
  Access access{offset};
  for (std::size_t dim = sizes.size(); dim-- > 0;) access.add_outer({sizes[dim], strides[dim]});
  return access;
}

bool Term::is_dense() const {
  auto runs = row_major().runs;
  std::ranges::sort(runs, {}, [](const auto& run) { return run.stride.hint(); });
  Access access;
  for (const auto& run : runs) access.add_outer(run);
  return access.is_contiguous();
}

Dataflow make_dataflow(const ir::Function& function, std::span<const ir::Instruction> stretch,
                       const std::vector<bool>& escapes, Recipes recipes) {
  return Flattener(function, stretch, escapes, recipes).run();
}

std::optional<Type> type_of(c10::ScalarType dtype) {
  constexpr c10::ScalarType kInOrderOfType[] = {c10::kBool, c10::kLong,    c10::kFloat, c10::kDouble,
                                                c10::kByte, c10::kChar,    c10::kShort, c10::kInt,
                                                c10::kHalf, c10::kBFloat16};
  const auto* found = std::ranges::find(kInOrderOfType, dtype);
  if (found == std::end(kInOrderOfType)) return std::nullopt;
  return static_cast<Type>(found - kInOrderOfType);
}

}  // namespace torchtrace::fusion
