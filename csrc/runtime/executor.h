// The "native" backend: a graph with its plans, and an account of how its calls went.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lower/script.h"
#include "runtime/launches.h"

namespace torchtrace {

struct BackwardAccount;
struct Plan;
struct Fallback;
class FrozenWeights;
class Stages;

struct NativeOptions {
  bool uses_cuda_graphs = true;
  bool freezes_weights = false;
};

// Drops what `freezing` has kept of a tensor.
void thaw(PyObject* weight);

class Executor {
 public:
  struct Account {
    int python_operations = 0;  // of the first plan: those that have no ATen form
    int fused_operations = 0;   // the ATen calls that its kernels replace
    int kernels = 0;            // how many those are
    std::int64_t plans = 0;
    std::int64_t kernels_run = 0;
    std::int64_t replays = 0;                       // of CUDA graphs
    double backward_seconds = 0;                    // of the passes from outside the graph that were timed
    std::map<std::string, std::int64_t> fallbacks;  // how many calls went through Python, by reason
  };

  // Plans for inputs like the examples under the current modes, and neither runs on nor keeps the examples.
  // `name` is for the log.
  Executor(Script script, std::span<PyObject* const> examples, std::string name, NativeOptions options = {});

  // Returns what the graph's Output describes. Inputs that no plan admits get another.
  Ref run(std::span<PyObject* const> arguments);

  // The same without a plan, as a fallback for that reason.
  Ref run_in_python(std::span<PyObject* const> arguments, const std::string& reason);

  const Script& script() const { return script_; }
  Account account() const;
  std::int64_t plan_count() const { return account_.plans; }
  // Shows the garbage collector what it holds.
  int traverse(visitproc visit, void* arg) const;
  // The IR of the plan that was used last.
  std::string text() const;
  // What that plan runs.
  std::vector<Launch> launches() const;

 private:
  void check_count(std::size_t given) const;
  std::shared_ptr<const Plan> add_plan(std::span<PyObject* const> arguments);
  bool differentiates() const;
  void note(const Fallback& fallback);

  Script script_;
  std::string name_;
  bool uses_cuda_graphs_;
  std::shared_ptr<FrozenWeights> frozen_;
  std::shared_ptr<Stages> stages_;                  // if there are any, they have the plans
  std::vector<std::shared_ptr<const Plan>> plans_;  // the most recently used first
  std::shared_ptr<BackwardAccount> backward_;
  bool has_met_overlap_ = false;
  std::string fault_;  // once there has been one, no plan is trusted
  Account account_;
};

}  // namespace torchtrace
