# Enables C++20, with ccache where it is installed.
set(compiler_remedy "Install g++ 12 or newer (Debian, Ubuntu: `apt install g++`; conda: `conda install \
cxx-compiler`), or name your compiler in the CXX environment variable.")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # so that the next run looks again
  message(FATAL_ERROR "torchtrace needs a C++20 compiler, and none was found. ${compiler_remedy}")
endif()
enable_language(CXX)

include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -std=c++20)
check_cxx_source_compiles("
  #include <algorithm>
  #include <ranges>
  #include <span>
  int main(int argc, char** argv) {
    return std::ranges::count(std::span(argv, argc) | std::views::reverse, nullptr);
  }" COMPILER_HAS_CXX20)
unset(CMAKE_REQUIRED_FLAGS)
if(NOT COMPILER_HAS_CXX20)
  unset(COMPILER_HAS_CXX20 CACHE)
  message(FATAL_ERROR "torchtrace needs a C++20 compiler, and ${CMAKE_CXX_COMPILER} is not one. ${compiler_remedy}")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  # With paths relative to the checkout, a clone in another folder shares the entries of files that
  # have no precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}"
    CCACHE_SLOPPINESS=pch_defines,time_macros "${CCACHE}")
endif()
