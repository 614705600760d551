# A script that writes OUTPUT, a header with the texts of the FILES under ROOT, for NVRTC.
set(names "")
set(texts "")
foreach(file IN LISTS FILES)
  file(READ ${ROOT}/${file} text)
  string(APPEND names "    \"${file}\",\n")
  string(APPEND texts "    R\"header(${text})header\",\n")
endforeach()
string(SHA256 hash "${names}${texts}")
file(WRITE ${OUTPUT} "#pragma once
namespace cortado {
constexpr const char* kKernelHeadersHash = \"${hash}\";
constexpr const char* kKernelHeaderNames[] = {
${names}};
constexpr const char* kKernelHeaderTexts[] = {
${texts}};
}  // namespace cortado
")
