#include "runtime/source/aws_settings.h"

#include <map>
#include <sstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/source/environment.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::source {
namespace {

using Profile = std::map<std::string, std::string>;
constexpr size_t kMaxProfileFileBytes = 1 << 20;

// Adds the keys of [NAME] or [profile NAME], and says whether the file has that section.
bool read_profile(const std::filesystem::path& file, std::string_view name, Profile& profile) {
  if (!is_regular_file(file)) return false;
  std::istringstream lines(read_file(file, kMaxProfileFileBytes));
  bool found = false;
  bool inside = false;
  for (std::string whole; std::getline(lines, whole);) {
    const std::string_view line = trimmed(whole);
    if (line.starts_with('[')) {
      const std::string_view section = trimmed(line.substr(1, line.find(']') - 1));
      inside = (section.starts_with("profile ") ? trimmed(section.substr(8)) : section) == name;
      found |= inside;
    } else if (const size_t equals = line.find('='); inside && equals != std::string_view::npos) {
      profile[unicode::to_lower(trimmed(line.substr(0, equals)))] = trimmed(line.substr(equals + 1));
    }
  }
  return found;
}

}  // namespace

AwsSettings read_aws_settings() {
  const std::string name = setting({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}, "default");
  Profile profile = {{"region", "us-east-1"}};
  const bool configured = read_profile(path_setting({"AWS_CONFIG_FILE"}, "~/.aws/config"), name, profile);
  const bool keyed =
      read_profile(path_setting({"AWS_SHARED_CREDENTIALS_FILE"}, "~/.aws/credentials"), name, profile);
  if (!configured && !keyed && name != "default") refuse("the AWS profile '{}' is in neither AWS file", name);

  AwsSettings settings{
      .key_id = setting({"AWS_ACCESS_KEY_ID"}),
      .secret = setting({"AWS_SECRET_ACCESS_KEY"}),
      .session_token = setting({"AWS_SESSION_TOKEN"}),
      .region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, profile["region"]),
      .endpoint = setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}, profile["endpoint_url"]),
      .ca_bundle = setting({"AWS_CA_BUNDLE"}, profile["ca_bundle"])};
  if (settings.key_id.empty()) {
    for (const char* key : {"role_arn", "credential_process", "sso_session", "sso_start_url"}) {
      if (profile.contains(key)) {
        refuse(
            "the AWS profile '{}' uses {}, which is not supported; set the variables that "
            "`aws configure export-credentials --format env` prints",
            name, key);
      }
    }
    settings.key_id = profile["aws_access_key_id"];
    settings.secret = profile["aws_secret_access_key"];
    settings.session_token = profile["aws_session_token"];
  }
  if (!settings.key_id.empty() && settings.secret.empty())
    refuse("the AWS access key has no secret beside it");
  if (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  return settings;
}

}  // namespace troupe::source
