set(HEADRACE_TENSOR_HEADERS <ATen/core/Tensor.h> <fmt/format.h> <nlohmann/json.hpp> <filesystem>)

# add_engine_library(NAME [ATEN] [USES name...] [EXCLUDE pattern...] [LINK library...])
#
# Makes the library headrace_NAME from src/NAME. It may include only its own headers and those of the
# libraries that it USES, and tensors only with ATEN. The build fails otherwise.
function(add_engine_library name)
  cmake_parse_arguments(ARG "ATEN" "" "USES;EXCLUDE;LINK" ${ARGN})
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${name}/*.cpp ${name}/*.h)

  set(stamp ${CMAKE_CURRENT_BINARY_DIR}/${name}.checked)
  set(script ${PROJECT_SOURCE_DIR}/cmake/CheckIncludes.cmake)
  add_custom_command(
    OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" "-DALLOWED=${ARG_USES};${name}" -DATEN=${ARG_ATEN} -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${files} ${script}
    COMMENT "Checking the includes of ${name}/"
    VERBATIM)

  foreach(pattern IN LISTS ARG_EXCLUDE)
    list(FILTER files EXCLUDE REGEX "/src/${name}/${pattern}")
  endforeach()
  set(target headrace_${name})
  add_library(${target} STATIC ${files})
  # As a source, the check would have the library wait until those that it uses are linked.
  add_custom_target(${target}_includes DEPENDS ${stamp})
  add_dependencies(${target} ${target}_includes)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  list(TRANSFORM ARG_USES PREPEND headrace_)
  target_link_libraries(${target} PUBLIC ${ARG_USES} ${ARG_LINK})
  if(ARG_ATEN)
    target_link_libraries(${target} PUBLIC torch_cpu)
    use_precompiled_header(${target} aten ${HEADRACE_TENSOR_HEADERS})
  endif()
endfunction()

# use_precompiled_header(TARGET NAME HEADER...)
#
# All targets that give one NAME share one precompiled header, which the first of them builds.
function(use_precompiled_header target name)
  get_property(owner GLOBAL PROPERTY headrace_${name}_header_owner)
  # An executable would be compiled with -fPIE, and a library's header is not.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
  if(owner)
    target_precompile_headers(${target} REUSE_FROM ${owner})
  else()
    target_precompile_headers(${target} PRIVATE ${ARGN})
    set_property(GLOBAL PROPERTY headrace_${name}_header_owner ${target})
  endif()
endfunction()
