// Takes functions from a shared library that was opened at run time.
#pragma once

#include <dlfcn.h>

namespace torchtrace {

struct SharedLibrary {
  void* handle;
  bool is_complete = handle != nullptr;

  template <typename Function>
  void find(Function*& function, const char* name) {
    function = is_complete ? reinterpret_cast<Function*>(dlsym(handle, name)) : nullptr;
    is_complete = function != nullptr;
  }
};

}  // namespace torchtrace
