#include "runtime/pieces.h"

#include <algorithm>
#include <set>

namespace torchtrace {
namespace {

// In launches of our own kernels.
constexpr int kCostOfLibraryCall = 4;
constexpr int kCostOfReplay = 3;

std::vector<fusion::BufferId> buffers_of(const Job& job) {
  std::vector<fusion::BufferId> buffers;
  if (const auto* kernel = std::get_if<cuda::GeneratedKernel>(&job.work)) {
    buffers = kernel->tensors;
    buffers.insert(buffers.end(), kernel->numbers.begin(), kernel->numbers.end());
  } else {
    const auto& call = std::get<fusion::LibraryCall>(job.work);
    buffers = call.results;
    for (const fusion::Term& operand : call.operands) buffers.push_back(operand.buffer);
  }
  std::erase(buffers, -1);
  return buffers;
}

bool are_constant(std::span<const Size> sizes) { return std::ranges::all_of(sizes, &Size::is_constant); }

bool has_symbolic_size(const ir::Parameter& parameter) {
  return parameter.kind == ir::Parameter::Kind::Size ||
         std::ranges::any_of(parameter.items, has_symbolic_size);
}

bool depends_on_symbols(const Job& job) {
  if (const auto* kernel = std::get_if<cuda::GeneratedKernel>(&job.work)) return !are_constant(kernel->sizes);
  const auto& call = std::get<fusion::LibraryCall>(job.work);
  return std::ranges::any_of(call.call().parameters, has_symbolic_size) ||
         std::ranges::any_of(call.operands, [](const fusion::Term& term) {
           return !term.offset.is_constant() || !are_constant(term.sizes) || !are_constant(term.strides);
         });
}

// An operator that has an effect on the host, or that nothing is known of, must be called each time.
bool only_launches(const Job& job) {
  const auto* call = std::get_if<fusion::LibraryCall>(&job.work);
  if (call == nullptr) return true;
  const OperatorFacts& facts = *call->call().facts;
  // In a derivative, none is said to have an effect.
  const bool may_raise =
      call->instruction->has_effect || facts.has(OperatorFacts::kChecksData) || !facts.is_known;
  return (!may_raise || facts.has(OperatorFacts::kAssertsOnDevice)) &&
         !facts.has(OperatorFacts::kWorksOnHost) &&
         std::ranges::none_of(call->operands, &fusion::Term::is_number);
}

// What a library call allocates for itself stays in the pool, unseen by its limit. A call that may take much
// also runs for longer than it takes to launch.
bool may_take_much_memory(const Job& job, const Schedule& schedule, SymbolValues symbols) {
  constexpr std::int64_t kManyElements = 1 << 24;
  const auto* call = std::get_if<fusion::LibraryCall>(&job.work);
  if (call == nullptr || job.product) return false;
  const std::vector<fusion::Term>& operands = call->operands;
  const auto is_large = [&](const Size& count) { return count.at(symbols) > kManyElements; };
  if (call->call().facts->name == "scaled_dot_product_attention") {
    const auto queries = std::span(operands[0].sizes).first(operands[0].sizes.size() - 1);
    if (is_large(product_of(queries) * operands[1].sizes.rbegin()[1])) return true;
  }
  return std::ranges::any_of(buffers_of(job), [&](fusion::BufferId id) {
    return schedule.buffers[id].kind == fusion::Buffer::Kind::Made && is_large(schedule.buffers[id].extent);
  });
}

// A library call that is not replayed may put its results anywhere, and they are then copied to where a
// recording reads them. One such copy costs less than the gaps between launches would.
int copies_for(std::span<const Job> jobs, Pieces::Span span, const Pieces& earlier) {
  const std::size_t after_last = earlier.spans.empty() ? 0 : earlier.spans.back().end;
  std::set<fusion::BufferId> elsewhere;
  for (const Job& job : jobs.subspan(after_last, span.first - after_last)) {
    const auto* call = std::get_if<fusion::LibraryCall>(&job.work);
    if (call != nullptr && !job.out_overload) elsewhere.insert(call->results.begin(), call->results.end());
  }
  int count = 0;
  for (const Job& job : jobs.subspan(span.first, span.end - span.first)) {
    for (const fusion::BufferId id : buffers_of(job)) count += static_cast<int>(elsewhere.erase(id));
  }
  return std::max(count - 1, 0);
}

std::int64_t peak_bytes(const Schedule& schedule, const std::vector<bool>& is_pinned, SymbolValues symbols) {
  std::vector<std::int64_t> held(schedule.blocks.size());
  std::int64_t alive = 0;
  std::int64_t peak = 0;
  for (const Job& job : schedule.jobs) {
    for (const fusion::BufferId id : buffers_of(job)) {
      if (!is_pinned[id]) continue;
      const std::int64_t bytes = schedule.buffers[id].bytes().at(symbols);
      alive += bytes - std::exchange(held[schedule.block_of[id]], bytes);
    }
    peak = std::max(peak, alive);
    for (const int block : job.released_blocks) alive -= held[block];
  }
  return peak;
}

}  // namespace

Pieces cut_into_pieces(const Schedule& schedule, const std::vector<bool>& is_steady, SymbolValues symbols,
                       bool fixes_symbols) {
  const auto stays = [&](fusion::BufferId id) {
    const fusion::Buffer& buffer = schedule.buffers[id];
    switch (buffer.kind) {
      case fusion::Buffer::Kind::Outside: return static_cast<bool>(is_steady[id]);
      case fusion::Buffer::Kind::Number: return fixes_symbols && buffer.size.has_value();
      default:
        return !buffer.is_exported &&
               (fixes_symbols ||
                (buffer.extent.is_constant() && (buffer.meta == nullptr || !buffer.meta->has_symbols())));
    }
  };
  const auto can_be_replayed = [&](const Job& job) {
    return only_launches(job) && (fixes_symbols || !depends_on_symbols(job)) &&
           std::ranges::all_of(buffers_of(job), stays) && !may_take_much_memory(job, schedule, symbols);
  };

  Pieces pieces{.is_pinned = std::vector<bool>(schedule.buffers.size())};
  const std::vector<Job>& jobs = schedule.jobs;
  for (std::size_t first = 0, end = 0; first < jobs.size(); first = end + 1) {
    int cost = 0;
    for (end = first; end < jobs.size() && can_be_replayed(jobs[end]); ++end)
      cost += std::holds_alternative<fusion::LibraryCall>(jobs[end].work) ? kCostOfLibraryCall : 1;
    const int saving = cost - kCostOfReplay;
    if (saving <= 0 || saving <= kCostOfLibraryCall * copies_for(jobs, {first, end}, pieces)) continue;
    pieces.spans.push_back({first, end});
    for (const Job& job : std::span(jobs).subspan(first, end - first)) {
      for (const fusion::BufferId id : buffers_of(job))
        pieces.is_pinned[id] = schedule.buffers[id].kind == fusion::Buffer::Kind::Made;
    }
  }
  pieces.bytes = peak_bytes(schedule, pieces.is_pinned, symbols);
  return pieces;
}

}  // namespace torchtrace
