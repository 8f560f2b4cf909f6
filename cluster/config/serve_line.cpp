#include "cluster/config/serve_line.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "cluster/config/setting.h"
#include "cluster/http/foreign_fields.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

using GivenFlags = std::vector<GivenFlag>;

// LoRAX reads each flag from a variable too. HOSTNAME is left out, since shells and containers set it.
constexpr std::string_view kLoraxVariables =
    "MODEL_ID REVISION PORT NUM_SHARD QUANTIZE DTYPE MAX_TOTAL_TOKENS MAX_BATCH_PREFILL_TOKENS "
    "PREFIX_CACHING CUDA_MEMORY_FRACTION ADAPTER_ID PRELOADED_ADAPTER_IDS CORS_ALLOW_ORIGIN JSON_OUTPUT";

bool looks_like_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && !std::isdigit(static_cast<unsigned char>(word[1]));
}

bool has_flag(const GivenFlags& flags, const std::string& name) {
  const ServeFlag* wanted = find_serve_flag(name);
  return std::ranges::any_of(flags,
                             [&](const GivenFlag& flag) { return find_serve_flag(flag.name) == wanted; });
}

// Python's parsers take any beginning of a name that only one flag has.
std::string whole_name(const std::string& typed) {
  if (find_serve_flag(typed)) return typed;
  std::vector<std::string> all, begun;
  for (const ServeFlag& flag : serve_flags()) std::ranges::copy(flag.names, std::back_inserter(all));
  std::ranges::copy_if(all, std::back_inserter(begun),
                       [&](const auto& name) { return name.starts_with(typed); });
  if (begun.size() == 1) return begun[0];
  refuse("{}: there is no such flag; the nearest is {}, and --help lists them all", typed,
         begun.empty() ? nearest_word(typed, all) : begun[0]);
}

// Takes one flag, and its values, off the front of `words`.
void take_flag(std::span<const std::string>& words, GivenFlags& flags) {
  const auto take = [&] { return std::exchange(words, words.subspan(1))[0]; };
  const std::string word = take();
  size_t end = std::min(word.find('='), word.size());
  const size_t dot = std::min(word.find('.'), end);
  std::string name = plain_flag_name(word.substr(0, dot));
  std::vector<std::string> values;
  if (end < word.size()) values = {word.substr(end + 1)};
  // Such as -O3 and -p8000.
  if (word[1] != '-' && !find_serve_flag(name) && find_serve_flag(word.substr(0, 2))) {
    name = word.substr(0, 2), values = {word.substr(2)}, end = dot;
  }

  name = whole_name(name);
  const ServeFlag::Takes takes = find_serve_flag(name)->takes;
  if (takes == ServeFlag::Takes::nothing && values.empty()) values = {"true"};
  if (values.empty() && !words.empty() && !words[0].starts_with("--")) values = {take()};
  // Alone, vLLM's --hf-token asks for the saved token.
  if (values.empty() && name == "--hf-token") return;
  if (values.empty()) refuse("{}: a value is needed", name);
  while (takes == ServeFlag::Takes::values && !words.empty() && !looks_like_flag(words[0]))
    values.push_back(take());

  // vLLM's --flag.key VALUE stands for --flag '{"key": VALUE}'.
  if (dot < end) {
    const Json value = Json::accept(values[0]) ? parse_json(values[0], name) : Json(values[0]);
    values[0] = Json{{word.substr(dot + 1, end - dot - 1), value}}.dump(-1, ' ', false,
                                                                        Json::error_handler_t::replace);
  }
  for (const std::string& value : values) flags.push_back({name, value, &value != values.data()});
}

GivenFlags split_words(std::span<const std::string> words) {
  GivenFlags flags;
  for (bool flags_ended = false; !words.empty();) {
    if (!flags_ended && words[0] == "--") {
      flags_ended = true;
    } else if (!flags_ended && looks_like_flag(words[0])) {
      take_flag(words, flags);
      continue;
    } else {
      flags.push_back({"--model", words[0]});
    }
    words = words.subspan(1);
  }
  return flags;
}

std::string value_of_setting(const Setting& setting) {
  const Json value = setting.json();
  // A number stays as it was typed, since it may be a name or a revision.
  return value.is_string() ? value.get<std::string>() : value.is_number() ? setting.text() : value.dump();
}

GivenFlags read_config_file(const std::string& file) {
  GivenFlags flags;
  for (const Setting& entry : Setting::load(absolute_from({}, file)).entries()) {
    const std::string name =
        entry.located([&] { return whole_name(plain_flag_name("--" + ascii_lower(entry.key()))); });
    if (entry.is_null()) continue;
    if (name == "--config") entry.reject("one such file can't name another");
    if (has_flag(flags, name)) entry.reject("given twice");
    const bool several = entry.json().is_array() && find_serve_flag(name)->takes == ServeFlag::Takes::values;
    const std::vector<Setting> items = several ? entry.items() : std::vector{entry};
    for (const Setting& item : items) flags.push_back({name, value_of_setting(item), &item != items.data()});
  }
  return flags;
}

GivenFlags read_lorax_variables() {
  GivenFlags flags;
  for (const std::string& variable : split_list(kLoraxVariables)) {
    const char* value = std::getenv(variable.c_str());
    if (value && *value) flags.push_back({plain_flag_name("--" + ascii_lower(variable)), value});
  }
  return flags;
}

void put_beneath(GivenFlags& flags, GivenFlags weaker) {
  std::erase_if(weaker, [&](const GivenFlag& flag) { return has_flag(flags, flag.name); });
  flags.insert(flags.begin(), weaker.begin(), weaker.end());
}

// Lines of `words`, each after `indent` spaces.
std::string wrapped(const std::vector<std::string>& words, size_t indent) {
  constexpr size_t kWidth = 100;
  std::string text, line;
  for (const std::string& word : words) {
    if (!line.empty() && line.size() + word.size() >= kWidth) text += std::exchange(line, {}) + '\n';
    line += line.empty() ? std::string(indent, ' ') + word : ' ' + word;
  }
  return text + line + '\n';
}

std::string help_entry(const std::vector<std::string>& names, std::string_view help) {
  return wrapped(names, 2) + wrapped(split_list(help, " "), 8);
}

std::string help_for(ServeFlag::Fate fate) {
  std::string text;
  std::vector<std::string> names;
  const std::vector<ServeFlag>& flags = serve_flags();
  for (size_t i = 0; i < flags.size(); ++i) {
    const ServeFlag& flag = flags[i];
    if (flag.fate != fate) continue;
    std::ranges::copy(flag.names, std::back_inserter(names));
    if (!flag.harmless.empty()) {
      names.back() += fmt::format(" (but for {})", fmt::join(flag.harmless, ", "));
    } else if (flag.takes != ServeFlag::Takes::nothing && fate <= ServeFlag::Fate::honoured) {
      names.back() += flag.takes == ServeFlag::Takes::value ? " VALUE" : " VALUE...";
    }
    if (i + 1 == flags.size() || flags[i + 1].help != flag.help)
      text += help_entry(std::exchange(names, {}), flag.help);
  }
  return text;
}

}  // namespace

std::vector<GivenFlag> read_serve_line(const std::vector<std::string>& words) {
  const GivenFlags line = split_words(words);
  GivenFlags flags = line;
  for (const GivenFlag& flag : line) {
    if (flag.name == "--config") put_beneath(flags, read_config_file(flag.value));
  }
  // In `--served-model-name A B MODEL`, the model has been taken for one more name.
  const auto last_name =
      std::ranges::find(flags.rbegin(), flags.rend(), "--served-model-name", &GivenFlag::name);
  const auto last_alias = std::ranges::find(flags.rbegin(), flags.rend(), "--model-name", &GivenFlag::name);
  if (const auto last = std::min(last_name, last_alias);
      !has_flag(flags, "--model") && last != flags.rend() && last->continues) {
    *last = {"--model", last->value};
  }
  const bool lorax = std::ranges::count(flags, "--model-id", &GivenFlag::name) || !has_flag(flags, "--model");
  if (lorax) put_beneath(flags, read_lorax_variables());
  if (const char* key = std::getenv("VLLM_API_KEY"); key && *key) put_beneath(flags, {{"--api-key", key}});
  return flags;
}

std::string serve_help() {
  using Fate = ServeFlag::Fate;
  std::string text = fmt::format(
      "Usage: cluster serve MODEL [FLAGS]\n\n"
      "Serves from this machine, with no nodes.yaml. MODEL is a folder, a hub id or a Triton model "
      "repository.\n\n"
      "Flags:\n{}\nOther servers' flags that are honoured:\n{}\n"
      "With --model-id, or with no model, these variables count as LoRAX's flags:\n{}\n"
      "Other servers' flags that are accepted, and not needed:\n{}\n"
      "Other servers' flags that are refused:\n{}\n"
      "Other servers' request fields that set nothing here; docs/http.md has those that do:\n",
      help_for(Fate::own), help_for(Fate::honoured), wrapped(split_list(kLoraxVariables), 2),
      help_for(Fate::unneeded), help_for(Fate::refused));
  for (const http::ForeignFields& row : http::foreign_fields())
    text += help_entry(split_list(row.names), row.verdict());
  return text;
}

}  // namespace troupe
