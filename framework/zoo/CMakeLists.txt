# Writes framework/zoo/configs.inc: the path and the text of each config in models/.
set(models ${PROJECT_SOURCE_DIR}/models)
file(GLOB configs CONFIGURE_DEPENDS ${models}/*/*.prototxt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${configs})
set(entries "")
foreach(config IN LISTS configs)
  file(RELATIVE_PATH path ${models} ${config})
  file(READ ${config} text)
  string(APPEND entries "{\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/framework/generated/framework/zoo/configs.inc @ONLY
  CONTENT "@entries@")
