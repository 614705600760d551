# Writes framework/study/page.hpp: page.html with its style and scripts in place.
set(parts style.css charts.js results.js sections.js)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html ${parts})
file(READ page.html page)
foreach(part IN LISTS parts)
  file(READ ${part} text)
  string(REPLACE "{{${part}}}" "${text}" page "${page}")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/framework/generated/framework/study/page.hpp @ONLY
  CONTENT [[constexpr const char* kReportPage = R"embedded(@page@)embedded";
]])
