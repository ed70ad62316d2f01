set(HEADRACE_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, for a machine that has no build of it")
if(HEADRACE_GTEST_SOURCE)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${HEADRACE_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
  if(NOT TARGET GTest::gmock_main)
    add_library(GTest::gmock_main ALIAS gmock_main)
  endif()
else()
  find_package(GTest REQUIRED CONFIG)
endif()

# Tests take longer to compile than their own code takes to run.
if(NOT HEADRACE_SANITIZE)
  add_compile_options(-O1)
endif()

# What all tests share. Nearly all of a small test's compile time would go to these headers.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(test_support STATIC ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC headrace_io torch_cpu GTest::gmock_main)
target_compile_definitions(test_support PUBLIC HEADRACE_SHARED="${PROJECT_SOURCE_DIR}/../shared"
                           HEADRACE_STORED="${PROJECT_SOURCE_DIR}/tests/python/stored")
use_precompiled_header(test_support tests ${HEADRACE_TENSOR_HEADERS} <gmock/gmock.h>)

add_custom_target(fast_tests)

# add_library_tests(NAME [FAST] [SHARDS count] [USES name...] [THREAD filter] [ADDRESS filter])
#
# Makes NAME_tests from the folder NAME, for the library of that name and those that it USES. Under a
# sanitizer tests take five times as long, so each runs those that pass its GoogleTest filter, or none.
function(add_library_tests name)
  cmake_parse_arguments(ARG "FAST" "SHARDS;THREAD;ADDRESS" "USES" ${ARGN})
  set(filter "*")
  if(HEADRACE_SANITIZE STREQUAL "thread")
    set(filter ${ARG_THREAD})
  elseif(HEADRACE_SANITIZE)
    set(filter ${ARG_ADDRESS})
  endif()
  if(NOT filter)
    return()
  endif()
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  list(TRANSFORM ARG_USES PREPEND headrace_)
  target_link_libraries(${name}_tests PRIVATE headrace_${name} ${ARG_USES} test_support)
  use_precompiled_header(${name}_tests tests)
  if(NOT ARG_SHARDS OR HEADRACE_SANITIZE)
    set(ARG_SHARDS 1)
  endif()
  foreach(shard RANGE 1 ${ARG_SHARDS})
    math(EXPR index "${shard} - 1")
    add_test(NAME ${name}_${shard} COMMAND ${name}_tests --gtest_filter=${filter})
    if(ARG_FAST)
      set_property(TEST ${name}_${shard} PROPERTY LABELS fast)
      add_dependencies(fast_tests ${name}_tests)
    endif()
    # Tests run side by side, where ATen's idle threads would spin on each other's cores.
    set_property(TEST ${name}_${shard} PROPERTY ENVIRONMENT OMP_NUM_THREADS=1 HEADRACE_DEVICE=cpu
                 GTEST_TOTAL_SHARDS=${ARG_SHARDS} GTEST_SHARD_INDEX=${index}
                 XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache
                 TSAN_OPTIONS=halt_on_error=1:allow_addr2line=1 ASAN_OPTIONS=allow_addr2line=1)
  endforeach()
endfunction()

set(kv_tiers "LastingCache.*:WindowCache.*Disk*:*Damaged*:RecurrentCache.AChat*")
set(engine "Service.*:OneModel.Cancelling*:PlannedBatch.LayersSpill*")
add_library_tests(base FAST THREAD * ADDRESS *)
add_library_tests(io FAST USES formats THREAD * ADDRESS *)
add_library_tests(kernels FAST THREAD *Threads* ADDRESS *)
add_library_tests(memory FAST THREAD * ADDRESS *)
add_library_tests(ops)
add_library_tests(table FAST THREAD * ADDRESS *)
add_library_tests(plan)
add_library_tests(kv FAST USES infer train THREAD ${kv_tiers} ADDRESS "${kv_tiers}:WindowCache.*")
add_library_tests(infer FAST USES train THREAD ${engine} ADDRESS "${engine}:OneModel.*:Engine.ATrunc*:Speculation.*")
add_library_tests(train USES infer SHARDS 2 ADDRESS "Dataset.*:Checkpoint.*:Prequantised.*:*LastingCache*/0")
add_library_tests(run USES train SHARDS 2 THREAD "Resume.*:ShortTransfers.*" ADDRESS "Resume.*:ShortTransfers.*:Watch*")
add_library_tests(tasks FAST ADDRESS StoredGraph.*)
add_library_tests(cluster FAST)
if(HEADRACE_SANITIZE)
  return()
endif()

# The Python tests load this in place of the driver's library.
add_library(fake_nvml SHARED fake_cuda/fake_nvml.cpp)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                      CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY fake_nvml)

if(HEADRACE_HAS_CUDA)
  # One suite, for a real card and for the fake CUDA.
  file(GLOB sources CONFIGURE_DEPENDS gpu/*.cpp)
  add_library(gpu_suite OBJECT ${sources})
  target_link_libraries(gpu_suite PUBLIC headrace_infer headrace_tasks headrace_train test_support)
  use_precompiled_header(gpu_suite tests)
  add_executable(gpu_tests)
  target_link_libraries(gpu_tests PRIVATE gpu_suite)
  add_test(NAME gpu COMMAND gpu_tests)
  set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "needs a GPU")

  add_library(fake_cuda SHARED fake_cuda/blas.cpp fake_cuda/driver.cpp fake_cuda/operators.cpp fake_cuda/runtime.cpp)
  set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY fake_cuda)
  target_include_directories(fake_cuda PRIVATE .)
  target_include_directories(fake_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(fake_cuda PRIVATE torch_cpu)

  # The fake CUDA comes first, so that its functions hide NVIDIA's.
  add_library(emulated_kernels OBJECT fake_cuda/own_kernels.cpp)
  target_include_directories(emulated_kernels PRIVATE .)
  target_link_libraries(emulated_kernels PRIVATE headrace_base)
  target_compile_options(emulated_kernels PRIVATE -O2 -fno-strict-aliasing
                         -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
  add_executable(fake_cuda_tests fake_cuda/calls_test.cpp $<TARGET_OBJECTS:emulated_kernels>)
  target_link_libraries(fake_cuda_tests PRIVATE fake_cuda gpu_suite)
  use_precompiled_header(fake_cuda_tests tests)
  add_test(NAME fake_cuda COMMAND fake_cuda_tests)
  set_tests_properties(fake_cuda PROPERTIES ENVIRONMENT "HEADRACE_NEED_GPU=1;OMP_NUM_THREADS=1")

  # A build without nvcc differs in one library. These make that library, and link the engine with it.
  add_test(NAME builds_without_nvcc COMMAND ${CMAKE_CTEST_COMMAND}
           --build-and-test ${PROJECT_SOURCE_DIR} without_nvcc --build-generator ${CMAKE_GENERATOR}
           --build-noclean --build-target headrace_cuda
           --build-options -DHEADRACE_CUDA=OFF -DHEADRACE_REDIS=OFF -DPython_EXECUTABLE=${Python_EXECUTABLE}
                           "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}")
  add_executable(without_nvcc_tests fake_cuda/without_nvcc_test.cpp $<TARGET_OBJECTS:headrace_cuda_absent>)
  target_link_libraries(without_nvcc_tests PRIVATE fake_cuda headrace_train test_support)
  use_precompiled_header(without_nvcc_tests tests)
  add_test(NAME runs_without_nvcc COMMAND without_nvcc_tests)
endif()
