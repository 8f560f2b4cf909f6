#pragma once

#include "runtime/source/http.h"

namespace troupe::source {

struct Blob {
  std::string name;  // changes with the content
  uint64_t size = 0;
  std::string sha256;  // in hexadecimal, if known
  HttpRequest request;
};

struct Reference {
  std::string snapshot;  // empty if there is no such reference
  std::string source;    // what it stands for, if its own name doesn't say
};

// A folder in Hugging Face's cache layout: ROOT/NAME/blobs holds the content, ROOT/NAME/snapshots links to
// it, ROOT/NAME/refs names snapshots, and ROOT/.locks/NAME keeps two processes from fetching the same blob.
class BlobCache {
 public:
  BlobCache(const std::filesystem::path& root, const std::string& name)
      : folder_(root / name), locks_(root / ".locks" / name) {}

  std::filesystem::path snapshot(const std::string& name) const { return folder_ / "snapshots" / name; }
  Reference reference(const std::string& name) const;
  // Call it only once the snapshot is whole, so that a run without a connection never finds half of one.
  void set_reference(const std::string& name, const Reference& target) const;
  // Makes `link` point at the blob, downloading whatever is missing of it. Returns the server's refusal, if
  // any.
  HttpResponse place(const Blob& blob, const std::filesystem::path& link, const FetchOptions& options) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace troupe::source
