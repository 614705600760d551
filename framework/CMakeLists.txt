find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Protobuf REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
file(GLOB_RECURSE schemas CONFIGURE_DEPENDS proto/*.proto)
set(schema_sources ${schemas})
list(TRANSFORM schema_sources REPLACE
  "^.*/framework/proto/(.*)\\.proto$" "${generated}/framework/proto/\\1.pb.cc")
set(schema_headers ${schema_sources})
list(TRANSFORM schema_headers REPLACE "cc$" "h")
add_custom_command(OUTPUT ${schema_sources} ${schema_headers} DEPENDS ${schemas}
  COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR} --cpp_out=${generated} ${schemas})
add_library(cortado_proto STATIC ${schema_sources})
target_include_directories(cortado_proto SYSTEM PUBLIC ${generated})
target_link_libraries(cortado_proto PUBLIC protobuf::libprotobuf)
target_compile_options(cortado_proto PRIVATE -O0 -w)

# An object library, because layers register themselves: a linker would leave them in an archive.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/distributed/mpi/")
add_library(cortado_framework OBJECT ${sources})
target_link_libraries(cortado_framework PUBLIC cortado_data cortado_proto
  PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# These run once, to record calls or to print, so optimising them would buy only a longer build.
file(GLOB cold_sources layers/*.cpp spec/*.cpp study/*.cpp)
set_property(SOURCE ${cold_sources} APPEND PROPERTY COMPILE_OPTIONS -O0)

add_subdirectory(distributed/mpi)
