#include "runtime/source/aws_keys.h"

#include <spdlog/spdlog.h>

#include <mutex>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/source/aws_profile.h"
#include "runtime/source/aws_replies.h"
#include "runtime/source/environment.h"

namespace troupe::source {
namespace {

using namespace std::chrono_literals;
using WallClock = std::chrono::system_clock;

constexpr size_t kMaxTokenBytes = 1 << 16;
constexpr int kMaxChainedRoles = 8;

struct TemporaryKeys {
  AwsKeys keys;
  WallClock::time_point expiry;
};

// Either lasting keys, or a way to get temporary ones.
struct KeySource {
  AwsKeys keys;
  std::string name;
  std::function<TemporaryKeys(const FetchOptions&)> issue;

  bool empty() const { return keys.id.empty() && !issue; }
};

// Read for each use, as Kubernetes replaces it.
std::string read_token(const std::string& file) {
  try {
    return std::string(trimmed(read_file(path_setting({}, file), kMaxTokenBytes)));
  } catch (const Error& error) {
    fail(ErrorKind::forbidden, "there is no token to get AWS credentials with: {}", error.what());
  }
}

std::string ask_issuer(HttpRequest request, const FetchOptions& options) {
  request.follow_redirects = false;
  request.max_silence = 10s;
  HttpResponse response = http_fetch(request, options);
  if (!response.ok())
    fail(ErrorKind::forbidden, "{} refuses to give AWS credentials ({})", request.url, cause_of(response));
  return std::move(response.body);
}

TemporaryKeys checked_keys(const AwsKeys& keys, const std::string& expiration, const std::string& url) {
  const WallClock::time_point expiry = parse_timestamp(expiration);
  if (keys.id.empty() || keys.secret.empty() || expiry == WallClock::time_point())
    fail(ErrorKind::unavailable, "the answer of {} holds no AWS credentials", url);
  return {keys, expiry};
}

TemporaryKeys ask_agent(const HttpRequest& request, const FetchOptions& options) {
  const auto reply = SortedJson::parse(ask_issuer(request, options), nullptr, /*allow_exceptions=*/false);
  const auto text = [&](const char* key) {
    return reply.contains(key) && reply[key].is_string() ? reply[key].get<std::string>() : "";
  };
  return checked_keys({text("AccessKeyId"), text("SecretAccessKey"), text("Token")}, text("Expiration"),
                      request.url);
}

// Signed with `keys`, if there are any.
TemporaryKeys ask_sts(const AwsProfile& profile, const std::map<std::string, std::string>& fields,
                      const AwsKeys& keys, const FetchOptions& options) {
  std::string form = "Version=2011-06-15";
  for (const auto& [name, value] : fields) {
    if (!value.empty()) form += fmt::format("&{}={}", name, url_escape(value));
  }
  const HttpRequest request{.method = "POST",
                            .url = profile.sts_url() + "/",
                            .headers = {"Content-Type: application/x-www-form-urlencoded"},
                            .body = form,
                            .ca_bundle = profile.ca_bundle(),
                            .aws_keys = [&] { return keys; },
                            .aws_scope = profile.region() + ":sts"};
  const std::string reply = ask_issuer(request, options);
  return checked_keys({element_text(reply, "AccessKeyId"), element_text(reply, "SecretAccessKey"),
                       element_text(reply, "SessionToken")},
                      element_text(reply, "Expiration"), request.url);
}

KeySource lasting_keys(AwsKeys keys) {
  if (!keys.id.empty() && keys.secret.empty()) refuse("the AWS access key has no secret beside it");
  return {std::move(keys)};
}

KeySource keys_of_environment() {
  return lasting_keys(
      {setting({"AWS_ACCESS_KEY_ID"}), setting({"AWS_SECRET_ACCESS_KEY"}), setting({"AWS_SESSION_TOKEN"})});
}

KeySource keys_of_container() {
  const std::string url = setting({"AWS_CONTAINER_CREDENTIALS_FULL_URI"});
  if (url.empty()) return {};
  return {.name = url, .issue = [url](const FetchOptions& options) {
            const std::string file = setting({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"});
            const std::string token =
                file.empty() ? setting({"AWS_CONTAINER_AUTHORIZATION_TOKEN"}) : read_token(file);
            HttpRequest request{.url = url, .use_proxy = false};
            if (!token.empty()) request.headers = {"Authorization: " + token};
            return ask_agent(request, options);
          }};
}

KeySource keys_of_instance(const AwsProfile& profile) {
  std::string url = setting({"AWS_EC2_METADATA_SERVICE_ENDPOINT"}, profile["ec2_metadata_service_endpoint"]);
  if (url.empty() || is_switched_on({"AWS_EC2_METADATA_DISABLED"})) return {};
  if (url.ends_with('/')) url.pop_back();
  return {.name = url, .issue = [url](const FetchOptions& options) {
            const std::string token = ask_issuer({.method = "PUT",
                                                  .url = url + "/latest/api/token",
                                                  .headers = {"x-aws-ec2-metadata-token-ttl-seconds: 300"},
                                                  .use_proxy = false},
                                                 options);
            HttpRequest request{.url = url + "/latest/meta-data/iam/security-credentials/",
                                .headers = {"x-aws-ec2-metadata-token: " + token},
                                .use_proxy = false};
            const std::string role = ask_issuer(request, options);
            request.url += url_escape(trimmed(role), "+=,@");
            return ask_agent(request, options);
          }};
}

// `top` is the profile in use, which gives the region and the endpoints. `profile` is `top` or one of its
// source_profiles, which give only keys.
KeySource keys_of_profile(const AwsProfile& top, const AwsProfile& profile, int depth);

KeySource keys_of_role(const AwsProfile& top, const AwsProfile& profile, int depth) {
  if (depth == kMaxChainedRoles)
    refuse("source_profile of the AWS profile '{}' leads in a circle", top.name());
  const std::string kind = profile["credential_source"];
  const KeySource first = !profile["source_profile"].empty()
                              ? keys_of_profile(top, AwsProfile(profile["source_profile"]), depth + 1)
                          : kind == "Environment"         ? keys_of_environment()
                          : kind == "EcsContainer"        ? keys_of_container()
                          : kind == "Ec2InstanceMetadata" ? keys_of_instance(top)
                                                          : KeySource();
  if (first.empty())
    refuse("the AWS profile '{}' has a role_arn, and its source_profile or credential_source gives no keys",
           profile.name());
  return {.name = profile["role_arn"], .issue = [=](const FetchOptions& options) {
            const std::string session = profile["role_session_name"];
            return ask_sts(top,
                           {{"Action", "AssumeRole"},
                            {"RoleArn", profile["role_arn"]},
                            {"RoleSessionName", session.empty() ? "troupe" : session},
                            {"ExternalId", profile["external_id"]},
                            {"DurationSeconds", profile["duration_seconds"]}},
                           first.issue ? first.issue(options).keys : first.keys, options);
          }};
}

KeySource keys_of_profile(const AwsProfile& top, const AwsProfile& profile, int depth) {
  KeySource own = lasting_keys(
      {profile["aws_access_key_id"], profile["aws_secret_access_key"], profile["aws_session_token"]});
  // A source_profile's own keys come before its role, so a profile may name itself there.
  if (depth > 0 && !own.keys.id.empty()) return own;
  for (const char* key : {"mfa_serial", "credential_process", "sso_session", "sso_start_url"}) {
    if (!profile[key].empty() && (own.keys.id.empty() || !profile["role_arn"].empty())) {
      refuse(
          "the AWS profile '{}' uses {}, which is not supported; set the variables that "
          "`aws configure export-credentials --format env` prints",
          profile.name(), key);
    }
  }
  if (!profile["role_arn"].empty() && profile["web_identity_token_file"].empty())
    return keys_of_role(top, profile, depth);

  const auto value = [&](const char* variable, const char* key) {
    return depth == 0 ? setting({variable}, profile[key]) : profile[key];
  };
  const std::string file = value("AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
  if (file.empty()) return own;
  const std::string role = value("AWS_ROLE_ARN", "role_arn");
  const std::string session = value("AWS_ROLE_SESSION_NAME", "role_session_name");
  if (role.empty()) refuse("a web identity token needs a role; set AWS_ROLE_ARN");
  return {.name = role, .issue = [=](const FetchOptions& options) {
            return ask_sts(top,
                           {{"Action", "AssumeRoleWithWebIdentity"},
                            {"RoleArn", role},
                            {"RoleSessionName", session.empty() ? "troupe" : session},
                            {"WebIdentityToken", read_token(file)}},
                           {}, options);
          }};
}

KeySource find_key_source() {
  KeySource source = keys_of_environment();
  if (!source.empty()) return source;
  const AwsProfile profile;
  source = keys_of_profile(profile, profile, 0);
  if (source.empty()) source = keys_of_container();
  return source.empty() ? keys_of_instance(profile) : source;
}

class RenewedKeys {
 public:
  AwsKeys get(const KeySource& source, FetchOptions options) {
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!lock.try_lock()) pause_for(50ms, options);
    const auto is_valid = [&] { return source_ == source.name && WallClock::now() < held_.expiry; };
    if (is_valid() && WallClock::now() < renewal_) return held_.keys;
    if (is_valid()) options.attempts = 1;
    try {
      held_ = source.issue(options);
      source_ = source.name;
      // Renews 15 minutes early, since S3 lets a clock be wrong by that much.
      renewal_ = held_.expiry - std::min<WallClock::duration>(15min, (held_.expiry - WallClock::now()) / 2);
    } catch (const Error& error) {
      if (!is_valid()) throw;
      spdlog::warn("the AWS credentials could not be renewed yet: {}", error.what());
      renewal_ = WallClock::now() + 30s;
    }
    return held_.keys;
  }

 private:
  std::mutex mutex_;
  std::string source_;
  TemporaryKeys held_;
  WallClock::time_point renewal_;
};

}  // namespace

AwsKeys current_aws_keys(const FetchOptions& options) {
  static RenewedKeys renewed;
  // Looked for each time, so that keys which another program rewrites in a file are taken up.
  const KeySource source = find_key_source();
  return source.issue ? renewed.get(source, options) : source.keys;
}

}  // namespace troupe::source
