find_package(CURL REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

file(GLOB_RECURSE schemas CONFIGURE_DEPENDS proto/*.proto)
cortado_schemas(cortado_proto ${schemas})
cortado_onnx_schema(cortado_proto)
cortado_cold(TARGET cortado_proto)

# An object library, because layers register themselves: a linker would leave them in an archive.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/distributed/mpi/")
if(CORTADO_WITH_CUDA)
  find_path(CORTADO_NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(CORTADO_WITH_CUDA AND CORTADO_NCCL_HEADERS)
  list(FILTER sources EXCLUDE REGEX "/no_nccl\\.cpp$")
  set(nccl_headers ${CORTADO_NCCL_HEADERS} ${CUDAToolkit_INCLUDE_DIRS})
else()
  list(FILTER sources EXCLUDE REGEX "/nccl\\.cpp$")
  message(STATUS "No nccl.h, so training will use one GPU at most")
endif()
# These run once, to record calls or to print, so optimising them would buy only a longer build.
file(GLOB cold_sources bench/*.cpp fit/*.cpp layers/*.cpp spec/*.cpp study/*.cpp zoo/*.cpp onnx/*.cpp onnx/*/*.cpp
  hosted/operators.cpp hosted/recorder.cpp infer/answers.cpp)
# These pass over every weight of an imported model.
list(FILTER cold_sources EXCLUDE REGEX "/onnx/import/(builder|call|file)\\.cpp$")
cortado_cold(SOURCE ${cold_sources})
cortado_batch(sources)
add_library(cortado_framework OBJECT ${sources})
target_link_libraries(cortado_framework PUBLIC cortado_data cortado_proto
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_link_libraries(cortado_framework PRIVATE CURL::libcurl OpenSSL::Crypto)
target_include_directories(cortado_framework SYSTEM PRIVATE ${nccl_headers})

add_subdirectory(distributed/mpi)
add_subdirectory(study/page)
add_subdirectory(zoo)
