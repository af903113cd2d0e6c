# Defines torch_headers and torch_libraries for the torch that the extension will run with.
# torch's own CMake package is not used: for a CUDA build it demands the CUDA toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/build_support/target.py"
  OUTPUT_VARIABLE torch_found OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE torch_problem RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "${torch_problem}")
endif()
list(POP_FRONT torch_found torch_folder torch_version torch_commit)
message(STATUS "Found torch: ${torch_folder} (version ${torch_version})")

# Reinstalling torch gives its folder a new time, though not always its files.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_folder}")

# conda-forge keeps LibTorch in the environment's lib/ and include/, and only links to it from the package.
file(REAL_PATH "${torch_folder}/lib/libc10${CMAKE_SHARED_LIBRARY_SUFFIX}" c10_library)
cmake_path(GET c10_library PARENT_PATH torch_lib)
cmake_path(REPLACE_FILENAME torch_lib include OUTPUT_VARIABLE torch_include)
if(NOT EXISTS "${torch_include}/ATen")
  set(torch_include "${torch_folder}/include")
endif()

add_library(torch_headers INTERFACE)
target_include_directories(torch_headers SYSTEM INTERFACE
  "${torch_include}" "${torch_include}/torch/csrc/api/include")
# Or some of ATen's headers declare every operator, which takes ten seconds a file.
target_compile_definitions(torch_headers INTERFACE AT_PER_OPERATOR_HEADERS)
# Unused by the code: it makes another torch recompile everything that includes its headers.
target_compile_definitions(torch_headers INTERFACE
  "TORCHTRACE_BUILT_FOR=\"${torch_version} ${torch_commit}\"")

add_library(torch_libraries INTERFACE)
foreach(name c10 torch_cpu torch_python)
  target_link_libraries(torch_libraries INTERFACE "${torch_lib}/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()
# at::vec calls Sleef, which conda-forge keeps in a library of its own.
if(EXISTS "${torch_lib}/libsleef${CMAKE_SHARED_LIBRARY_SUFFIX}")
  target_link_libraries(torch_libraries INTERFACE "${torch_lib}/libsleef${CMAKE_SHARED_LIBRARY_SUFFIX}")
endif()

# Writes the torch version beside a module each time it is linked, for torchtrace/_base/extension.py to check.
function(stamp_with_torch_version module)
  set(stamp "${PROJECT_BINARY_DIR}/torch_version.txt")
  file(CONFIGURE OUTPUT "${stamp}" CONTENT "${torch_version} ${torch_commit}\n")
  set_property(TARGET ${module} APPEND PROPERTY LINK_DEPENDS "${stamp}")
  add_custom_command(TARGET ${module} POST_BUILD
    COMMAND "${CMAKE_COMMAND}" -E copy "${stamp}" "$<TARGET_FILE:${module}>.torch" VERBATIM)
endfunction()
