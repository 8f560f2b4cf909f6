#include "runtime/common/json.h"

#include <limits>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe {
namespace {

// Builds the document and applies the limits as it goes, so that a refusal is quick.
template <class Document>
class LimitedParser : public nlohmann::detail::json_sax_dom_parser<Document> {
  using Base = nlohmann::detail::json_sax_dom_parser<Document>;

 public:
  LimitedParser(Document& document, std::string_view what, size_t max_keys)
      : Base(document), what_(what), max_keys_(max_keys) {}

  bool start_object(size_t size) { return enter() && Base::start_object(size); }
  bool start_array(size_t size) { return enter() && Base::start_array(size); }
  bool end_object() { return leave() && Base::end_object(); }
  bool end_array() { return leave() && Base::end_array(); }
  bool key(std::string& name) {
    if (++key_counts_.back() > max_keys_) refuse("{} has an object with more than {} keys", what_, max_keys_);
    return Base::key(name);
  }

 private:
  bool enter() {
    if (key_counts_.size() == kMaxJsonDepth) refuse("{} nests deeper than {} levels", what_, kMaxJsonDepth);
    key_counts_.push_back(0);
    return true;
  }
  bool leave() {
    key_counts_.pop_back();
    return true;
  }

  std::string_view what_;
  size_t max_keys_;
  std::vector<size_t> key_counts_;
};

template <class Document>
Document parse_limited(std::string_view text, std::string_view what, size_t max_keys) {
  refuse_lfs_pointer(text, what);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("{} is saved as UTF-16; save it as UTF-8", what);
  }
  Document document;
  LimitedParser<Document> parser(document, what, max_keys);
  try {
    Document::sax_parse(text, &parser);
  } catch (const nlohmann::json::exception& error) {
    // Drop the library's error number, and its quote of the input, which may be long or invalid UTF-8.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    refuse("{} is not valid JSON: {}", what, cause.substr(0, cause.find("; last read")).substr(0, 300));
  }
  return document;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  return parse_limited<Json>(text, what, kMaxJsonKeys);
}

SortedJson parse_sorted_json(std::string_view text, std::string_view what) {
  return parse_limited<SortedJson>(text, what, std::numeric_limits<size_t>::max());
}

Json read_json_object(const std::filesystem::path& path) {
  Json object = parse_json(read_file(path, kMaxConfigBytes), path.string());
  if (!object.is_object()) refuse("{} must hold a JSON object", path.string());
  return object;
}

}  // namespace troupe
