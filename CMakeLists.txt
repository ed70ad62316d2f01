cmake_minimum_required(VERSION 3.25)
project(Headrace LANGUAGES CXX)

option(HEADRACE_PYTHON "Build the Python extension" OFF)
option(HEADRACE_TESTS "Build the C++ tests and benchmarks, with warnings as errors" OFF)
set(HEADRACE_SANITIZE "" CACHE STRING
    "A value for -fsanitize. Only the libraries that need no ATen tensors are then built")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of a file's time goes to the headers that it shares with its neighbours.
option(CMAKE_UNITY_BUILD "Compile several files as one" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20 CACHE STRING "How many")
# Only the kernels gain from -O3, and they ask for it themselves.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${HEADRACE_TESTS})
if(HEADRACE_SANITIZE)
  add_compile_options(-fsanitize=${HEADRACE_SANITIZE} -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=${HEADRACE_SANITIZE})
endif()

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Libraries.cmake)
add_subdirectory(src)

if(HEADRACE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(NOT HEADRACE_SANITIZE)
    add_subdirectory(benchmarks)
  endif()
endif()
