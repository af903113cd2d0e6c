// The two dispatch keys at which a probe sees operations.
#pragma once

#include <c10/core/DispatchKeySet.h>

namespace torchtrace {

// PyTorch reserves both for tensors without data, and so turns them off while torch.tensor() fills a new
// tensor from Python's numbers.
inline constexpr c10::DispatchKey kAboveAutograd = c10::DispatchKey::DeferredInit;
inline constexpr c10::DispatchKey kBelowAutograd = c10::DispatchKey::Fake;
inline constexpr c10::DispatchKeySet kProbeKeys({kAboveAutograd, kBelowAutograd});

}  // namespace torchtrace
