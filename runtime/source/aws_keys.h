#pragma once

#include "runtime/source/http.h"

namespace troupe::source {

// The keys to sign with now, from the first source that the settings name, in the order of Amazon's own
// tools. Temporary ones are shared by the whole process, and renewed before they expire. No address is asked
// that the settings don't name, and no program is run. Throws forbidden or unavailable if a source gives
// none.
AwsKeys current_aws_keys(const FetchOptions& options);

}  // namespace troupe::source
