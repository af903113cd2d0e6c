// The threads that compile kernels while the program goes on.
#pragma once

#include <functional>
#include <future>
#include <string>

namespace torchtrace::cuda {

// One thread at a time. When Python exits, work that has started is awaited and the rest is dropped.
std::shared_future<std::string> in_background(std::function<std::string()> work);

}  // namespace torchtrace::cuda
