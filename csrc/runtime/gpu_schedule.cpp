#include "runtime/gpu_schedule.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <algorithm>

namespace torchtrace {
namespace {

// The settings by which libraries choose kernels, beside those in Modes. A recording has the choices built
// in.
std::uint64_t library_settings() {
  at::Context& context = at::globalContext();
  std::uint64_t packed = 0;
  const auto add = [&](auto setting) { packed = packed * 1031 + static_cast<std::uint64_t>(setting); };
  for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV})
    add(context.float32Precision(at::Float32Backend::CUDA, op));
  add(context.allowFP16ReductionCuBLAS());
  add(context.allowBF16ReductionCuBLAS());
  add(context.allowFP16AccumulationCuBLAS());
  add(context.blasPreferredBackend());
  add(context.benchmarkCuDNN());
  add(context.deterministicCuDNN());
  for (const at::SDPBackend backend : context.sDPPriorityOrder()) add(backend);
  add(context._SMCarveout_EXPERIMENTAL().value_or(-1));
  [&](auto& newer) {
    if constexpr (requires { newer.cudnnDepthwiseKernel(); }) add(newer.cudnnDepthwiseKernel());
  }(context);
  return packed;
}

void warn_of_no_recording(const std::string& reason) {
  TORCH_WARN_ONCE("torchtrace could not record a CUDA graph, and launches its kernels one by one: ", reason);
}

}  // namespace

GpuSchedule::GpuSchedule(Schedule schedule, bool uses_own_layers, bool uses_graphs)
    : schedule_(std::move(schedule)),
      // Otherwise a result's last bits depend on when the compiler finishes.
      should_wait_(at::globalContext().deterministicAlgorithms() ||
                   c10::utils::get_env("TORCHTRACE_WAIT_FOR_KERNELS") == "1"),
      memory_(uses_graphs ? &cuda::GraphMemory::of(schedule_.device) : nullptr) {
  const c10::DeviceIndex device = schedule_.device.index();
  const auto compiled = [&](const cuda::Code& code) {
    cuda::Program* const program = &cuda::Program::of(code, device);
    if (std::ranges::count(programs_, program) == 0) programs_.push_back(program);
    return program;
  };
  uses_own_layers &= cuda::architecture_of(device) >= cuda::kFirstWithLayers;
  for (Job& job : schedule_.jobs) {
    if (auto* kernel = std::get_if<cuda::GeneratedKernel>(&job.work)) {
      kernel->program = compiled(kernel->code);
      kernel->code = {};
    } else if (const std::optional<cuda::Code> code = uses_own_layers ? layer_code(job) : std::nullopt) {
      if (!job.attention ||
          job.attention->follow_library(std::get<fusion::LibraryCall>(job.work), schedule_.device))
        job.layer = compiled(*code);
    }
  }
}

bool GpuSchedule::load() {
  if (is_loaded_) return true;
  const cuda::OnDevice device(schedule_.device);
  return is_loaded_ =
             std::ranges::all_of(programs_, [&](cuda::Program* each) { return each->load(should_wait_); });
}

bool GpuSchedule::has_failed() const { return std::ranges::any_of(programs_, &cuda::Program::has_failed); }

int GpuSchedule::run(JobRunner& runner, const cuda::OnDevice& device) {
  const cuda::Handle stream = device.stream();
  std::optional<cuda::GraphMemory::Turn> turn;
  if (memory_ != nullptr && (awaited_ == nullptr || awaited_->has_failed()) && !device.is_capturing())
    turn.emplace(*memory_, stream);
  const Recording* const recording = turn && *turn ? recording_for(runner) : nullptr;
  runner.stream = stream;
  if (recording == nullptr || recording->graphs.empty()) {
    turn.reset();
    runner.run(schedule_.jobs);
    return 0;
  }

  turn->use();
  runner.pin(recording->addresses);
  const std::span<const Job> jobs = schedule_.jobs;
  std::size_t done = 0;
  for (std::size_t piece = 0; piece < recording->spans.size(); ++piece) {
    const auto [first, end] = recording->spans[piece];
    runner.run(jobs.subspan(done, first - done));
    RECORD_FUNCTION("cuda graph", std::vector<c10::IValue>());
    recording->graphs[piece].replay(stream);
    for (const Job& job : jobs.subspan(first, end - first)) runner.release_values(job);
    done = end;
  }
  runner.run(jobs.subspan(done));
  return static_cast<int>(recording->graphs.size());
}

const GpuSchedule::Recording* GpuSchedule::recording_for(JobRunner& runner) {
  c10::SmallVector<void*, 256> addresses;
  for (const fusion::BufferId id : schedule_.inputs)
    addresses.push_back(schedule_.buffers[id].kind == fusion::Buffer::Kind::Outside ? runner.address_of(id)
                                                                                    : nullptr);
  const auto [index, forgets] = policy_.decide(addresses, runner.symbols(), library_settings());
  if (forgets) std::ranges::fill(recordings_, std::nullopt);
  const bool is_new_thread =
      std::exchange(last_thread_, std::this_thread::get_id()) != std::this_thread::get_id();
  if (index == cuda::RecordingPolicy::kNone) return nullptr;
  // One that couldn't be made stays empty, and isn't tried again.
  std::optional<Recording>& recording = recordings_.at(index);
  // Each thread times cuDNN's kernels for itself, which can't be recorded.
  if (!recording && is_new_thread && at::globalContext().benchmarkCuDNN()) return nullptr;
  if (!recording) recording = record(runner, index != cuda::RecordingPolicy::kAnySizes);
  const std::optional<Recording>& general = recordings_[cuda::RecordingPolicy::kAnySizes];
  return recording->graphs.empty() && general ? &*general : &*recording;
}

// Nothing runs, so a failure has done no harm.
GpuSchedule::Recording GpuSchedule::record(JobRunner& runner, bool fixes_symbols) {
  std::vector<bool> is_steady(schedule_.buffers.size());
  for (std::size_t i = 0; i < schedule_.inputs.size(); ++i)
    is_steady[schedule_.inputs[i]] = policy_.is_trusted(i);
  const Pieces pieces = cut_into_pieces(schedule_, is_steady, runner.symbols(), fixes_symbols);
  Recording recording;
  if (pieces.spans.empty()) return recording;

  const auto rehearse = [&](cuda::Handle stream) {
    const auto free_all = c10::make_scope_exit([&] { runner.release_all_blocks(); });
    runner.stream = stream;
    const std::span<const Job> jobs = schedule_.jobs;
    std::size_t done = 0;
    for (const Pieces::Span& span : pieces.spans) {
      for (const Job& job : jobs.subspan(done, span.first - done)) runner.only_place(job, pieces.is_pinned);
      recording.graphs.emplace_back(stream, [&] {
        for (const Job& job : jobs.subspan(span.first, span.end - span.first)) runner.work_on(job);
      });
      done = span.end;
    }
    recording.spans = pieces.spans;
    for (fusion::BufferId id = 0; id < std::ssize(schedule_.buffers); ++id)
      recording.addresses.push_back(pieces.is_pinned[id] ? runner.address_of(id) : nullptr);
  };
  try {
    memory_->lend(pieces.bytes, share_, rehearse);
    return recording;
  } catch (const c10::Error& error) {
    warn_of_no_recording(error.msg());
  } catch (const std::runtime_error& error) {  // as Thrust throws
    warn_of_no_recording(error.what());
  }
  return {};
}

}  // namespace torchtrace
