# Defines simulated_gpu, the two libraries that let a CUDA build of torch run without a card.
cmake_path(REPLACE_FILENAME torch_folder nvidia/cu13/include OUTPUT_VARIABLE cuda_headers)
if(NOT EXISTS "${cuda_headers}/crt")
  return()
endif()

set(simulator "${PROJECT_SOURCE_DIR}/tests/simulated_gpu")
set(simulator_output "${PROJECT_BINARY_DIR}/simulated_gpu")
set(stand_in_sources "${simulator}/operators.cpp" "${simulator}/stand_ins.cpp")
file(GLOB driver_sources CONFIGURE_DEPENDS "${simulator}/*.cpp")
list(REMOVE_ITEM driver_sources ${stand_in_sources})

# It is preloaded, so that it also takes the calls that are meant for NVIDIA's other libraries.
add_library(simulated_driver SHARED EXCLUDE_FROM_ALL ${driver_sources})
target_include_directories(simulated_driver SYSTEM PUBLIC "${cuda_headers}")
target_compile_definitions(simulated_driver PRIVATE
  HOST_COMPILER="${CMAKE_CXX_COMPILER}" PRELUDE_FOLDER="${simulator}")
set_target_properties(simulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)
add_custom_command(TARGET simulated_driver POST_BUILD
  COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 "${simulator_output}/libnvrtc.so.12" VERBATIM)

add_library(stand_ins MODULE EXCLUDE_FROM_ALL ${stand_in_sources})
target_link_libraries(stand_ins PRIVATE simulated_driver torch_headers torch_libraries)
set_target_properties(simulated_driver stand_ins PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${simulator_output}" SKIP_BUILD_RPATH ON UNITY_BUILD OFF)
add_custom_target(simulated_gpu DEPENDS simulated_driver stand_ins)
