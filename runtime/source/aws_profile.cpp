#include "runtime/source/aws_profile.h"

#include <sstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/common/letter_case.h"
#include "runtime/source/environment.h"

namespace troupe::source {
namespace {

constexpr size_t kMaxProfileFileBytes = 1 << 20;

// Whether a heading is [KIND NAME]. That of a profile may leave out its kind.
bool is_section(std::string_view heading, std::string_view kind, std::string_view name) {
  heading = trimmed(heading.substr(1, heading.find(']') - 1));
  if (heading == name) return kind == "profile";
  if (heading.substr(0, heading.find_first_of(" \t")) != kind) return false;
  heading = trimmed(heading.substr(kind.size()));
  const bool quoted = heading.size() > 1 && (heading[0] == '"' || heading[0] == '\'');
  return (quoted ? heading.substr(1, heading.size() - 2) : heading) == name;
}

// Adds the keys of a section, and says whether the file has it.
bool read_section(const std::filesystem::path& file, std::string_view kind, std::string_view name,
                  std::map<std::string, std::string>& values) {
  if (!is_regular_file(file)) return false;
  const std::string text = read_file(file, kMaxProfileFileBytes);
  if (text.find('\0') != std::string::npos) refuse("{} is not saved as UTF-8", file.string());
  std::istringstream lines(text);
  bool found = false;
  bool inside = false;
  std::string parent;  // a key with no value holds the lines that are indented below it
  size_t parent_indent = 0;
  for (std::string whole; std::getline(lines, whole);) {
    const std::string_view line = trimmed(whole);
    const size_t equals = line.find_first_of("=:");
    if (line.starts_with('[')) {
      found |= inside = is_section(line, kind, name);
      parent.clear();
    } else if (inside && equals != std::string_view::npos && line[0] != '#' && line[0] != ';') {
      const std::string key = ascii_lower(trimmed(line.substr(0, equals)));
      const std::string_view value = trimmed(line.substr(equals + 1));
      const size_t indent = whole.find_first_not_of(" \t");
      if (indent <= parent_indent) parent.clear();
      values[parent + key] = value;
      if (parent.empty() && value.empty()) std::tie(parent, parent_indent) = std::pair(key + ".", indent);
    }
  }
  return found;
}

std::string amazon_domain(const std::string& region) {
  return region + (region.starts_with("cn-") ? ".amazonaws.com.cn" : ".amazonaws.com");
}

}  // namespace

AwsProfile::AwsProfile() : AwsProfile(setting({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}, "default")) {}

AwsProfile::AwsProfile(std::string name) : name_(std::move(name)) {
  const auto config = path_setting({"AWS_CONFIG_FILE"}, "~/.aws/config");
  const auto credentials = path_setting({"AWS_SHARED_CREDENTIALS_FILE"}, "~/.aws/credentials");
  const bool configured = read_section(config, "profile", name_, values_);
  if (!read_section(credentials, "profile", name_, values_) && !configured && name_ != "default")
    refuse("the AWS profile '{}' is in neither AWS file", name_);
  const std::string services = (*this)["services"];
  if (!services.empty() && !read_section(config, "services", services, services_))
    refuse("the AWS profile '{}' names [services {}], which {} lacks", name_, services, config.string());
}

std::string AwsProfile::operator[](const std::string& key) const {
  return values_.contains(key) ? values_.at(key) : "";
}

bool AwsProfile::is_on(const char* variable, const std::string& key) const {
  return ascii_lower(setting({variable}, (*this)[key])) == "true";
}

std::string AwsProfile::region() const {
  const std::string region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"}, (*this)["region"]);
  return region.empty() ? "us-east-1" : region;
}

std::string AwsProfile::ca_bundle() const {
  const std::string bundle = setting({"AWS_CA_BUNDLE"}, (*this)["ca_bundle"]);
  return bundle.empty() ? setting({"SSL_CERT_FILE"}) : bundle;
}

std::string AwsProfile::endpoint(const std::string& service) const {
  if (is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls")) return {};
  const std::string nested = service + ".endpoint_url";
  for (std::string url :
       {setting({service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"}),
        services_.contains(nested) ? services_.at(nested) : "", (*this)[nested],
        (*this)[service + "api.endpoint_url"], (*this)["endpoint_url"]}) {
    if (url.ends_with('/')) url.pop_back();
    if (!url.empty()) return url;
  }
  return {};
}

std::string AwsProfile::bucket_url(const std::string& bucket, const std::string& region) const {
  const std::string style = ascii_lower((*this)["s3.addressing_style"]);
  if (!style.empty() && style != "auto" && style != "path" && style != "virtual")
    refuse("addressing_style of the AWS profile '{}' is '{}', and not auto, path or virtual", name_, style);
  std::string url = endpoint("s3");
  const bool in_host = style == "virtual" || (style != "path" && url.empty());
  if (url.empty()) {
    url = fmt::format("https://s3{}{}.{}", is_on("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint") ? "-fips" : "",
                      is_on("AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint") ? ".dualstack" : "",
                      amazon_domain(region));
  }
  const size_t host = url.find("://") == std::string::npos ? 0 : url.find("://") + 3;
  const bool is_number =
      url[host] == '[' || url.find_first_not_of("0123456789.", host) == url.find_first_of(":/", host);
  // A certificate for *.HOST doesn't cover a bucket with a dot.
  const bool covered = !url.starts_with("https:") || bucket.find('.') == std::string::npos;
  return in_host && covered && !is_number ? url.insert(host, bucket + ".") : url + "/" + bucket;
}

std::string AwsProfile::sts_url() const {
  if (std::string url = endpoint("sts"); !url.empty()) return url;
  // GovCloud's only endpoints are its FIPS ones.
  const bool fips = is_on("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint") && !region().starts_with("us-gov-");
  return fmt::format("https://sts{}.{}", fips ? "-fips" : "", amazon_domain(region()));
}

}  // namespace troupe::source
