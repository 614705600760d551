# A project of its own, built against an installed Cortado:
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(CortadoExamples LANGUAGES C CXX)

find_package(Cortado 0.1 REQUIRED COMPONENTS primitives OPTIONAL_COMPONENTS framework)

add_executable(convolution convolution.c)
target_link_libraries(convolution PRIVATE Cortado::c)

add_executable(fused_graph fused_graph.cpp)
target_link_libraries(fused_graph PRIVATE Cortado::primitives)

add_executable(training_loop training_loop.cpp)
target_link_libraries(training_loop PRIVATE Cortado::primitives)

if(Cortado_framework_FOUND)
  add_executable(custom_layer custom_layer.cpp)
  target_link_libraries(custom_layer PRIVATE Cortado::framework)
endif()
