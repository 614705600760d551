add_subdirectory(opbench)
if(CORTADO_FRAMEWORK)
  add_subdirectory(cortado)
endif()
