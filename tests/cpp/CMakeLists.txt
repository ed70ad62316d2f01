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

# The rooms from base to memory, and the cache of tables. These also run under the sanitizers.
file(GLOB sources CONFIGURE_DEPENDS bytes/*.cpp ../../src/table/cached_rows.cpp
     ../../src/table/row_cache.cpp ../../src/table/row_transfers.cpp)
add_executable(bytes_tests ${sources})
target_include_directories(bytes_tests PRIVATE .)
target_link_libraries(bytes_tests PRIVATE headrace_memory GTest::gmock_main)
add_test(NAME bytes COMMAND bytes_tests)

if(NOT HEADRACE_SANITIZE)
  file(GLOB sources CONFIGURE_DEPENDS tensors/*.cpp)
  add_executable(tensors_tests ${sources})
  target_include_directories(tensors_tests PRIVATE .)
  target_link_libraries(tensors_tests PRIVATE headrace_cluster GTest::gmock_main)
  target_compile_definitions(tensors_tests PRIVATE HEADRACE_SHARED="${PROJECT_SOURCE_DIR}/../shared")
  use_aten_header(tensors_tests)
  # Its shards run side by side, where ATen's idle threads would spin on each other's cores.
  foreach(shard RANGE 5)
    add_test(NAME tensors_${shard} COMMAND tensors_tests)
    set_property(TEST tensors_${shard} PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=6 GTEST_SHARD_INDEX=${shard}
                 XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache HEADRACE_DEVICE=cpu OMP_NUM_THREADS=1)
  endforeach()

  # The Python tests load this in place of the driver's library.
  add_library(fake_nvml SHARED fake_nvml.cpp)
  set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                        CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY fake_nvml)
endif()

if(HEADRACE_HAS_CUDA)
  # One suite, for a real card and for the stand-in.
  file(GLOB sources CONFIGURE_DEPENDS gpu/*.cpp)
  add_library(gpu_suite OBJECT ${sources})
  target_include_directories(gpu_suite PUBLIC .)
  target_link_libraries(gpu_suite PUBLIC headrace_graph GTest::gmock_main)
  use_aten_header(gpu_suite)
  add_executable(gpu_tests)
  target_link_libraries(gpu_tests PRIVATE gpu_suite)
  add_test(NAME gpu COMMAND gpu_tests)
  set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "needs a GPU")

  add_library(stand_in SHARED stand_in/blas.cpp stand_in/driver.cpp stand_in/operators.cpp stand_in/runtime.cpp)
  set_target_properties(stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY stand_in)
  target_include_directories(stand_in PRIVATE .)
  target_include_directories(stand_in SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(stand_in PRIVATE torch_cpu)

  # The stand-in comes first, so that its functions hide NVIDIA's.
  add_library(emulated_kernels OBJECT stand_in/own_kernels.cpp)
  target_include_directories(emulated_kernels PRIVATE .)
  target_link_libraries(emulated_kernels PRIVATE headrace_base)
  target_compile_options(emulated_kernels PRIVATE -O2 -fno-strict-aliasing
                         -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
  add_executable(stand_in_tests stand_in/calls_test.cpp $<TARGET_OBJECTS:emulated_kernels>)
  target_link_libraries(stand_in_tests PRIVATE stand_in gpu_suite)
  use_aten_header(stand_in_tests)
  add_test(NAME stand_in COMMAND stand_in_tests)
  set_tests_properties(stand_in PROPERTIES ENVIRONMENT "HEADRACE_NEED_GPU=1;OMP_NUM_THREADS=1")

  # A build without nvcc differs in one library. These make that library, and link the engine with it.
  add_test(NAME builds_without_nvcc COMMAND ${CMAKE_CTEST_COMMAND}
           --build-and-test ${PROJECT_SOURCE_DIR} without_nvcc --build-generator ${CMAKE_GENERATOR}
           --build-noclean --build-target headrace_cuda
           --build-options -DHEADRACE_CUDA=OFF -DPython_EXECUTABLE=${Python_EXECUTABLE}
                           "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}")
  add_executable(without_nvcc_tests stand_in/without_nvcc_test.cpp $<TARGET_OBJECTS:headrace_cuda_absent>)
  target_include_directories(without_nvcc_tests PRIVATE .)
  target_link_libraries(without_nvcc_tests PRIVATE stand_in headrace_train GTest::gmock_main)
  use_aten_header(without_nvcc_tests)
  add_test(NAME runs_without_nvcc COMMAND without_nvcc_tests)
endif()
