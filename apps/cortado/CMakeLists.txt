find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
cortado_batch(sources)
set(commit ${CMAKE_CURRENT_BINARY_DIR}/commit.cpp)
add_custom_target(cortado_commit BYPRODUCTS ${commit}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${commit} -P ${CMAKE_CURRENT_SOURCE_DIR}/study/commit.cmake)
add_executable(cortado_command ${sources} ${commit})
set_target_properties(cortado_command PROPERTIES OUTPUT_NAME cortado)
cortado_cold(TARGET cortado_command)
target_link_libraries(cortado_command PRIVATE cortado_framework cortado_internals CLI11::CLI11)
if(TARGET cortado_mpi)
  add_dependencies(cortado_command cortado_mpi)
endif()
