# Defines _C_sanitized, for `make sanitize-runtime`: the extension with only the code that runs plans under the
# sanitizers. It shares the other objects with _C, so it takes a third of the time of a whole build.
if(TORCHTRACE_FILE_BY_FILE OR NOT TORCHTRACE_TEST_BINDINGS)
  return()
endif()

Python_add_library(_C_sanitized MODULE WITH_SOABI EXCLUDE_FROM_ALL)
target_link_libraries(_C_sanitized PRIVATE torch_libraries ${CMAKE_DL_LIBS})
target_link_options(_C_sanitized PRIVATE ${sanitizers})
set_target_properties(_C_sanitized PROPERTIES OUTPUT_NAME _C LINKER_LANGUAGE CXX SKIP_BUILD_RPATH ON
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/sanitized/torchtrace")
stamp_with_torch_version(_C_sanitized)

function(add_objects_of target)
  set(left_out "cmake_pch|unity_(runtime|fusion|targets/cpu)|csrc/targets/cpu/[a-z_]+[.]cpp")
  target_link_libraries(_C_sanitized PRIVATE "$<FILTER:$<TARGET_OBJECTS:${target}>,EXCLUDE,${left_out}>")
  set_property(TARGET _C_sanitized APPEND PROPERTY LINK_DEPENDS "$<TARGET_OBJECTS:${target}>")
  add_dependencies(_C_sanitized ${target})
endfunction()

function(add_sanitized_twin target pattern)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "${pattern}")
  add_library(${target}_sanitized OBJECT EXCLUDE_FROM_ALL ${sources})
  foreach(name COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES LINK_LIBRARIES UNITY_BUILD UNITY_BUILD_MODE)
    get_property(value TARGET ${target} PROPERTY ${name})
    set_property(TARGET ${target}_sanitized PROPERTY ${name} ${value})
  endforeach()
  # At -O1 GCC fuses no multiplication with an addition, and a norm would round differently from PyTorch's.
  target_compile_options(${target}_sanitized PRIVATE ${sanitizer_options} $<$<CXX_COMPILER_ID:GNU>:-fexpensive-optimizations>)
  target_link_libraries(_C_sanitized PRIVATE "$<TARGET_OBJECTS:${target}_sanitized>")
  add_dependencies(_C_sanitized ${target}_sanitized)
endfunction()

# CMake wants a source of its own.
target_sources(_C_sanitized PRIVATE $<TARGET_OBJECTS:test_bindings>)
# The vector loops come last; see loops.cmake.
foreach(target _C core with_torch with_spdlog portable_loops)
  add_objects_of(${target})
endforeach()
add_sanitized_twin(with_torch "/csrc/(runtime|fusion|targets/cpu)/")
if(TARGET avx2_loops)
  add_sanitized_twin(avx2_loops .)
  add_sanitized_twin(avx512_loops .)
endif()
