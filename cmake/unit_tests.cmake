# Defines unit_tests, the Catch2 cases in an embedded interpreter. What only they need never stops the
# extension from being built.
set(TORCHTRACE_CATCH2_URL "https://github.com/catchorg/Catch2/archive/v3.16.0.tar.gz"
  CACHE STRING "Where to get Catch2 3.16.0 if it is not installed")

function(unit_tests_need what)
  add_custom_target(unit_tests
    COMMAND "${CMAKE_COMMAND}" -E echo "The unit tests need ${what}, then run CMake again."
    COMMAND "${CMAKE_COMMAND}" -E false VERBATIM)
endfunction()

if(NOT Python_Development.Embed_FOUND)
  unit_tests_need("libpython. Use a Python that was built with --enable-shared")
  return()
endif()

find_package(Catch2 CONFIG QUIET)
if(NOT Catch2_FOUND)
  try_fetch(Catch2 "${TORCHTRACE_CATCH2_URL}" 0957cae5821b17ce07f0833aaa52b5137643a8382203221f363a8303c109af34)
  if(NOT Catch2_FETCHED)
    unit_tests_need("Catch2, which could not be downloaded. Install it (`apt install catch2`)")
    return()
  endif()
endif()

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(unit_tests EXCLUDE_FROM_ALL ${test_sources})
target_link_libraries(unit_tests PRIVATE core torch_headers Python::Python Catch2::Catch2)
cmake_path(GET TORCHTRACE_OUTPUT_DIR PARENT_PATH package_root)
target_compile_definitions(unit_tests PRIVATE TEST_PYTHON="${Python_EXECUTABLE}" TEST_ROOT="${package_root}")
# Optimizing Catch2's macros takes longer than running them.
target_compile_options(unit_tests PRIVATE -O0)
# For conda-forge's torch. It uses a newer libstdc++ than the linker sees, and it finds that and MKL
# through the executable's search path, which libraries inherit only in its older form (DT_RPATH).
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_link_options(unit_tests PRIVATE LINKER:--allow-shlib-undefined LINKER:--disable-new-dtags)
endif()
