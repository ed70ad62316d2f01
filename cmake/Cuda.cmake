# Sets HEADRACE_HAS_CUDA if the engine's own CUDA kernels are to be compiled.
option(HEADRACE_CUDA "Compile the CUDA kernels, if nvcc is found" ON)
set(HEADRACE_CUDA_ARCHITECTURES present CACHE STRING
    "present (the cards of this machine, or else as for release), release, or a list such as 89;90")

set(HEADRACE_HAS_CUDA OFF)
if(NOT HEADRACE_CUDA OR HEADRACE_SANITIZE OR NOT EXISTS ${TORCH_ROOT}/lib/libc10_cuda.so)
  return()
endif()

find_program(HEADRACE_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda)
if(NOT HEADRACE_NVCC)
  message(STATUS "No nvcc was found, so a GPU will run slower kernels")
  return()
endif()

# A toolkit that is too old, or at odds with the C++ compiler, must not cost the whole build.
set(trial ${PROJECT_BINARY_DIR}/nvcc_trial.cu)
file(CONFIGURE OUTPUT ${trial} CONTENT "#include <span>\n__global__ void kernel() {}\n")
execute_process(COMMAND ${HEADRACE_NVCC} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -arch=sm_80 -c ${trial} -o ${trial}.o
                RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE complaint)
if(failed)
  message(WARNING "${HEADRACE_NVCC} cannot compile C++20, so a GPU will run slower kernels:\n${complaint}")
  return()
endif()

set(wanted ${HEADRACE_CUDA_ARCHITECTURES})
if(wanted STREQUAL "present")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  RESULT_VARIABLE failed OUTPUT_VARIABLE present ERROR_QUIET)
  string(REPLACE "." "" present "${present}")
  string(REGEX MATCHALL "[0-9]+" wanted "${present}")
  list(REMOVE_DUPLICATES wanted)
  if(failed OR NOT wanted)
    set(wanted release)
  endif()
endif()
if(wanted STREQUAL "release")
  # Code for X.0 runs on every X.y.
  set(wanted 80 90 100 120)
endif()
# The driver compiles this for any card that the list leaves out, or that nvcc is too old for.
set(CMAKE_CUDA_ARCHITECTURES 80-virtual)
execute_process(COMMAND ${HEADRACE_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
foreach(architecture IN LISTS wanted)
  if(architecture GREATER_EQUAL 80 AND known MATCHES "sm_${architecture}\n")
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
  endif()
endforeach()
message(STATUS "CUDA kernels: ${CMAKE_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_COMPILER ${HEADRACE_NVCC})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# The runtime is linked statically and hidden, so the package loads with no CUDA library at all.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
# CMake knows this flag only from 3.25.2 on, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(HEADRACE_HAS_CUDA ON)
