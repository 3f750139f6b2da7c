cmake_minimum_required(VERSION 3.18...4.0)
project(forerun LANGUAGES CXX)

option(FORERUN_WERROR "Treat warnings as errors" OFF)
set(FORERUN_SANITIZE "" CACHE STRING "A value for -fsanitize=")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "Forerun builds with GCC or Clang on Linux or macOS. On Windows, use WSL.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Bit identity needs every fused multiply-add to be written out.
add_compile_options(-ffp-contract=off -fno-math-errno)
set(warnings -Wall -Wextra $<$<BOOL:${FORERUN_WERROR}>:-Werror>)
if(FORERUN_SANITIZE)
  add_compile_options(-fsanitize=${FORERUN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FORERUN_SANITIZE})
endif()

# One copy of the kernels per instruction set. Nothing else gets these flags.
function(add_kernels name source)
  add_library(kernels_${name} OBJECT csrc/kernels/${source}.cpp)
  target_compile_definitions(kernels_${name} PRIVATE FORERUN_KERNELS=kernels_${name})
  target_compile_options(kernels_${name} PRIVATE -O2 -ftree-vectorize ${warnings} ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC's own AVX-512 headers set these off.
    target_compile_options(kernels_${name} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  if(FORERUN_SANITIZE)
    target_compile_options(kernels_${name} PRIVATE -O1 -DFORERUN_NO_UNROLL)
  endif()
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

find_package(Threads REQUIRED)
add_library(core STATIC
  csrc/bandwidth.cpp csrc/buffer.cpp csrc/cache.cpp csrc/dispatch.cpp csrc/matrix.cpp
  csrc/operations.cpp csrc/pass.cpp csrc/program.cpp csrc/thread_pool.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PRIVATE -O3 ${warnings})
target_link_libraries(core PUBLIC Threads::Threads)

add_kernels(portable kernels -DFORERUN_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernels(avx2 kernels ${avx2})
  add_kernels(avx512 kernels ${avx512})
  add_kernels(avx512_vnni kernels ${avx512} -mavx512vnni -DFORERUN_VNNI)
  add_kernels(avx512_bf16 bf16 ${avx512} -mavx512vnni -mavx512bf16 -DFORERUN_VNNI -DFORERUN_BF16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon kernels)
  add_kernels(neon_dot kernels -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/module.cpp)
  target_compile_options(_native PRIVATE ${warnings})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
else()
  add_subdirectory(tests/native)
endif()
