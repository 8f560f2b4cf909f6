#pragma once

#include <vector>

#include "runtime/common/descriptor.h"
#include "troupe/client.h"

namespace troupe {

// Copies of a process's credentials, in memory. CAF reads its files again for each connection, and one that
// has been replaced meanwhile would end the actor that makes all of them.
class HeldCredentials {
 public:
  // Refuses missing or malformed files, a key that is not the certificate's, and a certificate that the
  // authority didn't sign or that has expired. The certificate and the key may be one file.
  explicit HeldCredentials(const client::Credentials& files);

  const client::Credentials& paths() const { return paths_; }

 private:
  std::filesystem::path hold(const std::filesystem::path& file, const char* role);

  std::vector<Descriptor> copies_;
  client::Credentials paths_;
};

}  // namespace troupe
