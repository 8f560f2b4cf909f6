#pragma once

#include <string>

namespace troupe::source {

// From the AWS_* variables, then from the profile in ~/.aws/credentials and ~/.aws/config. Nothing else is
// asked: no instance metadata and no other program.
struct AwsSettings {
  std::string key_id;  // empty: requests go unsigned
  std::string secret;
  std::string session_token;
  std::string region;
  std::string endpoint;  // empty: Amazon's
  std::string ca_bundle;
};

AwsSettings read_aws_settings();

}  // namespace troupe::source
