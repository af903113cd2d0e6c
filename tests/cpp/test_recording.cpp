// Which launches on a GPU are recorded, and when. None of it needs one.
#include <set>

#include "ir/text.h"
#include "runtime/pieces.h"
#include "targets/cuda/policy.h"
// Last, for its CHECK.
#include "catch.h"

namespace torchtrace {
namespace {

using cuda::RecordingPolicy;

// Calls with a weight and an input, whose addresses are given as numbers.
struct Calls {
  RecordingPolicy policy;
  int recordings_made = 0;
  std::set<int> recordings;

  int next(std::uintptr_t weight, std::uintptr_t input, const std::vector<std::int64_t>& symbols = {},
           std::uint64_t settings = 1) {
    void* const addresses[] = {reinterpret_cast<void*>(weight), reinterpret_cast<void*>(input)};
    const auto [recording, forgets] = policy.decide(addresses, symbols, settings);
    if (forgets) recordings.clear();
    if (recording != RecordingPolicy::kNone && recordings.insert(recording).second) ++recordings_made;
    return recording;
  }
};

// A letter for each job: R if it is replayed, and otherwise L. Only the function's first input is steady.
std::string replayed_jobs(const std::string& text, bool fixes_symbols = false) {
  const ir::Function function = ir::parse(text);
  const Assumptions assumed;
  std::vector<ir::ValueId> dying;
  const Schedule schedule = make_schedule(
      make_dataflow(function, function.instructions, find_escaping(function), fusion::Recipes::Written),
      dying);
  std::vector<bool> is_steady;
  is_steady.reserve(schedule.buffers.size());
  for (const fusion::Buffer& buffer : schedule.buffers)
    is_steady.push_back(buffer.value == function.inputs[0]);
  std::string letters(schedule.jobs.size(), 'L');
  for (const auto& [first, end] :
       cut_into_pieces(schedule, is_steady, hints_of(function.symbols), fixes_symbols).spans)
    letters.replace(first, end - first, end - first, 'R');
  return letters;
}

std::string matrix(int id, const std::string& definition, const std::string& rows = "8") {
  return "%" + std::to_string(id) + ": float32[" + rows + ", 8] on \"cuda:0\" = " + definition + "; ";
}

}  // namespace

TEST_CASE("the third call is recorded, trusting only what has not moved") {
  Calls calls;
  CHECK(calls.next(1, 10) == RecordingPolicy::kNone);
  CHECK(calls.next(1, 11) == RecordingPolicy::kNone);
  for (int input = 12; input < 100; ++input) CHECK(calls.next(1, input) == RecordingPolicy::kAnySizes);
  CHECK(calls.policy.is_trusted(0));
  CHECK_FALSE(calls.policy.is_trusted(1));
  CHECK(calls.recordings_made == 1);
}

TEST_CASE("a replaced weight ends a recording at once, and is trusted again in time") {
  Calls calls;
  for (int i = 0; i < 5; ++i) calls.next(1, 2);
  CHECK(calls.next(3, 2) == RecordingPolicy::kNone);
  CHECK(calls.recordings.empty());
  for (int i = 0; i < 30; ++i) calls.next(3, 2);
  CHECK(calls.policy.is_trusted(0));
}

TEST_CASE("other settings end a recording") {
  Calls calls;
  for (int i = 0; i < 5; ++i) calls.next(1, 2);
  CHECK(calls.next(1, 2, {}, 7) == RecordingPolicy::kNone);
  CHECK(calls.recordings.empty());
}

TEST_CASE("an input that moves now and then causes few recordings, and none is used once it has moved") {
  for (const int period : {2, 3, 7, 40, 500}) {
    Calls calls;
    for (int i = 0; i < 20'000; ++i) {
      calls.next(1, 2 + i / period);
      if (i % period == 0) REQUIRE_FALSE(calls.policy.is_trusted(1));
    }
    CHECK(calls.recordings_made <= 8);
    CHECK(calls.policy.is_trusted(0));
  }
}

TEST_CASE("a cache that is made anew for each text leaves few calls without a replay") {
  Calls calls;
  int unreplayed = 0;
  for (int i = 0; i < 5000; ++i) unreplayed += calls.next(1, 2 + i / 32) == RecordingPolicy::kNone;
  CHECK(unreplayed <= 10);
}

TEST_CASE("only sizes that recur get recordings of their own, and only so many") {
  Calls calls;
  for (int size = 2; size < 2000; ++size) CHECK(calls.next(1, 2, {size}) <= RecordingPolicy::kAnySizes);
  for (int i = 0; i < 7; ++i) CHECK(calls.next(1, 2, {5000}) == RecordingPolicy::kAnySizes);
  CHECK(calls.next(1, 2, {5000}) == 1);
  for (int i = 0; i < 10'000; ++i) calls.next(1, 2, {i / 20});
  CHECK(calls.recordings_made == RecordingPolicy::kMostRecordings);
  CHECK(calls.next(1, 2, {5000}) == 1);
}

TEST_CASE("what takes a moving input or makes a result is launched") {
  CHECK(replayed_jobs(matrix(0, "input") + matrix(1, "input") + matrix(2, "aten::mm %1, %0") +
                      matrix(3, "aten::relu %2") + matrix(4, "aten::mm %3, %0") +
                      matrix(5, "aten::mm %4, %0") + "return %5") == "LRRL");
}

TEST_CASE("a call with an effect splits a piece") {
  CHECK(replayed_jobs(matrix(0, "input") + matrix(1, "aten::mm %0, %0") +
                      matrix(2, "effect aten::bernoulli %1, None") + matrix(3, "aten::mm %2, %0") +
                      matrix(4, "aten::mm %3, %0") + "return %4") == "RLRL");
}

TEST_CASE("a piece is launched if a replay would need more copies than it saves launches") {
  const std::string draws = matrix(0, "input") + matrix(1, "effect aten::bernoulli %0, None") +
                            matrix(2, "effect aten::bernoulli %0, None");
  const auto with = [&](const char* product) {
    return replayed_jobs(draws + matrix(3, product) + matrix(4, "aten::mm %3, %0") + "return %4");
  };
  CHECK(with("aten::mm %1, %0") == "LLRL");
  CHECK(with("aten::mm %1, %2") == "LLLL");
}

TEST_CASE("work on changing sizes is replayed only by a recording for those sizes") {
  const std::string text = "symbols s0 = 5; " + matrix(0, "input") + matrix(1, "aten::mm %0, %0") +
                           matrix(2, "view aten::slice.Tensor %1, 0, 0, s0, 1", "s0") +
                           matrix(3, "aten::mm %2, %0", "s0") + matrix(4, "aten::mm %3, %0", "s0") +
                           "return %4";
  CHECK(replayed_jobs(text) == "RLL");
  CHECK(replayed_jobs(text, true) == "RRL");
}

}  // namespace torchtrace
