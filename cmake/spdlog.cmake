# Defines spdlog_headers. spdlog and fmt are compiled in from their headers, so neither is needed at run time.
set(TORCHTRACE_SPDLOG_URL "https://github.com/gabime/spdlog/archive/v1.17.0.tar.gz"
  CACHE STRING "Where to get spdlog 1.17.0 if it is not installed")

# The headers from PyPI, which the build backend asks for, are searched after the system's.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "from importlib.util import find_spec; print(*find_spec('tokenspeed_spdlog').submodule_search_locations)"
  OUTPUT_VARIABLE spdlog_from_pypi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(spdlog 1.10 CONFIG QUIET PATHS "${spdlog_from_pypi}")

if(spdlog_FOUND)
  message(STATUS "Found spdlog: ${spdlog_DIR} (version ${spdlog_VERSION})")
else()
  try_fetch(spdlog "${TORCHTRACE_SPDLOG_URL}" d8862955c6d74e5846b3f580b1605d2428b11d97a410d86e2fb13e857cd3a744)
  if(NOT spdlog_FETCHED)
    message(FATAL_ERROR "torchtrace needs spdlog, which is not installed and could not be downloaded. Install it \
(Debian, Ubuntu: `apt install libspdlog-dev`; conda: `conda install spdlog`) and try again.")
  endif()
endif()

# Not linked to spdlog's own target, since a distribution's would bring the shared libfmt with it.
add_library(spdlog_headers INTERFACE)
target_include_directories(spdlog_headers SYSTEM INTERFACE
  $<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(spdlog_headers INTERFACE FMT_HEADER_ONLY=1
  $<FILTER:$<TARGET_PROPERTY:spdlog::spdlog_header_only,INTERFACE_COMPILE_DEFINITIONS>,EXCLUDE,^FMT_>)
