cmake_minimum_required(VERSION 3.18...4.0)
project(forerun LANGUAGES CXX)

option(FORERUN_WERROR "Treat warnings as errors" OFF)
set(FORERUN_SANITIZE "" CACHE STRING "A value for -fsanitize=")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Forerun needs Clang or GCC: set CXX to one of them.")
endif()
# GCC does not align the stack for AVX there.
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "On Windows, Forerun needs Clang: set CXX to clang-cl.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # there are none, and Clang's scanner is a separate package
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)  # Python does not ship the C++ runtime's DLL

if(MSVC)  # clang-cl, which would ignore GCC's -f and -O options, and take -Wall for all warnings
  set(gnu /clang:)
  set(warnings /W4)
else()
  set(warnings -Wall -Wextra)
endif()
list(APPEND warnings $<$<BOOL:${FORERUN_WERROR}>:-Werror>)

# Bit identity needs every fused multiply-add to be written out.
add_compile_options(${gnu}-ffp-contract=off ${gnu}-fno-math-errno)
if(FORERUN_SANITIZE)
  add_compile_options(-fsanitize=${FORERUN_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${FORERUN_SANITIZE})
endif()

# One copy of the kernels per instruction set. Nothing else gets these flags.
function(compile_kernels name source)
  add_library(kernels_${name} OBJECT ${PROJECT_SOURCE_DIR}/csrc/kernels/${source}.cpp)
  target_compile_definitions(kernels_${name} PRIVATE FORERUN_KERNELS=kernels_${name})
  target_compile_options(kernels_${name} PRIVATE
    ${gnu}-O2 ${gnu}-ftree-vectorize ${warnings} ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC's own AVX-512 headers set these off.
    target_compile_options(kernels_${name} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  if(FORERUN_SANITIZE)
    target_compile_options(kernels_${name} PRIVATE -O1 -DFORERUN_NO_UNROLL)
  endif()
endfunction()

function(add_kernels name source)
  compile_kernels(${name} ${source} ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(core PRIVATE FORERUN_HAS_${upper})
endfunction()

# An older compiler or assembler does without the newest instruction sets.
include(CheckCXXSourceCompiles)
function(check_instruction result instruction)
  set(CMAKE_REQUIRED_FLAGS "${ARGN}")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)  # there is nothing to link
  check_cxx_source_compiles("int main() { asm(\"${instruction}\" :); }" ${result})
endfunction()

find_package(Threads REQUIRED)
add_library(core STATIC
  csrc/attention.cpp csrc/buffer.cpp csrc/cache.cpp csrc/dispatch.cpp csrc/experts.cpp
  csrc/lineage.cpp csrc/matrix.cpp csrc/operations.cpp csrc/page_store.cpp csrc/pass.cpp
  csrc/program.cpp csrc/recurrent.cpp csrc/roofline.cpp csrc/thread_pool.cpp)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PRIVATE ${gnu}-O3 ${warnings})
target_link_libraries(core PUBLIC Threads::Threads)

add_kernels(portable kernels -DFORERUN_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)  # without PREFETCHW, Haswell skips it
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  set(vnni ${avx512} -mavx512vnni -DFORERUN_VNNI)
  add_kernels(avx512_bf16 kernels ${vnni} -mavx512bf16 -DFORERUN_BF16)
  add_kernels(avx512_vnni kernels ${vnni})
  add_kernels(avx512 kernels ${avx512})
  add_kernels(avx2 kernels ${avx2})
  check_instruction(has_avx_vnni "%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0" -mavxvnni)
  if(has_avx_vnni)
    add_kernels(avx_vnni kernels ${avx2} -mavxvnni -DFORERUN_VNNI)
  endif()
  check_instruction(has_amx tilerelease -mamx-tile)
  if(has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_kernels(amx amx ${vnni} -mamx-tile -mamx-bf16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon kernels)
  add_kernels(neon_dot kernels -march=armv8.2-a+dotprod)
  check_instruction(has_i8mm "smmla v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod+i8mm)
  if(has_i8mm)
    add_kernels(neon_i8mm kernels -march=armv8.2-a+dotprod+i8mm -DFORERUN_I8MM)
  endif()
endif()

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS csrc/module.cpp)
  target_compile_options(_native PRIVATE ${warnings})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION forerun)
  # nanobind and its hash map are linked in, so a wheel carries their licences.
  file(READ ${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h header)
  string(REGEX MATCH "^/\\*\\*([^*]|\\*[^/])*\\*/" notice "${header}")
  file(WRITE ${PROJECT_BINARY_DIR}/robin_map.LICENSE "${notice}\n")
  file(GLOB licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${licence} ${PROJECT_BINARY_DIR}/robin_map.LICENSE
    DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)
else()
  add_subdirectory(tests/native)
endif()
