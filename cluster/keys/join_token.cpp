#include "cluster/keys/join_token.h"

#include <openssl/ssl.h>

#include <cstdio>

#include "cluster/keys/openssl.h"

namespace troupe {
namespace {

constexpr size_t kMaxLineBytes = 1 << 16;
constexpr char kNotAToken[] = "this is not a join token; `cluster token` prints one";

JoinChannel& channel_of(SSL* connection) { return *static_cast<JoinChannel*>(SSL_get_app_data(connection)); }

unsigned give_key(const std::string& secret, unsigned char* key, unsigned capacity) {
  return secret.copy(reinterpret_cast<char*>(key), capacity);
}

}  // namespace

std::string JoinClaim::text() const { return fmt::format("{}-{}-{:d}", id, expires, standby); }

JoinClaim JoinClaim::parse(const std::string& text) {
  char id[33] = "";
  char standby = 0;
  long expires = 0;
  std::sscanf(text.c_str(), "%32[0-9a-f]-%12ld-%c", id, &expires, &standby);
  JoinClaim claim{id, expires, standby == '1'};
  if (claim.id.empty() || claim.text() != text) refuse(kNotAToken);
  return claim;
}

JoinToken JoinToken::mint(const Authority& authority, const Address& address, std::chrono::seconds life,
                          bool standby) {
  const JoinClaim claim{random_hex(8), std::time(nullptr) + life.count(), standby};
  return {address, claim, authority.derive_secret(claim.text())};
}

std::string JoinToken::text() const { return fmt::format("{}.{}@{}", claim.text(), secret, address.text()); }

JoinToken JoinToken::parse(const std::string& text) {
  const size_t dot = text.find('.');
  const size_t at = text.find('@');
  if (at == std::string::npos || dot + 1 >= at || dot == std::string::npos) refuse(kNotAToken);
  return {parse_address(text.substr(at + 1)), JoinClaim::parse(text.substr(0, dot)),
          text.substr(dot + 1, at - dot - 1)};
}

JoinChannel::JoinChannel(const Descriptor& socket, const JoinToken& token)
    : claim_(token.claim.text()), secret_(token.secret) {
  open(socket);
  SSL_set_psk_client_callback(connection_.get(), [](SSL* connection, const char*, char* identity,
                                                    unsigned room, unsigned char* key, unsigned capacity) {
    std::snprintf(identity, room, "%s", channel_of(connection).claim_.c_str());
    return give_key(channel_of(connection).secret_, key, capacity);
  });
  if (SSL_connect(connection_.get()) != 1 || !SSL_session_reused(connection_.get())) {
    fail(ErrorKind::forbidden, "{} does not accept this token: it is mistyped, or from another cluster",
         token.address.text());
  }
}

JoinChannel::JoinChannel(const Descriptor& socket, const Authority& authority) : authority_(&authority) {
  open(socket);
  SSL_set_psk_server_callback(
      connection_.get(), [](SSL* connection, const char* identity, unsigned char* key, unsigned capacity) {
        JoinChannel& channel = channel_of(connection);
        channel.claim_ = identity;
        return give_key(channel.authority_->derive_secret(identity), key, capacity);
      });
  if (SSL_accept(connection_.get()) != 1) fail(ErrorKind::forbidden, "it has no valid token");
}

// Neither end has a certificate or trusts one, so only the pre-shared key can complete a handshake.
void JoinChannel::open(const Descriptor& socket) {
  const auto context = owned(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256");  // such keys imply SHA-256
  if (!authority_) SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_num_tickets(context.get(), 0);
  connection_ = owned(SSL_new(context.get()), SSL_free);
  SSL_set_app_data(connection_.get(), this);
  SSL_set_fd(connection_.get(), socket.get());
}

void JoinChannel::send(const std::string& line) const {
  if (SSL_write(connection_.get(), line.data(), static_cast<int>(line.size())) <= 0) {
    fail(ErrorKind::unavailable, "the connection broke while joining");
  }
}

std::string JoinChannel::receive() const {
  std::string line;
  for (char next = 0; next != '\n'; line += next) {
    if (line.size() == kMaxLineBytes || SSL_read(connection_.get(), &next, 1) != 1) {
      fail(ErrorKind::unavailable, "the connection broke while joining");
    }
  }
  return line;
}

}  // namespace troupe
