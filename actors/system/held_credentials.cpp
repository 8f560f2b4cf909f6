#include "actors/system/held_credentials.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/mman.h>

#include <cstring>

#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe {
namespace {

constexpr size_t kMaxPemBytes = 16 << 20;

[[noreturn]] void refuse_pem(const std::filesystem::path& file, const char* role, const char* cause) {
  refuse("can't use '{}' as the {}: {}", file.string(), role, cause);
}

}  // namespace

HeldCredentials::HeldCredentials(const client::Credentials& files) {
  paths_.authority = hold(files.authority, "cluster's authority");
  paths_.certificate = hold(files.certificate, "certificate");
  paths_.key = files.key == files.certificate ? paths_.certificate : hold(files.key, "certificate's key");

  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> owner(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  const auto require = [](long outcome, const char* role, const std::filesystem::path& file) {
    if (outcome > 0) return;
    const char* cause = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    refuse_pem(file, role, cause ? cause : "it is not in PEM form");
  };
  const auto& [authority, certificate, key] = paths_;
  require(SSL_CTX_load_verify_file(context, authority.c_str()), "cluster's authority", files.authority);
  require(SSL_CTX_use_certificate_chain_file(context, certificate.c_str()), "certificate", files.certificate);
  require(SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM), "certificate's key",
          files.key);
  require(SSL_CTX_check_private_key(context), "certificate's key", files.key);
  require(SSL_CTX_build_cert_chain(context, 0), "certificate of this cluster", files.certificate);
}

std::filesystem::path HeldCredentials::hold(const std::filesystem::path& file, const char* role) {
  if (access(file.c_str(), R_OK) != 0) refuse_pem(file, role, std::strerror(errno));
  const std::string bytes = read_file(file, kMaxPemBytes);
  const Descriptor& copy = copies_.emplace_back(memfd_create("credentials", MFD_CLOEXEC));
  if (!copy || !write_all(copy, bytes))
    fail(ErrorKind::unavailable, "can't keep a copy of '{}': {}", file.string(), std::strerror(errno));
  return fmt::format("/proc/self/fd/{}", copy.get());
}

}  // namespace troupe
