#include "fusion/flattener.h"

#include <algorithm>
#include <ranges>

#include "fusion/recipe.h"

namespace torchtrace::fusion {
namespace {

using Form = OperatorFacts::Form;

// Sharing a result keeps it alive for longer than eager would, so a large one is only shared with a near
// neighbour.
constexpr std::size_t kNearOperations = 8;

bool is_plain_cpu(const Layout& layout) {
  return device_of(layout.meta).is_cpu() && !layout.meta.is_conj && !layout.meta.is_neg;
}

// Their results depend on what else is in an argument's storage, and where it lies there.
bool sees_storage(const OperatorFacts& facts) {
  return facts.name.starts_with("as_strided") || facts.name.starts_with("view_") ||
         facts.name.ends_with("_scatter");
}

// Calls with one operator and equal constants come from one memoised program.
std::vector<std::int64_t> key_of(const LibraryCall& call) {
  std::vector<std::int64_t> key = {reinterpret_cast<std::intptr_t>(call.call)};
  for (const Term& term : call.operands)
    key.insert(key.end(), {term.buffer, term.buffer < 0 ? term.reg : term.offset});
  return key;
}

}  // namespace

bool Flattener::add(const Stage& stage) {
  if (stage.effects.is_random || !std::ranges::all_of(stage.program->slots, is_plain_cpu)) return false;
  const std::size_t operation_count = operations_.size();
  const std::size_t view_count = views_.size();
  const std::size_t write_count = writes_.size();
  if (std::ranges::all_of(stage.program->calls,
                          [&](const AtenCall& call) { return add_call(stage, call); })) {
    for (const int slot : stage.program->results) {
      if (tensors_.contains(stage.registers[slot])) results_.push_back(stage.registers[slot]);
    }
    return true;
  }
  for (; writes_.size() > write_count; writes_.pop_back())
    storages_[tensors_.at(writes_.back().reg).storage].buffer = writes_.back().earlier;
  operations_.resize(operation_count);
  views_.resize(view_count);
  return false;
}

bool Flattener::add_call(const Stage& stage, const AtenCall& call) {
  const auto facts = facts_of(call.op);
  if (call.op.hasTag(at::Tag::inplace_view)) return false;
  if (facts->form == Form::InPlace) return add_write(stage, call);
  if (!facts->written.empty()) return false;
  const auto is_view = [&](int slot) { return slot >= 0 && stage.program->slots[slot].base >= 0; };
  if (std::ranges::any_of(call.results, is_view))
    return facts->form == Form::View && std::ranges::all_of(call.results, is_view) && add_views(stage, call);
  return !sees_storage(*facts) && add_computation(stage, call);
}

const Flattener::Tensor& Flattener::tensor_in(const Stage& stage, int slot) {
  const int reg = stage.registers[slot];
  if (const auto found = tensors_.find(reg); found != tensors_.end()) return found->second;
  const TensorMeta& meta = stage.program->slots[slot].meta;
  const BufferId buffer = new_buffer(meta);
  buffers_[buffer].kind = Buffer::Kind::Input;
  buffers_[buffer].reg = reg;
  outside_.insert(reg);
  storages_.push_back({buffer, reg});
  return tensors_[reg] = {static_cast<int>(storages_.size()) - 1, 0, &meta};
}

BufferId Flattener::new_buffer(const TensorMeta& meta) {
  buffers_.push_back({.dtype = dtype_of(meta), .extent = extent_of(meta), .meta = &meta});
  return static_cast<BufferId>(buffers_.size()) - 1;
}

LibraryCall Flattener::resolve(const Stage& stage, const AtenCall& call) {
  LibraryCall resolved{&call};
  for_each_slot(call.parameters, [&](const Parameter& parameter) {
    const int slot = parameter.slot;
    const int reg = stage.registers[slot];
    const Layout& layout = stage.program->slots[slot];
    Term& term = resolved.operands.emplace_back();
    if (layout.is_number) {
      term = {.reg = reg, .dtype = dtype_of(layout.meta), .is_number = true};
    } else {
      const Tensor& tensor = tensor_in(stage, slot);
      term = Term::of(storages_[tensor.storage].buffer, *tensor.meta, tensor.offset);
      if (outside_.contains(reg)) term.reg = reg;
    }
    term.slot = slot;
  });
  return resolved;
}

bool Flattener::add_views(const Stage& stage, const AtenCall& call) {
  for (const int slot : call.results) {
    const Layout& layout = stage.program->slots[slot];
    const Tensor base = tensor_in(stage, layout.base);
    const Buffer& buffer = buffers_[storages_[base.storage].buffer];
    const std::int64_t offset = base.offset + layout.offset;
    const std::int64_t extent = extent_of(layout.meta);
    // as_strided can reach beyond its argument.
    const bool is_inside =
        extent == 0 || (extent_of(*base.meta) > 0 && offset >= 0 && offset + extent <= buffer.extent);
    if (!is_inside || dtype_of(layout.meta) != buffer.dtype) return false;
    tensors_[stage.registers[slot]] = {base.storage, extent == 0 ? 0 : offset, &layout.meta};
  }
  views_.push_back({&call, stage.registers.data()});
  return true;
}

bool Flattener::add_write(const Stage& stage, const AtenCall& call) {
  const int slot = call.parameters[0].slot;
  if (slot < 0) return false;
  const Tensor target = tensor_in(stage, slot);
  const Buffer earlier = buffers_[storages_[target.storage].buffer];
  Operation operation{.call = resolve(stage, call), .keeps_recipe = true};
  Term result = operation.call.operands[0];
  if (earlier.kind != Buffer::Kind::Made || result.count() != earlier.extent || !result.is_dense()) {
    return false;
  }
  for (const Term& other : operation.call.operands | std::views::drop(1)) {
    if (common_dtype(result, other) != result.dtype) return false;
    // Eager raises, or reads what it has just written.
    const bool is_same_storage = !other.is_number && tensor_in(stage, other.slot).storage == target.storage;
    if (is_same_storage && (other.sizes != result.sizes || other.strides != result.strides)) return false;
  }

  result.buffer = new_buffer(*earlier.meta);
  operation.call.results = {result.buffer};
  write_recipe(operation, {result});
  if (operation.recipe.empty()) return false;
  operations_.push_back(std::move(operation));
  writes_.push_back({stage.registers[slot], std::exchange(storages_[target.storage].buffer, result.buffer)});
  return true;
}

bool Flattener::add_computation(const Stage& stage, const AtenCall& call) {
  Operation operation{.call = resolve(stage, call), .may_fail = stage.effects.can_fail_on_data};
  std::size_t& earlier =
      known_operations_.try_emplace(key_of(operation.call), operations_.size()).first->second;
  const auto is_small = [&](BufferId buffer) {
    return buffer < 0 || buffers_[buffer].bytes() <= kLargeBytes;
  };
  const bool is_repeated =
      earlier < operations_.size() && (operations_.size() - earlier <= kNearOperations ||
                                       std::ranges::all_of(operations_[earlier].call.results, is_small));
  if (!is_repeated) {
    std::vector<Term> results;
    for (const int slot : call.results) {
      const TensorMeta* meta = slot >= 0 ? &stage.program->slots[slot].meta : nullptr;
      operation.call.results.push_back(meta != nullptr ? new_buffer(*meta) : -1);
      if (meta != nullptr) results.push_back(Term::of(operation.call.results.back(), *meta));
    }
    if (!results.empty() && results.size() == call.results.size())
      write_recipe(operation, std::move(results));
    // Batch norm writes to its statistics without saying so.
    if (stage.effects.mutates && operation.recipe.empty()) return false;
    earlier = operations_.size();
    operations_.push_back(std::move(operation));
  }

  for (std::size_t i = 0; i < call.results.size(); ++i) {
    if (call.results[i] < 0) continue;
    const int reg = stage.registers[call.results[i]];
    storages_.push_back({operations_[earlier].call.results[i], reg});
    tensors_[reg] = {static_cast<int>(storages_.size()) - 1, 0, &stage.program->slots[call.results[i]].meta};
  }
  return true;
}

void Flattener::write_recipe(Operation& operation, std::vector<Term> results) {
  const Rule::Write rule = Rule::find(operation.call.call->op);
  if (rule == nullptr || results[0].count() == 0) return;
  const std::size_t buffer_count = buffers_.size();
  Recipe recipe(operation.call, std::move(results), buffers_);
  try {
    rule(recipe);
  } catch (const std::exception&) {  // a constant that doesn't fit the dtype
    recipe.refuse_unless(false);
    operation.may_fail = true;
  }
  if (recipe.is_refused()) return buffers_.resize(buffer_count);
  operation.recipe_results = recipe.results_given();
  operation.keeps_recipe |= recipe.beats_library;
  operation.recipe = recipe.finish();
  buffers_[operation.call.results[0]].filler = recipe.filler();
}

Epilogue Flattener::plan_epilogue(const std::unordered_set<int>& released) {
  std::unordered_set<int> kept;
  std::unordered_set<int> kept_storages;
  for (const int reg : results_) {
    if (released.contains(reg) || outside_.contains(reg)) continue;
    kept.insert(reg);
    kept_storages.insert(tensors_.at(reg).storage);
  }

  Epilogue epilogue;
  std::unordered_set<int> needed = kept;
  for (const Write& write : writes_) {
    if (!kept_storages.contains(tensors_.at(write.reg).storage)) continue;
    needed.insert(write.reg);
    epilogue.written.push_back(write.reg);
  }
  std::vector<int> filled;
  for (const Epilogue::View& view : views_ | std::views::reverse) {
    const auto is_needed = [&](int slot) { return needed.contains(view.slots[slot]); };
    if (std::ranges::none_of(view.call->results, is_needed)) continue;
    epilogue.views.push_back(view);
    for (const int slot : view.call->results) filled.push_back(view.slots[slot]);
    for_each_slot(view.call->parameters,
                  [&](const Parameter& used) { needed.insert(view.slots[used.slot]); });
  }
  std::ranges::reverse(epilogue.views);

  for (const Storage& storage : storages_) {
    if (!needed.contains(storage.root) || outside_.contains(storage.root)) continue;
    Buffer& buffer = buffers_[storage.buffer];
    epilogue.roots.push_back({storage.root, storage.buffer, buffer.is_exported ? buffer.meta : nullptr});
    buffer.is_exported = true;
    filled.push_back(storage.root);
  }
  std::ranges::copy_if(filled, std::back_inserter(epilogue.dropped),
                       [&](int reg) { return !kept.contains(reg); });
  return epilogue;
}

std::int64_t Flattener::input_bytes(int reg) const {
  return outside_.contains(reg) ? buffers_[storages_[tensors_.at(reg).storage].buffer].bytes() : 0;
}

Dataflow Flattener::finish(const std::unordered_set<int>& released) {
  Epilogue epilogue = plan_epilogue(released);
  return {std::move(buffers_), std::move(operations_), std::move(epilogue)};
}

}  // namespace torchtrace::fusion
