add_subdirectory(opbench)
