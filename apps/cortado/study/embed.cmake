# Writes OUTPUT, the definitions for embedded.hpp. It runs at every build, and leaves the file alone
# if nothing has changed.
execute_process(COMMAND git describe --always --dirty --abbrev=12 --exclude=*
  WORKING_DIRECTORY ${CMAKE_CURRENT_LIST_DIR} OUTPUT_VARIABLE commit
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(commit STREQUAL "")
  set(commit unknown)
endif()

file(READ ${CMAKE_CURRENT_LIST_DIR}/report/page.html page)
foreach(part style.css charts.js sections.js)
  file(READ ${CMAKE_CURRENT_LIST_DIR}/report/${part} text)
  string(REPLACE "{{${part}}}" "${text}" page "${page}")
endforeach()

file(CONFIGURE OUTPUT ${OUTPUT} @ONLY CONTENT [[
#include "apps/cortado/study/embedded.hpp"
const char* const cortado::app::kCommit = "@commit@";
const char* const cortado::app::kReportPage = R"embedded(@page@)embedded";
]])
