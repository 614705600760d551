find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
cortado_batch(sources)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
add_custom_target(cortado_embed BYPRODUCTS ${embedded}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_SOURCE_DIR}/study/embed.cmake)
add_executable(cortado_command ${sources} ${embedded})
set_target_properties(cortado_command PROPERTIES OUTPUT_NAME cortado)
cortado_cold(TARGET cortado_command)
target_link_libraries(cortado_command PRIVATE cortado_framework cortado_internals CLI11::CLI11
  nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
if(TARGET cortado_mpi)
  add_dependencies(cortado_command cortado_mpi)
endif()
