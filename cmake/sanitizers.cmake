option(TORCHTRACE_SANITIZE "Build with sanitizers and checked containers, for `make sanitize`" OFF)
option(TORCHTRACE_FUZZ "The same, with libFuzzer's coverage, for `make fuzz`; needs clang" OFF)

# vptr would need type information that LibTorch does not export.
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
set(sanitizer_options ${sanitizers} -O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
if(TORCHTRACE_SANITIZE OR TORCHTRACE_FUZZ)
  add_compile_options(${sanitizer_options})
  add_link_options(${sanitizers})
endif()
if(TORCHTRACE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
