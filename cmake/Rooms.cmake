# add_room(NAME [ATEN] [EXCLUDE file...] [LINK library...])
#
# Makes the library headrace_NAME from src/NAME. A room may include only itself and the rooms added
# before it, and only an ATEN room may include tensors. The build fails otherwise.
function(add_room name)
  cmake_parse_arguments(ARG "ATEN" "" "EXCLUDE;LINK" ${ARGN})
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${name}/*.cpp ${name}/*.h)
  get_property(earlier GLOBAL PROPERTY headrace_rooms)
  set_property(GLOBAL APPEND PROPERTY headrace_rooms ${name})

  set(stamp ${CMAKE_CURRENT_BINARY_DIR}/${name}.checked)
  set(script ${PROJECT_SOURCE_DIR}/cmake/CheckIncludes.cmake)
  add_custom_command(
    OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" "-DROOMS=${earlier};${name}" -DATEN=${ARG_ATEN} -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${files} ${script}
    COMMENT "Checking the includes of ${name}/"
    VERBATIM)

  foreach(file IN LISTS ARG_EXCLUDE)
    list(REMOVE_ITEM files ${CMAKE_CURRENT_SOURCE_DIR}/${name}/${file})
  endforeach()
  set(target headrace_${name})
  add_library(${target} STATIC ${files} ${stamp})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  list(TRANSFORM earlier PREPEND headrace_)
  target_link_libraries(${target} PUBLIC ${earlier} ${ARG_LINK})
  if(ARG_ATEN)
    use_aten_header(${target})
  endif()
endfunction()

# All targets share one precompiled ATen header, which the first of them builds.
function(use_aten_header target)
  get_property(owner GLOBAL PROPERTY headrace_aten_header_owner)
  if(owner)
    # An executable would be compiled with -fPIE, which the header was not.
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${target} PRIVATE -fPIC)
    target_precompile_headers(${target} REUSE_FROM ${owner})
  else()
    target_precompile_headers(${target} PRIVATE <ATen/core/Tensor.h> <fmt/format.h>)
    set_property(GLOBAL PROPERTY headrace_aten_header_owner ${target})
  endif()
endfunction()
