#include "ir/verifier.h"
#include "optimize/passes.h"

namespace torchtrace::ir {

void optimize(Function& function) {
  verify(function);
  for (const auto pass : {share_repeats, eliminate_dead_code}) {
    pass(function);
    verify(function);
  }
}

}  // namespace torchtrace::ir
