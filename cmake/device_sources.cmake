# Writes device_sources.h, which has the text of the CUDA sources, since they are compiled at run time.
set(device_sources_folder "${PROJECT_BINARY_DIR}/generated")
set(device_sources "#pragma once\n\nnamespace torchtrace::cuda {\n")
set(device_files elements tensor_cores product attention)
set(device_names Elements TensorCores Product Attention)
foreach(file name IN ZIP_LISTS device_files device_names)
  set(path "${PROJECT_SOURCE_DIR}/csrc/targets/cuda/device/${file}.cuh")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" text)
  string(APPEND device_sources "inline constexpr char k${name}Source[] = R\"cuda(${text})cuda\";\n")
endforeach()
file(CONFIGURE OUTPUT "${device_sources_folder}/device_sources.h"
  CONTENT "@device_sources@}  // namespace torchtrace::cuda\n" @ONLY)
