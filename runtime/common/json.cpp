#include "runtime/common/json.h"

#include <limits>
#include <map>
#include <vector>

#include "runtime/common/error.h"
#include "runtime/common/files.h"

namespace troupe {
namespace {

// A value can take 80 bytes of memory for 3 bytes of text, so their number is limited. Gemma 3's
// tokenizer.json has under half this many.
constexpr size_t kMaxJsonValues = 1 << 22;

// Both overloads treat a repeated key as Python does: it keeps its first place and takes its last value.
void fill_object(SortedJson::object_t& object, std::vector<std::string>& keys, SortedJson::array_t& values) {
  for (size_t i = 0; i < keys.size(); ++i) object[std::move(keys[i])] = std::move(values[i]);
}

// The library's own insertion searches all earlier keys, and copies all earlier values when it grows.
void fill_object(Json::object_t& object, std::vector<std::string>& keys, Json::array_t& values) {
  object.reserve(keys.size());
  std::map<std::string_view, Json*> members;
  for (size_t i = 0; i < keys.size(); ++i) {
    Json*& member = members[keys[i]];
    if (!member) member = &object.emplace_back(keys[i], nullptr).second;
    *member = std::move(values[i]);
  }
}

// Takes the library's parsing events and applies the limits as it goes, so that a refusal is quick.
template <class Document>
class LimitedBuilder {
 public:
  LimitedBuilder(std::string_view what, size_t max_keys) : what_(what), max_keys_(max_keys) {}

  Document take() { return std::move(open_.front().values.front()); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(value); }
  bool binary(typename Document::binary_t&) { return false; }

  bool start_array(size_t) { return enter(); }
  bool end_array() { return add(std::move(leave().values)); }
  bool start_object(size_t) { return enter(); }
  bool key(std::string& name) {
    std::vector<std::string>& keys = open_.back().keys;
    if (keys.size() == max_keys_) refuse("{} has an object with more than {} keys", what_, max_keys_);
    keys.push_back(name);
    return true;
  }
  bool end_object() {
    Container members = leave();
    typename Document::object_t object;
    fill_object(object, members.keys, members.values);
    return add(std::move(object));
  }

  // Drops the library's error number, and its quote of the input, which may be long or invalid UTF-8.
  bool parse_error(size_t, const std::string&, const std::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    refuse("{} is not valid JSON: {}", what_, cause.substr(0, cause.find("; last read")).substr(0, 300));
  }

 private:
  struct Container {
    std::vector<std::string> keys;  // of an object
    typename Document::array_t values;
  };

  bool add(Document value) {
    if (++values_ > kMaxJsonValues) refuse("{} has more than {} values", what_, kMaxJsonValues);
    open_.back().values.push_back(std::move(value));
    return true;
  }
  bool enter() {
    if (open_.size() > kMaxJsonDepth) refuse("{} nests deeper than {} levels", what_, kMaxJsonDepth);
    open_.emplace_back();
    return true;
  }
  Container leave() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    return closed;
  }

  std::string_view what_;
  size_t max_keys_;
  size_t values_ = 0;
  std::vector<Container> open_ = std::vector<Container>(1);  // the first holds the document
};

template <class Document>
Document parse_limited(std::string_view text, std::string_view what, size_t max_keys) {
  refuse_lfs_pointer(text, what);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("{} is saved as UTF-16; save it as UTF-8", what);
  }
  LimitedBuilder<Document> builder(what, max_keys);
  Document::sax_parse(text, &builder);
  return builder.take();
}

}  // namespace

Json parse_json(std::string_view text, std::string_view what, size_t max_keys) {
  return parse_limited<Json>(text, what, max_keys);
}

SortedJson parse_sorted_json(std::string_view text, std::string_view what) {
  return parse_limited<SortedJson>(text, what, std::numeric_limits<size_t>::max());
}

Json read_json_object(const std::filesystem::path& path, size_t max_keys) {
  Json object = parse_json(read_file(path, kMaxConfigBytes), path.string(), max_keys);
  if (!object.is_object()) refuse("{} must hold a JSON object", path.string());
  return object;
}

}  // namespace troupe
