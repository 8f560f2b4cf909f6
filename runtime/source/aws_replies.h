#pragma once

// The little of XML that the answers of S3 and STS need.

#include "runtime/source/http.h"

namespace troupe::source {

// The content of the next <tag>, after which `xml` then begins. Empty if there is none.
std::string_view next_element(std::string_view& xml, const std::string& tag);
// The content of the first <tag>, with its entities replaced.
std::string element_text(std::string_view xml, const std::string& tag);
// Such as "403 AccessDenied".
std::string cause_of(const HttpResponse& response);
// Such as 2031-05-17T09:30:00.000Z. Anything else gives the epoch.
std::chrono::system_clock::time_point parse_timestamp(const std::string& text);

}  // namespace troupe::source
