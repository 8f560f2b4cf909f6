#pragma once

#include <prometheus/metric_family.h>

#include <map>

#include "troupe/status.h"

namespace troupe::http {

// The figures that the cluster keeps itself. They are read anew for each scrape, so a node that has left
// leaves no series behind.
std::vector<prometheus::MetricFamily> status_metrics(const std::string& base, const client::Status& status,
                                                     int connections);

// The nearest place that holds each of `busy`, which maps names to fingerprints.
std::vector<prometheus::MetricFamily> adapter_places(const client::Status& status,
                                                     const std::map<std::string, std::string>& busy);

}  // namespace troupe::http
