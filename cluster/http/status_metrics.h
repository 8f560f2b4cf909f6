#pragma once

#include <prometheus/metric_family.h>

#include "troupe/status.h"

namespace troupe::http {

// The figures that the cluster keeps itself. They are read anew for each scrape, so a node that has left
// leaves no series behind.
std::vector<prometheus::MetricFamily> status_metrics(const std::string& base, const client::Status& status,
                                                     int connections);

}  // namespace troupe::http
