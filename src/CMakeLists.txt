add_room(base LINK torch_headers xxhash_headers Threads::Threads)
add_room(io LINK uring nlohmann_json::nlohmann_json)
add_room(device LINK torch_cpu ${CMAKE_DL_LIBS})
add_room(kernels EXCLUDE cpu/table.cpp cuda/absent.cpp cuda/torch_allocator.cpp)
add_room(memory)

# One build of the CPU kernels per instruction set. The portable one comes first, so that where
# builds share an inline function of a library, the linker keeps the copy that runs everywhere.
function(add_cpu_kernels isa)
  set(target headrace_kernels_${isa})
  add_library(${target} OBJECT kernels/cpu/table.cpp)
  target_link_libraries(${target} PRIVATE headrace_base)
  target_compile_definitions(${target} PRIVATE HEADRACE_ISA=${isa} CPU_CAPABILITY=headrace_${isa})
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -fwrapv -fno-math-errno ${ARGN})
  if(HEADRACE_SANITIZE)
    # These make the tiles five times slower to compile, and AddressSanitizer still checks their bounds.
    target_compile_options(${target} PRIVATE -fno-sanitize=null,pointer-overflow,object-size,vptr
                           -fno-sanitize-address-use-after-scope)
  else()
    target_compile_options(${target} PRIVATE -O3)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 mistakes the undefined vectors inside its own AVX-512 intrinsics for faults.
    target_compile_options(${target} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized -Wno-psabi)
  endif()
  target_sources(headrace_kernels PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -DCPU_CAPABILITY_AVX512)
  set_source_files_properties(base/checksum_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
  add_cpu_kernels(avx2 ${avx2} -DCPU_CAPABILITY_AVX2)
  add_cpu_kernels(avx512 ${avx512})
  add_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()

if(HEADRACE_SANITIZE)
  return()
endif()

# Apart from the room, so that tests can put other kernels in their place.
add_library(headrace_cuda_absent OBJECT kernels/cuda/absent.cpp)
target_link_libraries(headrace_cuda_absent PRIVATE headrace_base)
if(HEADRACE_HAS_CUDA)
  add_library(headrace_cuda STATIC kernels/cuda/table.cu kernels/cuda/torch_allocator.cpp)
  target_link_libraries(headrace_cuda PRIVATE headrace_base)
  target_include_directories(headrace_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_options(headrace_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;--threads=0>")
  target_link_options(headrace_cuda INTERFACE LINKER:--exclude-libs,libcudart_static.a)
else()
  add_library(headrace_cuda STATIC $<TARGET_OBJECTS:headrace_cuda_absent>)
endif()

add_room(comm ATEN)
add_room(ops ATEN LINK headrace_cuda)
add_room(table ATEN)
add_room(models ATEN)
add_room(plan ATEN)
add_room(infer ATEN)
add_room(train ATEN)
add_room(graph ATEN)
add_room(cluster ATEN LINK hiredis OpenSSL::SSL)

if(HEADRACE_PYTHON)
  file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
  Python_add_library(_engine MODULE WITH_SOABI ${bindings})
  target_link_libraries(_engine PRIVATE headrace_cluster)
  # Its time goes to compiling pybind11's templates, and not to running them.
  target_compile_options(_engine PRIVATE -O1)
  target_link_options(_engine PRIVATE LINKER:--exclude-libs,ALL)

  # The package reads this before it loads the extension.
  file(GENERATE OUTPUT torch_version.txt CONTENT "${TORCH_VERSION}\n")
  install(TARGETS _engine DESTINATION headrace)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION headrace)
endif()
