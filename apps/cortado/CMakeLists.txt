find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(cortado_command ${sources})
set_target_properties(cortado_command PROPERTIES OUTPUT_NAME cortado)
target_compile_options(cortado_command PRIVATE -O0)
target_link_libraries(cortado_command PRIVATE cortado_framework CLI11::CLI11)
