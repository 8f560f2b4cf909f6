#pragma once

// The settings of an HTTP front.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "troupe/tenants.h"

namespace troupe::http {

using client::Tenant;

struct Limits {
  size_t body_bytes = size_t{16} << 20;
  size_t upload_bytes = size_t{4} << 30;  // of an uploaded adapter
  int connections = 8192;
  // How long a client may take to send a request, or leave a reply unread.
  std::chrono::seconds client_timeout{60};
};

struct Options {
  std::string host = "127.0.0.1";
  uint16_t port = 8000;         // 0: any free one
  std::vector<Tenant> tenants;  // with none here and none stored, no key is needed
  // PEM files; both or neither. With them the front speaks only HTTPS.
  std::filesystem::path certificate;
  std::filesystem::path private_key;
  std::vector<std::string> allowed_origins;  // of web pages that may call this front; "*": any
  Limits limits;
  // Whose generation_config.json sets defaults: "adapters", with "auto" also the base's, or "ignore".
  std::string generation_config = "adapters";
  bool reasoning = false;  // chat completions give thinking apart from content
  // "processed": generated tokens' log-probabilities come after penalties, temperature and filters.
  std::string logprobs_mode = "raw";
  std::vector<std::string> other_names;  // of the base model
  std::string root_path;                 // a prefix that any route may have, such as /llm
  std::string chat_template_kwargs;      // a JSON object of defaults, or empty
  std::optional<uint64_t> seed;          // from which requests that have none get theirs, in turn
};

// Refuses empty or repeated keys and names, numbers out of range and half a certificate.
void check_options(const Options& options);

}  // namespace troupe::http
