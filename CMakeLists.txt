cmake_minimum_required(VERSION 3.22)
project(Cortado VERSION 0.1.0 LANGUAGES C CXX
  DESCRIPTION "Deep-learning primitives and a Caffe-style framework")

option(CORTADO_CUDA "Build the CUDA engines, if a toolkit is found" ON)
option(CORTADO_FRAMEWORK "Build the framework and the cortado command" ON)
option(CORTADO_PYTHON_MODULE "Build the Python package's module; pip sets this" OFF)
option(CORTADO_TESTS "Build the tests" ON)
option(CORTADO_WERROR "Treat compiler warnings as errors" OFF)
set(CORTADO_CUDA_ARCHITECTURES "75-real;80;90a-real" CACHE STRING
  "GPUs to build for. The default holds Turing, Ampere and Hopper code, and PTX for later cards")

include(cmake/Toolchain.cmake)
include(cmake/Batches.cmake)

add_subdirectory(primitives)
if(CORTADO_FRAMEWORK)
  include(cmake/Schemas.cmake)
  add_subdirectory(data)
  add_subdirectory(framework)
endif()
add_subdirectory(apps)
include(cmake/Install.cmake)
if(CORTADO_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
