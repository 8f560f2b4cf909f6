#pragma once

// A machine without a certificate joins with a token. The token's secret is the pre-shared key of a TLS 1.3
// connection, so each end proves to the other that it has it, and it never crosses the network.

#include <ctime>
#include <memory>
#include <string>

#include "cluster/config/values.h"
#include "cluster/keys/authority.h"
#include "runtime/store/disk.h"

struct ssl_st;

namespace troupe {

// The public part of a token. Its secret is derived from this, so the head keeps no list of tokens.
struct JoinClaim {
  std::string id;
  std::time_t expires = 0;
  bool standby = false;

  std::string text() const;
  static JoinClaim parse(const std::string& text);
};

struct JoinToken {
  Address address;
  JoinClaim claim;
  std::string secret;

  static JoinToken mint(const Authority& authority, const Address& address, std::chrono::seconds life,
                        bool standby);
  // CLAIM.SECRET@HOST:PORT
  std::string text() const;
  static JoinToken parse(const std::string& text);
};

// Carries lines of text over a connected socket. Everything here throws an Error if the peer fails.
class JoinChannel {
 public:
  // The joining machine's end.
  JoinChannel(const Descriptor& socket, const JoinToken& token);
  // The head's end.
  JoinChannel(const Descriptor& socket, const Authority& authority);
  JoinChannel(const JoinChannel&) = delete;
  JoinChannel& operator=(const JoinChannel&) = delete;

  // The claim whose secret the peer has proved to have.
  JoinClaim claim() const { return JoinClaim::parse(claim_); }
  void send(const std::string& line) const;
  std::string receive() const;

 private:
  void open(const Descriptor& socket);

  const Authority* authority_ = nullptr;
  std::string claim_;
  std::string secret_;
  std::shared_ptr<ssl_st> connection_;
};

}  // namespace troupe
