# Finds Python and its headers. Only the unit tests embed an interpreter, so libpython is optional.
find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module Development.Embed)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "torchtrace needs the C headers of ${Python_EXECUTABLE}. Install them (Debian, Ubuntu: \
`apt install python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}-dev`).")
endif()
