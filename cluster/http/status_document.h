#pragma once

#include "cluster/http/options.h"
#include "runtime/common/json.h"
#include "troupe/status.h"

namespace troupe::http {

// For /v1/status and `cluster status`. It names only the adapters that `reader` may use.
Json status_json(const client::Status& status, const Tenant& reader);

}  // namespace troupe::http
