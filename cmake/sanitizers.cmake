# TORCHTRACE_SANITIZE builds everything with AddressSanitizer, UndefinedBehaviorSanitizer and checked containers.
option(TORCHTRACE_SANITIZE "Build with sanitizers, for `make sanitize`" OFF)

if(TORCHTRACE_SANITIZE)
  # vptr would need type information that LibTorch does not export.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()
