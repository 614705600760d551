# Writes OUTPUT, the definition for commit.hpp. It runs at every build, and leaves the file alone
# if nothing has changed.
execute_process(COMMAND git describe --always --dirty --abbrev=12 --exclude=*
  WORKING_DIRECTORY ${CMAKE_CURRENT_LIST_DIR} OUTPUT_VARIABLE commit
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(commit STREQUAL "")
  set(commit unknown)
endif()

file(CONFIGURE OUTPUT ${OUTPUT} @ONLY CONTENT [[
#include "apps/cortado/study/commit.hpp"
const char* const cortado::app::kCommit = "@commit@";
]])
