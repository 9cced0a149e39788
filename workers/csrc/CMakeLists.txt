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
  runtime/thread_pool.cpp
  runtime/tile_permission.cpp)
target_compile_options(_native PRIVATE ${EXACT_FLAGS})
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_kernel_set name source)
  add_library(kernels_${name} OBJECT kernels/${source})
  target_compile_definitions(kernels_${name} PRIVATE KERNEL_SET=${name})
  target_compile_options(kernels_${name} PRIVATE ${EXACT_FLAGS} ${ARGN})
  target_include_directories(kernels_${name} PRIVATE .)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

# One source is compiled once for each instruction set of class fma.
add_kernel_set(portable kernel_set.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(AVXVNNI_FLAGS ${AVX2_FLAGS} -mavxvnni)
  set(AVX512BW_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(AVX512_FLAGS ${AVX512BW_FLAGS} -mavx512vnni)
  set(TILE_FLAGS -mamx-tile -mamx-bf16 -mamx-int8)
  add_kernel_set(avx2 kernel_set.cpp ${AVX2_FLAGS})
  add_kernel_set(avx512 kernel_set.cpp ${AVX512_FLAGS})
  add_kernel_set(avx512bf16 kernel_set.cpp ${AVX512_FLAGS} -mavx512bf16)
  add_kernel_set(with_avxvnni integer_set.cpp ${AVXVNNI_FLAGS})
  add_kernel_set(with_avx512bw integer_set.cpp ${AVX512BW_FLAGS})
  add_kernel_set(amx amx_set.cpp ${AVX512_FLAGS} ${TILE_FLAGS})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(NEON_FLAGS -march=armv8.2-a+dotprod)
  add_kernel_set(neon kernel_set.cpp ${NEON_FLAGS})
endif()

install(TARGETS _native LIBRARY DESTINATION truedraft_workers)

# mypy reads the sources, so an editable install writes the extension's type stub beside them.
if(SKBUILD_STATE STREQUAL "editable")
  nanobind_add_stub(native_stub
    MODULE _native
    OUTPUT ${PROJECT_SOURCE_DIR}/../truedraft_workers/_native.pyi
    PYTHON_PATH $<TARGET_FILE_DIR:_native>
    DEPENDS _native)
endif()
