# Defines fuzz_<name> for each file of tests/fuzz/. Any build defines them, so that clang-tidy
# knows how they are compiled, but only one with TORCHTRACE_FUZZ can link them.
if(NOT Python_Development.Embed_FOUND)
  return()
endif()

file(GLOB fuzzed_sources CONFIGURE_DEPENDS csrc/bytecode/*.cpp csrc/sizes/*.cpp)
foreach(name python/ref python/objects python/introspection log/settings graph/graph graph/parser graph/printer
    torch/tensor_meta graph/verifier)
  list(APPEND fuzzed_sources csrc/${name}.cpp)
endforeach()
add_library(fuzzed STATIC EXCLUDE_FROM_ALL ${fuzzed_sources})
target_link_libraries(fuzzed PUBLIC Python::Python)
set_target_properties(fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

file(GLOB fuzzers CONFIGURE_DEPENDS tests/fuzz/*.cpp)
foreach(source ${fuzzers})
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(fuzz_${name} PRIVATE fuzzed)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_compile_definitions(fuzz_${name} PRIVATE TEST_PYTHON="${Python_EXECUTABLE}")
endforeach()

# Only the IR needs LibTorch, for its operators' schemas.
file(GLOB fuzzed_ir_sources CONFIGURE_DEPENDS csrc/ir/*.cpp csrc/ops/*.cpp)
add_library(fuzzed_ir STATIC EXCLUDE_FROM_ALL ${fuzzed_ir_sources} csrc/torch/layout.cpp
  csrc/torch/symbolic.cpp csrc/torch/tensors.cpp)
target_link_libraries(fuzzed_ir PUBLIC fuzzed torch_headers torch_libraries)
set_target_properties(fuzzed_ir PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(fuzz_ir_text PRIVATE fuzzed_ir)
