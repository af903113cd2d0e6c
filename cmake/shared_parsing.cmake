# Most of a clean build goes into reading the same headers for each file. This has them read fewer times.
option(TORCHTRACE_FILE_BY_FILE "Compile each file with only what it includes, as `make lint` does" OFF)
if(TORCHTRACE_FILE_BY_FILE)
  return()
endif()

target_precompile_headers(core PRIVATE <algorithm> <chrono> <deque> <functional> <map> <memory> <optional> <ranges>
  <set> <span> <stdexcept> <string> <unordered_map> <unordered_set> <variant> <vector>)
target_precompile_headers(_C REUSE_FROM core)
set_target_properties(_C PROPERTIES DEFINE_SYMBOL "")

target_precompile_headers(with_torch PRIVATE <ATen/core/dispatch/Dispatcher.h> <ATen/core/Tensor.h>)

# Even precompiled, templates cost each file seconds, so these folders are compiled as one file each.
set_target_properties(core with_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder bytecode frame fusion fx graph infer ir lower ops optimize passes python rewrite runtime sizes
    targets/cpu targets/cuda torch trace trace/effects trace/protocols trace/tensors)
  set(sources ${core_sources} ${torch_sources})
  list(FILTER sources INCLUDE REGEX "/csrc/${folder}/[^/]*$")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
