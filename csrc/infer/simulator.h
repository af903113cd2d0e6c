// Carries out dispatcher operators on dataless tensors, below autograd.
#pragma once

#include <string_view>
#include <vector>

#include "graph/graph.h"
#include "ops/operators.h"

namespace torchtrace {

class Simulator {
 public:
  // What the operators so far would have done.
  struct Findings {
    Effects effects;
    std::vector<c10::Storage> written;
    // Whether a layout came from anything but PyTorch's own code run at the real sizes.
    bool has_estimates = false;
    bool has_foreign_operator = false;
  };

  // Throws Refused, or what the kernel would throw. The operators that kernels call come back here.
  Stack run(const OperatorCall& call);

  const Findings& findings() const { return findings_; }
  Effects& effects() { return findings_.effects; }

 private:
  Stack compute(const OperatorCall& call);
  Stack compute_with_symbols(const OperatorCall& call);
  void note_effects(const OperatorCall& call);
  Stack run_fake_implementation(const OperatorCall& call);
  Stack run_meta_function(const OperatorCall& call);
  Stack run_within_meta_function(const OperatorCall& call);
  std::optional<Stack> run_structured(const OperatorCall& call);
  Stack run_unstructured(const OperatorCall& call);

  Findings findings_;
  std::string_view structured_name_;  // the operator whose meta function is running
};

bool draws_random_numbers(const OperatorCall& call);

// Whether the operator has no kernel for the call's device but one that is written with other operators and
// differentiated through them.
bool is_composite(const OperatorCall& call);
// Runs the kernel that the dispatcher would, on the dataless arguments themselves.
Stack run_own_kernel(const OperatorCall& call);

}  // namespace torchtrace
