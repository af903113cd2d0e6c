# Defines vector_loops: the fused kernels' loops and the layers' kernels, compiled once for each instruction set.
add_library(vector_loops INTERFACE)

set_property(SOURCE csrc/targets/cpu/vector/pairs.cpp APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)

function(add_loops set capability)
  add_library(${set}_loops OBJECT csrc/targets/cpu/vector/loops.cpp csrc/targets/cpu/vector/pairs.cpp)
  target_link_libraries(${set}_loops PRIVATE torch_headers)
  target_compile_definitions(${set}_loops PRIVATE
    FIND_LOOP=find_${set}_loop FIND_PAIR=find_${set}_pair CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(${set}_loops PRIVATE -O3 -fno-math-errno -fno-trapping-math -Wno-psabi ${ARGN})
  # GCC 12 mistakes the deliberately undefined vectors of its own AVX-512 headers.
  target_compile_options(${set}_loops PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  target_sources(vector_loops INTERFACE $<TARGET_OBJECTS:${set}_loops>)
endfunction()

# First, since of an inline function that several sets share the linker keeps the first copy.
add_loops(portable DEFAULT)

# A torch that was built without Sleef's vector functions can't serve at::vec.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND EXISTS "${torch_include}/sleef.h")
  add_loops(avx2 AVX2 -mavx2 -mfma -mf16c)
  add_loops(avx512 AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c -mprefer-vector-width=512)
  foreach(set avx2 avx512)
    foreach(layer attention attention_gradients blocks convolution depthwise packed panel pooling product)
      target_sources(${set}_loops PRIVATE csrc/targets/cpu/vector/${layer}.cpp)
    endforeach()
  endforeach()
  set_property(SOURCE csrc/targets/cpu/loops.cpp csrc/targets/cpu/processor.cpp
    APPEND PROPERTY COMPILE_DEFINITIONS TORCHTRACE_X86_LOOPS)
endif()
