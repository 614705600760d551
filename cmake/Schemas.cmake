find_package(Protobuf REQUIRED)

# A library from .proto files. The header of a/b.proto is included as "a/b.pb.h".
function(cortado_schemas library)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
  set(sources)
  set(headers)
  foreach(schema IN LISTS ARGN)
    file(RELATIVE_PATH stem ${PROJECT_SOURCE_DIR} ${schema})
    cmake_path(REMOVE_EXTENSION stem)
    list(APPEND sources ${generated}/${stem}.pb.cc)
    list(APPEND headers ${generated}/${stem}.pb.h)
  endforeach()
  add_custom_command(OUTPUT ${sources} ${headers} DEPENDS ${ARGN}
    COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR} --cpp_out=${generated} ${ARGN})
  add_library(${library} STATIC ${sources})
  target_include_directories(${library} SYSTEM PUBLIC ${generated})
  target_link_libraries(${library} PUBLIC protobuf::libprotobuf)
  target_compile_options(${library} PRIVATE -w)
endfunction()

# Adds ONNX's messages to such a library, as "framework/onnx/schema.pb.h". The system's schema gets
# a package of our own, so that a program can link ONNX's library too.
function(cortado_onnx_schema library)
  find_file(CORTADO_ONNX_SCHEMA onnx/onnx.proto)
  if(NOT CORTADO_ONNX_SCHEMA)
    message(FATAL_ERROR "There is no onnx/onnx.proto. Install libonnx-dev, or name the file with "
      "-DCORTADO_ONNX_SCHEMA=PATH")
  endif()
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  set(stem ${generated}/framework/onnx/schema)
  file(READ ${CORTADO_ONNX_SCHEMA} text)
  string(REPLACE "package onnx;" "package cortado.onnx_schema;" text "${text}")
  file(CONFIGURE OUTPUT ${stem}.proto CONTENT "@text@" @ONLY)
  add_custom_command(OUTPUT ${stem}.pb.cc ${stem}.pb.h DEPENDS ${stem}.proto
    COMMAND protobuf::protoc -I${generated} --cpp_out=${generated} ${stem}.proto)
  target_sources(${library} PRIVATE ${stem}.pb.cc)
endfunction()
