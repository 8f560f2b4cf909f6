#include "cluster/keys/authority.h"

#include <fmt/format.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <array>
#include <vector>

#include "cluster/keys/openssl.h"
#include "runtime/common/files.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

constexpr long kSecondsPerDay = 86400;
constexpr size_t kMaxPemBytes = 1 << 16;

struct Signer {
  std::shared_ptr<X509> certificate;
  std::shared_ptr<EVP_PKEY> key;
};

Signer parse_identity(const Identity& identity) {
  const auto reading = [](const std::string& text) {
    return owned(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_vfree);
  };
  Signer signer{owned(PEM_read_bio_X509(reading(identity.certificate).get(), nullptr, nullptr, nullptr),
                      X509_free, "read the certificate"),
                owned(PEM_read_bio_PrivateKey(reading(identity.key).get(), nullptr, nullptr, nullptr),
                      EVP_PKEY_free, "read the key")};
  if (!X509_check_private_key(signer.certificate.get(), signer.key.get())) fail_in_openssl("use the key");
  return signer;
}

template <class Write>
std::string pem_text(Write write) {
  const auto out = owned(BIO_new(BIO_s_mem()), BIO_vfree);
  if (!write(out.get())) fail_in_openssl("write PEM");
  char* text = nullptr;
  const long length = BIO_get_mem_data(out.get(), &text);
  return {text, text + length};
}

// With no issuer, it is an authority that signs itself.
Identity make_identity(const std::string& name, const Signer* issuer) {
  const Signer made{owned(X509_new(), X509_free), owned(EVP_EC_gen("P-256"), EVP_PKEY_free)};
  const Signer& signer = issuer ? *issuer : made;
  X509* certificate = made.certificate.get();
  const auto extend = [&](int kind, const char* value) {
    const auto extension = owned(X509V3_EXT_conf_nid(nullptr, nullptr, kind, value), X509_EXTENSION_free);
    return X509_add_ext(certificate, extension.get(), -1);
  };
  const bool signed_it =
      X509_set_version(certificate, X509_VERSION_3) &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), std::stoull(random_hex(8), nullptr, 16)) &&
      X509_gmtime_adj(X509_getm_notBefore(certificate), -kSecondsPerDay) &&  // clocks differ
      X509_gmtime_adj(X509_getm_notAfter(certificate), 20 * 365 * kSecondsPerDay) &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_UTF8,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) &&
      X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) &&
      X509_set_pubkey(certificate, made.key.get()) &&
      extend(NID_basic_constraints, issuer ? "critical,CA:FALSE" : "critical,CA:TRUE,pathlen:0") &&
      extend(NID_key_usage, issuer ? "critical,digitalSignature" : "critical,keyCertSign") &&
      X509_sign(certificate, signer.key.get(), EVP_sha256());
  if (!signed_it) fail_in_openssl("make a certificate");
  return {pem_text([&](BIO* out) { return PEM_write_bio_X509(out, certificate); }), pem_text([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, made.key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

}  // namespace

Authority::Authority(const std::filesystem::path& certificate_file, const std::filesystem::path& key_file) {
  if (!std::filesystem::exists(certificate_file)) {
    const Identity made = make_identity("Troupe cluster " + random_hex(8), nullptr);
    write_durably(key_file, made.key);
    write_durably(certificate_file, made.certificate);
  }
  try {
    identity_ = {read_file(certificate_file, kMaxPemBytes), read_file(key_file, kMaxPemBytes)};
    parse_identity(identity_);
  } catch (const Error& error) {
    refuse("the cluster's keys are damaged ({}); stop the cluster and delete {} to have new ones made",
           error.what(), certificate_file.parent_path().string());
  }
}

Identity Authority::issue(const std::string& name) const {
  const Signer signer = parse_identity(identity_);
  return make_identity(name, &signer);
}

std::string Authority::derive_secret(std::string_view label) const {
  std::array<unsigned char, 32> secret{};
  if (!HMAC(EVP_sha256(), identity_.key.data(), static_cast<int>(identity_.key.size()),
            reinterpret_cast<const unsigned char*>(label.data()), label.size(), secret.data(), nullptr)) {
    fail_in_openssl("derive a secret");
  }
  return fmt::format("{:02x}", fmt::join(secret.begin(), secret.begin() + 16, ""));
}

std::string random_hex(size_t bytes) {
  std::vector<unsigned char> random(bytes);
  if (RAND_bytes(random.data(), static_cast<int>(bytes)) != 1) fail_in_openssl("draw random numbers");
  return fmt::format("{:02x}", fmt::join(random, ""));
}

}  // namespace troupe
