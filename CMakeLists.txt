cmake_minimum_required(VERSION 3.24)
project(torchtrace LANGUAGES NONE)

option(TORCHTRACE_TESTS "Define the unit_tests target, which needs Catch2" ON)
option(TORCHTRACE_TEST_BINDINGS "Give the extension the entry points that only tests call" ON)
set(TORCHTRACE_OUTPUT_DIR "${PROJECT_SOURCE_DIR}/torchtrace" CACHE PATH "Where the extension module goes")

include(cmake/compiler.cmake)
include(cmake/python.cmake)
include(cmake/torch.cmake)
include(cmake/fetch.cmake)
include(cmake/spdlog.cmake)

add_compile_options(-O2 -fno-plt -Wall -Wextra -Wno-missing-field-initializers)
include(cmake/sanitizers.cmake)
include_directories(csrc)

# Three groups of sources, so that each sees only its own third-party headers: torch and spdlog may
# come with different versions of fmt.
set(torch_folders torch ops ir infer lower optimize targets fusion runtime)
list(TRANSFORM torch_folders REPLACE ".+" "csrc/\\0/*.cpp" OUTPUT_VARIABLE torch_patterns)
file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS ${torch_patterns})
file(GLOB_RECURSE log_sources CONFIGURE_DEPENDS csrc/log/*.cpp csrc/log/*.h)
file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(REMOVE_ITEM core_sources ${torch_sources} ${log_sources} ${binding_sources})
list(FILTER torch_sources EXCLUDE REGEX "/csrc/targets/cpu/vector/")
include(cmake/loops.cmake)
include(cmake/device_sources.cmake)

add_library(with_torch OBJECT ${torch_sources})
target_link_libraries(with_torch PRIVATE Python::Module torch_headers)
target_include_directories(with_torch PRIVATE "${device_sources_folder}")

add_library(with_spdlog OBJECT ${log_sources})
target_link_libraries(with_spdlog PRIVATE Python::Module spdlog_headers)
set_target_properties(with_torch with_spdlog PROPERTIES LINKER_LANGUAGE CXX)

add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC Python::Module torch_libraries ${CMAKE_DL_LIBS} PRIVATE with_torch with_spdlog vector_loops)

Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
target_link_libraries(_C PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,core>)
# No search path: torch is imported first, and the loader reuses its libraries wherever they are.
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${TORCHTRACE_OUTPUT_DIR}" SKIP_BUILD_RPATH ON)
stamp_with_torch_version(_C)
include(cmake/shared_parsing.cmake)

if(TORCHTRACE_TEST_BINDINGS)
  file(GLOB test_binding_sources CONFIGURE_DEPENDS tests/bindings/*.cpp)
  add_library(test_bindings OBJECT ${test_binding_sources})
  target_link_libraries(test_bindings PRIVATE Python::Module torch_headers)
  target_link_libraries(_C PRIVATE test_bindings)
endif()

if(TORCHTRACE_TESTS)
  include(cmake/unit_tests.cmake)
  include(cmake/fuzzers.cmake)
  include(cmake/sanitized_runtime.cmake)
  include(cmake/simulated_gpu.cmake)
endif()
