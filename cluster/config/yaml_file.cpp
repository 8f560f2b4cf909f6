#include "cluster/config/yaml_file.h"

#include <spdlog/spdlog.h>
#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe {
namespace {

constexpr size_t kMaxFileBytes = 4 << 20;
constexpr size_t kMaxValues = 500'000;
constexpr size_t kMaxTextBytes = 16 << 20;
constexpr size_t kMaxDepth = 16;
constexpr std::string_view kVariables = "only api_key_env and key_env read variables, by their bare names";

// Checks the parser's events before any document is built, so that a huge one is never allocated.
class YamlLimits : public YAML::EventHandler {
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Anchor = YAML::anchor_t;

 public:
  explicit YamlLimits(std::string file) : file_(std::move(file)) {}

  void OnDocumentStart(Mark mark) override {
    // On a stray comma yaml-cpp finds empty documents for ever.
    if (std::exchange(document_start_, mark.pos) == mark.pos) reject(mark, "not valid YAML: a stray ','");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark mark, Anchor anchor) override { add(mark, anchored_[anchor] = {1, 0, 0}); }
  void OnScalar(Mark mark, Text tag, Anchor anchor, Text value) override {
    if (tag.size() > 1 && tag[0] == '!')
      reject(mark, fmt::format("the tag {:.40} has no meaning here; {}", tag, kVariables));
    if (tag == "?") warn_of_literal(mark, value);
    if (!unicode::is_valid(value)) reject(mark, "this is not UTF-8; save the file as UTF-8");
    begin_value(mark);
    add(mark, anchored_[anchor] = {1, value.size(), 0});
  }
  void OnAlias(Mark mark, Anchor anchor) override {
    if (!anchored_.contains(anchor)) reject(mark, "an alias stands within its own value");
    add(mark, anchored_[anchor]);
  }
  void OnSequenceStart(Mark mark, Text, Anchor anchor, YAML::EmitterStyle::value) override {
    open(mark, anchor);
  }
  void OnMapStart(Mark mark, Text, Anchor anchor, YAML::EmitterStyle::value) override { open(mark, anchor); }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Size {
    size_t values = 0;
    size_t bytes = 0;
    size_t depth = 0;
  };
  struct Collection {
    Anchor anchor = 0;
    Size total_before;
    size_t deepest_item = 0;
  };

  [[noreturn]] void reject(Mark mark, std::string_view cause) const {
    refuse("{}:{}: {}", file_, mark.line + 1, cause);
  }

  // Warns of an unquoted value that was probably not meant literally.
  void warn_of_literal(Mark mark, Text value) const {
    const auto warn = [&](std::string_view cause) { spdlog::warn("{}:{}: {}", file_, mark.line + 1, cause); };
    if (value.starts_with('$') || value.find("${") != std::string::npos)
      warn(fmt::format("no variable is put in place of the $; {}", kVariables));
    if (value.starts_with("\u201c") || value.starts_with("\u2018") || value.starts_with("\u201e"))
      warn("the curly quotes count as part of the value; use straight ones");
  }

  void begin_value(Mark mark) {
    if (open_.empty() && std::exchange(has_content_, true)) reject(mark, "a second YAML document begins");
  }

  void add(Mark mark, Size size) {
    if (open_.size() + size.depth > kMaxDepth)
      reject(mark, fmt::format("nested deeper than {} levels", kMaxDepth));
    if (!open_.empty()) open_.back().deepest_item = std::max(open_.back().deepest_item, size.depth);
    if ((total_.values += size.values) > kMaxValues || (total_.bytes += size.bytes) > kMaxTextBytes) {
      reject(mark, fmt::format("more than {} values or {} MiB of text, counting what aliases repeat",
                               kMaxValues, kMaxTextBytes >> 20));
    }
  }

  void open(Mark mark, Anchor anchor) {
    begin_value(mark);
    const Size before = total_;
    add(mark, {1, 0, 1});
    open_.push_back({anchor, before});
  }

  void close() {
    const auto [anchor, before, deepest_item] = open_.back();
    open_.pop_back();
    anchored_[anchor] = {total_.values - before.values, total_.bytes - before.bytes, deepest_item + 1};
    if (!open_.empty()) open_.back().deepest_item = std::max(open_.back().deepest_item, deepest_item + 1);
  }

  std::string file_;
  int document_start_ = -1;
  bool has_content_ = false;
  Size total_;
  std::vector<Collection> open_;
  std::map<Anchor, Size> anchored_;  // values with no anchor have the number 0, which no alias has
};

// A hint to follow a syntax error, for the mistakes that pasted text brings along.
std::string_view likely_cause(const std::string& text) {
  if (text.starts_with("```")) return "; remove the Markdown fence, ```";
  if (text.find("\n\t") != std::string::npos || text.find("\u00a0") != std::string::npos)
    return "; the file has tabs or no-break spaces, and YAML needs plain spaces";
  return "";
}

}  // namespace

YAML::Node read_yaml_file(const std::filesystem::path& file) {
  std::string text = read_file(file, kMaxFileBytes);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  try {
    std::istringstream stream(text);
    YamlLimits limits(file);
    for (YAML::Parser parser(stream); parser.HandleNextDocument(limits);) {
    }
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) return document;
    }
    return {};
  } catch (const YAML::Exception& error) {
    refuse("{}:{}: not valid YAML: {}{}", file.string(), error.mark.line + 1, error.msg, likely_cause(text));
  }
}

}  // namespace troupe
