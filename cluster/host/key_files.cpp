#include "cluster/host/key_files.h"

namespace troupe {

std::map<std::string, std::string> issue_node_files(const Authority& authority, const std::string& node) {
  const StateDir relative;
  const Identity identity = authority.issue(node);
  return {{relative.authority(), authority.identity().certificate},
          {relative.certificate(node), identity.certificate},
          {relative.key(node), identity.together()}};
}

ClientRecord ensure_client_keys(const Authority& authority, const StateDir& state) {
  if (!std::filesystem::exists(state.client_certificate())) {
    const Identity identity = authority.issue("client");
    write_durably(state.client_key(), identity.key);
    write_durably(state.client_certificate(), identity.certificate);
  }
  const StateDir relative;
  return {{}, relative.authority(), relative.client_certificate(), relative.client_key()};
}

}  // namespace troupe
