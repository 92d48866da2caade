# One library for each instruction set, so that the linker cannot hand one set's copy of an inline
# function to another, and one that asks the processor which it can run. None links to llama.cpp.
cmake_minimum_required(VERSION 3.21)
project(cortexlite_kernels CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  add_compile_options(/W3 /bigobj)
  set(avx2 /arch:AVX2)
  set(avxvnni /arch:AVX2)
  set(avx512bw /arch:AVX512)
  set(avx512 /arch:AVX512)
else()
  # Only the fused multiply-adds that the source spells out: every tile shape must round alike.
  set(common -Wall -Wextra -ffp-contract=off -fno-math-errno)
  if(DEFINED ENV{KERNELS_WERROR})  # for the tests. A user's compiler may know newer warnings.
    list(APPEND common -Werror)
  endif()
  set(avx2 -mavx2 -mfma -mf16c)
  set(avxvnni ${avx2} -mavxvnni)
  set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512 ${avx512bw} -mavx512vnni)
  set(dotprod -march=armv8.2-a+dotprod)
  set(i8mm -march=armv8.2-a+dotprod+i8mm)
  if(MSVC)  # clang-cl
    list(APPEND common -Wno-unknown-warning-option -Wno-overriding-option)  # of /fp:precise
    foreach(flags common dotprod i8mm)
      list(TRANSFORM ${flags} PREPEND /clang:)
    endforeach()
  endif()
  add_compile_options(${common})
endif()

# The compiler is asked, since it may build for another processor than the machine's own.
check_cxx_symbol_exists(__aarch64__ cstddef for_arm)
if(for_arm)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # it would move loads so early that sums are spilled
    add_compile_options(-fno-schedule-insns)
  endif()
  set(SETS dotprod i8mm CACHE STRING "The instruction sets to build")
else()
  set(SETS avx2 avxvnni avx512bw avx512 CACHE STRING "The instruction sets to build")
endif()

function(add_module name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "")
  install(TARGETS ${name} DESTINATION .)
endfunction()

add_module(processor src/processor.cpp)
foreach(name ${SETS})
  list(GET ${name} -1 newest_flag)
  check_cxx_compiler_flag(${newest_flag} knows_${name})
  if(knows_${name})
    add_module(${name} src/formats.cpp src/backend.cpp src/product.cpp src/keys.cpp src/attention.cpp
               src/rows.cpp src/rotations.cpp src/recurrent.cpp src/peak.cpp)
    string(TOUPPER ${name} macro)
    target_compile_definitions(${name} PRIVATE KERNELS_${macro})
    target_compile_options(${name} PRIVATE ${${name}})
  endif()
endforeach()
