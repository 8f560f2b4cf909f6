#pragma once

#include <memory>
#include <vector>

#include "runtime/source/source.h"

namespace troupe::source {

struct HttpRequest;
struct HttpResponse;

// The objects below one prefix of an S3 bucket, by names relative to it.
//
// Any thread may call it, and each call blocks. A broken connection, a 429 or a 5xx is tried again. Then it
// throws Error: not_found, forbidden, invalid or unavailable.
class Bucket {
 public:
  struct Object {
    std::string name;
    uint64_t size = 0;
    std::string etag;
  };

  // s3://bucket[/prefix]. It reads the AWS settings, and sends nothing yet.
  explicit Bucket(std::string_view address, const FetchOptions& options = {});
  ~Bucket();

  // The object appears whole or not at all. The server checks the SHA-256 of each part.
  void put(std::string_view name, std::string_view bytes, size_t part_bytes = 256 << 20) const;
  // Replaces `file`, which is not synced, and is gone after a failure.
  void get_file(std::string_view name, const std::filesystem::path& file) const;
  // Refuses more than `max_objects`.
  std::vector<Object> list(size_t max_objects) const;
  // An object that is missing counts as removed.
  void remove(std::string_view name) const;

  const std::string& bucket_name() const;
  // Differs between objects, also of two servers.
  std::string identity(const Object& object) const;
  // For a caller that downloads an object itself. check() throws the Error that a refusal stands for.
  HttpRequest request_for(const Object& object) const;
  void check(const HttpResponse& response, std::string_view name) const;

 private:
  struct State;

  HttpRequest request(const std::string& method, const std::string& path, std::string_view body = {}) const;
  HttpResponse send(const std::string& method, const std::string& path, std::string_view body = {}) const;
  std::string path_of(std::string_view name) const;
  void put_in_parts(std::string_view name, std::string_view bytes, size_t part_bytes) const;

  std::unique_ptr<State> state_;
};

}  // namespace troupe::source
