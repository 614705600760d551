find_package(Protobuf REQUIRED)

# A library from .proto files. The header of a/b.proto is included as "a/b.pb.h".
function(cortado_schemas library)
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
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
  # One translation unit, since most of the time goes into protobuf's own headers.
  set_target_properties(${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()
