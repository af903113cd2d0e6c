// Shared ownership of what only the holder of the GIL touches. These are libstdc++'s std::shared_ptr and its
// kin with plain counts: atomic ones take a twelfth of a cached call.
#pragma once

#include <memory>
#include <utility>

namespace torchtrace {

template <typename T>
using Shared = std::__shared_ptr<T, __gnu_cxx::_S_single>;
template <typename T>
using Weak = std::__weak_ptr<T, __gnu_cxx::_S_single>;
template <typename T>
using SharesItself = std::__enable_shared_from_this<T, __gnu_cxx::_S_single>;

template <typename T, typename... Args>
Shared<T> share(Args&&... args) {
  return std::__make_shared<T, __gnu_cxx::_S_single>(std::forward<Args>(args)...);
}

}  // namespace torchtrace
