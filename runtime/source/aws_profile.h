#pragma once

#include <map>
#include <string>

namespace troupe::source {

// One profile of ~/.aws/config and ~/.aws/credentials, and the AWS_* variables that override it.
class AwsProfile {
 public:
  // The one that AWS_PROFILE names.
  AwsProfile();
  explicit AwsProfile(std::string name);

  const std::string& name() const { return name_; }
  // Empty if it is not set. A nested key is such as "s3.addressing_style".
  std::string operator[](const std::string& key) const;

  std::string region() const;
  std::string ca_bundle() const;
  // Of "s3" or "sts". Empty: Amazon's.
  std::string endpoint(const std::string& service) const;
  std::string bucket_url(const std::string& bucket, const std::string& region) const;
  std::string sts_url() const;

 private:
  bool is_on(const char* variable, const std::string& key) const;

  std::string name_;
  std::map<std::string, std::string> values_;
  std::map<std::string, std::string> services_;
};

}  // namespace troupe::source
