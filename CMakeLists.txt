cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)

option(STOKER_PYTHON "Build the Python extension as well as the kernels" ON)
option(STOKER_EMULATE_AVX512 "Run the AVX-512 kernels' code on AVX2, for testing only" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# For reproducible bits, the compiler must not fuse or reorder floating-point operations.
set(strict -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wno-psabi)

# Reconfigure when a file is added, which changes its directory's modification time. A glob's own
# CONFIGURE_DEPENDS would instead leave a step to run in every build, even a finished one.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc csrc/simd)
file(GLOB bindings csrc/module.cpp csrc/bind_*.cpp)
file(GLOB drivers csrc/*.cpp)
list(REMOVE_ITEM drivers ${bindings})
file(GLOB vector_code csrc/simd/*.cpp)

add_library(kernels STATIC ${drivers})
target_compile_options(kernels PRIVATE ${strict})
target_link_libraries(kernels PUBLIC Threads::Threads)

# The vector kernels are written once, and compiled once for each instruction set.
function(add_isa name)
  add_library(${name} OBJECT ${vector_code})
  target_compile_definitions(${name} PRIVATE STOKER_ISA=${name})
  target_compile_options(${name} PRIVATE ${strict} ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(portable -DSTOKER_LANES=4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(STOKER_EMULATE_AVX512)
    target_compile_definitions(kernels PRIVATE STOKER_EMULATE_AVX512)
  else()
    set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(vnni -mavx512vnni)
    set(bf16 -mavx512bf16)
  endif()
  add_isa(avx2 -DSTOKER_LANES=8 ${avx2})
  add_isa(avx512 -DSTOKER_LANES=16 ${avx2} ${avx512})
  set(byte_dot -DSTOKER_LANES=16 -DSTOKER_BYTE_DOT ${avx2} ${avx512} ${vnni})
  add_isa(avx512_vnni ${byte_dot})
  add_isa(avx512_bf16 ${byte_dot} -DSTOKER_BF16_DOT ${bf16})
endif()

if(STOKER_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NB_STATIC ${bindings})
  target_link_libraries(_kernels PRIVATE kernels)
  if(STOKER_EMULATE_AVX512)
    set_property(SOURCE csrc/module.cpp PROPERTY COMPILE_DEFINITIONS STOKER_EMULATE_AVX512)
  endif()
  install(TARGETS _kernels LIBRARY DESTINATION stoker/ops)
endif()
