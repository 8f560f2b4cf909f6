// A tenant's settings and key, wherever they come from: nodes.yaml, HTTP or the client.
#pragma once

#include "runtime/common/json.h"
#include "troupe/tenants.h"

namespace troupe {

// These throw an Error that names the field.
void check_key(const client::Tenant& tenant);
void check_settings(const client::Tenant& tenant);
// Stricter than nodes.yaml is, since a stored tenant's name goes into paths and tables.
void check_storable(const client::Tenant& tenant);

// Whether it starts at a working or home folder, which only the one who wrote it knows.
bool is_relative_source(std::string_view source);

// 256 random bits.
std::string make_api_key();

// All but the name and the key, under nodes.yaml's names.
Json settings_json(const client::Tenant& tenant);
client::Tenant tenant_with_settings(const Json& settings);

}  // namespace troupe
