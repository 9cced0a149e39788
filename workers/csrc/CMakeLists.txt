cmake_minimum_required(VERSION 3.18)
project(truedraft_native CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The compiler may neither fuse nor reorder arithmetic: the source fixes every rounding.
set(EXACT_FLAGS -O3 -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)

nanobind_add_module(_native NOMINSIZE
  bindings.cpp
  kernel_sets.cpp
  runtime/barrier.cpp
  runtime/shared_group.cpp
  runtime/thread_pool.cpp)
target_compile_options(_native PRIVATE ${EXACT_FLAGS})
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, compiled once for each instruction set.
function(add_kernel_set name)
  add_library(kernels_${name} OBJECT kernels/kernel_set.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KERNEL_SET=${name})
  target_compile_options(kernels_${name} PRIVATE ${EXACT_FLAGS} ${ARGN})
  target_include_directories(kernels_${name} PRIVATE .)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernel_set(avx2 ${AVX2_FLAGS})
  add_kernel_set(avx512 ${AVX512_FLAGS})
  add_kernel_set(avx512bf16 ${AVX512_FLAGS} -mavx512bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION truedraft_workers)
