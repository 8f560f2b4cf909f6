#include "actors/tenancy/tenant.h"

#include <openssl/rand.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr size_t kMaxStoredNameBytes = 256;

}  // namespace

void check_key(const client::Tenant& tenant) {
  check_field(!tenant.key.empty(), "key", "tenant '{}' has no key", tenant.name);
  check_field(std::ranges::all_of(tenant.key, [](char letter) { return letter > ' ' && letter <= '~'; }),
              "key", "the key of tenant '{}' must be ASCII with no spaces or line ends", tenant.name);
}

void check_settings(const client::Tenant& tenant) {
  check_field(!tenant.name.empty(), "name", "a tenant needs a name");
  check_field(tenant.weight >= 0.001 && tenant.weight <= 1000, "weight",
              "the weight of tenant '{}' must be between 0.001 and 1000", tenant.name);
  for (const auto& [field, rate] : {std::pair("requests_per_minute", tenant.requests_per_minute),
                                    {"tokens_per_minute", tenant.tokens_per_minute}})
    check_field(std::isfinite(rate) && rate >= 0, field, "{} of tenant '{}' must be 0 (no limit) or more",
                field, tenant.name);
  check_field(!tenant.sources || std::ranges::count(*tenant.sources, "") == 0, "sources",
              "one of the sources of tenant '{}' is empty", tenant.name);
}

void check_storable(const client::Tenant& tenant) {
  const std::string& name = tenant.name;
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7f; };
  check_field(name.size() <= kMaxStoredNameBytes && std::ranges::none_of(name, is_control), "name",
              "a tenant's name has at most {} bytes, and no control characters", kMaxStoredNameBytes);
  for (const std::string& source : tenant.sources.value_or(std::vector<std::string>()))
    check_field(!is_relative_source(source), "sources",
                "the source '{}' must be absolute, or start at one of adapter_dirs", source);
  try {
    Json::array({name, settings_json(tenant)}).dump();
  } catch (const Json::type_error&) {
    refuse("a tenant's name and patterns must be UTF-8");
  }
}

bool is_relative_source(std::string_view source) {
  return source.starts_with("./") || source.starts_with("../") || source.starts_with("~/");
}

std::string make_api_key() {
  std::array<unsigned char, 32> bits{};
  if (RAND_bytes(bits.data(), bits.size()) != 1)
    fail(ErrorKind::internal, "the system gave no random numbers");
  return fmt::format("troupe-{:02x}", fmt::join(bits, ""));
}

Json settings_json(const client::Tenant& tenant) {
  return {{"adapters", tenant.adapters},
          {"sources", tenant.sources ? Json(*tenant.sources) : Json()},
          {"requests_per_minute", tenant.requests_per_minute},
          {"tokens_per_minute", tenant.tokens_per_minute},
          {"weight", tenant.weight},
          {"admin", tenant.admin}};
}

client::Tenant tenant_with_settings(const Json& settings) {
  client::Tenant tenant{.adapters = settings.at("adapters").get<std::vector<std::string>>(),
                        .requests_per_minute = settings.at("requests_per_minute"),
                        .weight = settings.at("weight"),
                        .admin = settings.at("admin"),
                        .tokens_per_minute = settings.at("tokens_per_minute")};
  if (!settings.at("sources").is_null())
    tenant.sources = settings.at("sources").get<std::vector<std::string>>();
  return tenant;
}

}  // namespace troupe
