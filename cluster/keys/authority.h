#pragma once

// The cluster's own certificate authority. Whoever holds a certificate from it is trusted in full.

#include <filesystem>
#include <string>
#include <string_view>

namespace troupe {

// Both in PEM.
struct Identity {
  std::string certificate;
  std::string key;

  // In one file the two are replaced together, even under a node that is just starting.
  std::string together() const { return key + certificate; }
};

class Authority {
 public:
  // Creates the files if there is no certificate. Refuses damaged ones.
  Authority(const std::filesystem::path& certificate_file, const std::filesystem::path& key_file);

  const Identity& identity() const { return identity_; }
  // A new key, with a certificate that serves both ends of a connection.
  Identity issue(const std::string& name) const;
  // 32 hexadecimal digits that only the holder of the authority's key can derive from `label`.
  std::string derive_secret(std::string_view label) const;

 private:
  Identity identity_;
};

// From the system's secure generator.
std::string random_hex(size_t bytes);

}  // namespace troupe
