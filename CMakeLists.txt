cmake_minimum_required(VERSION 3.24)
project(torchtrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module Development.Embed)
find_package(spdlog REQUIRED)
find_package(Catch2 REQUIRED)
set(TORCH ${Python_SITEARCH}/torch)

add_compile_options(-O2 -Wall -Wextra -Wno-missing-field-initializers)
include_directories(csrc)

file(GLOB_RECURSE core CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core EXCLUDE REGEX "csrc/(bindings|tensor|executor|log)/")
file(GLOB_RECURSE with_torch CONFIGURE_DEPENDS csrc/tensor/*.cpp csrc/executor/*.cpp)
file(GLOB with_spdlog CONFIGURE_DEPENDS csrc/log/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
set_source_files_properties(${with_torch} PROPERTIES COMPILE_OPTIONS
  "-isystem${TORCH}/include;-isystem${TORCH}/include/torch/csrc/api/include")

add_library(core STATIC ${core} ${with_torch} ${with_spdlog})
target_link_directories(core PUBLIC ${TORCH}/lib)
target_link_libraries(core PUBLIC Python::Module spdlog::spdlog c10 torch_cpu torch_python)

Python_add_library(_C MODULE WITH_SOABI ${bindings})
target_link_libraries(_C PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,core>)
set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/torchtrace)

file(GLOB tests CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(unit_tests EXCLUDE_FROM_ALL ${tests})
target_link_libraries(unit_tests PRIVATE core Python::Python Catch2::Catch2)
target_compile_definitions(unit_tests PRIVATE TEST_PYTHON="${Python_EXECUTABLE}" TEST_ROOT="${PROJECT_SOURCE_DIR}")
