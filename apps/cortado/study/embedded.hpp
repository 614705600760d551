// Text that embed.cmake puts into the program when it is built.
#pragma once

namespace cortado::app {

// As `git describe` gives it, or "unknown" outside a checkout.
extern const char* const kCommit;
// report/page.html with its style and script, and the mark {{data}} where the data goes.
extern const char* const kReportPage;

}  // namespace cortado::app
