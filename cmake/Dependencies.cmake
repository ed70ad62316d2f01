find_package(Threads REQUIRED)
if(HEADRACE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
endif()

# libtorch comes from the wheel. Its own CMake package demands a CUDA toolkit, so the targets are
# made from its paths instead.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.metadata as m; d = m.distribution('torch'); print(d.locate_file('torch'), d.version, sep=';', end='')"
  OUTPUT_VARIABLE torch_facts RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Run: pip install 'torch==2.11.0'")
endif()
list(GET torch_facts 0 TORCH_ROOT)
list(GET torch_facts 1 TORCH_VERSION)

# The headers alone give fmt, at::vec and pybind11.
add_library(torch_headers INTERFACE)
target_include_directories(torch_headers SYSTEM INTERFACE ${TORCH_ROOT}/include)
target_compile_definitions(torch_headers INTERFACE FMT_HEADER_ONLY)

add_library(torch_cpu INTERFACE)
target_link_libraries(torch_cpu INTERFACE
  torch_headers ${TORCH_ROOT}/lib/libtorch_cpu.so ${TORCH_ROOT}/lib/libc10.so)

find_package(nlohmann_json 3.10 QUIET)
find_path(URING_INCLUDE_DIR liburing.h)
# Static where possible, so that a wheel needs nothing from the system.
find_library(URING_LIBRARY NAMES liburing.a uring)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT nlohmann_json_FOUND OR NOT URING_INCLUDE_DIR OR NOT URING_LIBRARY OR NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "Building needs liburing, nlohmann/json and xxHash. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install liburing-dev nlohmann-json3-dev libxxhash-dev")
endif()
add_library(xxhash_headers INTERFACE)
target_include_directories(xxhash_headers SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})

add_library(uring INTERFACE)
target_include_directories(uring SYSTEM INTERFACE ${URING_INCLUDE_DIR})
target_link_libraries(uring INTERFACE ${URING_LIBRARY})

option(HEADRACE_REDIS "Build the client of the shared KV pool, if hiredis and OpenSSL 3 are found" ON)
set(HEADRACE_HAS_REDIS OFF)
if(HEADRACE_REDIS)
  find_path(HIREDIS_INCLUDE_DIR hiredis/hiredis.h)
  find_library(HIREDIS_LIBRARY NAMES libhiredis.a hiredis)
  # The system's own, which gets its security updates.
  find_package(OpenSSL 3 QUIET)
  if(HIREDIS_INCLUDE_DIR AND HIREDIS_LIBRARY AND OPENSSL_FOUND)
    set(HEADRACE_HAS_REDIS ON)
    add_library(hiredis INTERFACE)
    target_include_directories(hiredis SYSTEM INTERFACE ${HIREDIS_INCLUDE_DIR})
    target_link_libraries(hiredis INTERFACE ${HIREDIS_LIBRARY})
  else()
    message(STATUS "hiredis or OpenSSL 3 was not found, so --kv-pool will be refused")
  endif()
endif()
