// Guides, with their real grammar processes.

#include <catch2/catch.hpp>
#include <csignal>
#include <fstream>
#include <thread>

#include "runtime/common/error.h"
#include "runtime/grammar/answer_grammar.h"
#include "runtime/guide/guides.h"
#include "runtime/request/vocabulary.h"

namespace troupe {
namespace {

using namespace std::chrono_literals;
using Kind = grammar::Content::Kind;

// Each byte is the token of its number. The long ones after them make an ambiguous grammar slow.
std::string bytes_vocabulary() {
  std::string packed;
  for (int byte = 0; byte < 256; ++byte) pack_token(packed, std::string(1, static_cast<char>(byte)));
  for (const char letter : {'x', 'y', 'z'}) pack_token(packed, std::string(4000, letter));
  return packed;
}

constexpr const char* kEndless = R"(root ::= a "!"
a ::= a a a | a a | [x-z])";

struct Rig {
  explicit Rig(GuideOptions options = {})
      : guides([&] {
          options.command = {TROUPE_CLUSTER, "internal", "grammars", "test"};
          return options;
        }()) {}

  std::shared_ptr<Guide> begin(Kind kind, const std::string& text, const std::string& tenant = "",
                               std::string_view answer = "", const Lookahead& ahead = {}) {
    auto guide = guides.guide(vocabulary, grammar::answer_grammar({grammar::Content{kind, text}}), {tenant});
    std::vector<kernels::TokenId> tokens;
    for (const unsigned char byte : answer) tokens.push_back(byte);
    guide->advance(tokens, ahead);
    return guide;
  }

  Guides guides;
  std::shared_ptr<VocabularyProcess> vocabulary = guides.add_vocabulary(bytes_vocabulary());
};

// The bytes that may follow, and then $ if the answer may end.
std::string next_bytes(Guide& guide, int drafted = 0) {
  REQUIRE(guide.wait(std::chrono::steady_clock::now() + 120s));
  std::vector<kernels::MaskWord> mask(8);
  const bool may_end = guide.fill(drafted, mask);
  std::string bytes;
  for (int byte = 0; byte < 256; ++byte) {
    if (mask[byte / 32] >> byte % 32 & 1) bytes += static_cast<char>(byte);
  }
  return may_end ? bytes + '$' : bytes;
}

std::vector<int> children_of(int parent) {
  std::vector<int> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    int pid = 0, its_parent = 0;
    std::string name, state;
    if (std::ifstream(entry.path() / "stat") >> pid >> name >> state >> its_parent && its_parent == parent &&
        std::isdigit(entry.path().filename().string()[0]))
      children.push_back(pid);
  }
  return children;
}

std::vector<int> grammar_processes(size_t expected) {
  for (int waited = 0;; ++waited, std::this_thread::sleep_for(10ms)) {
    std::vector<int> found = children_of(children_of(getpid()).at(0));
    if (found.size() == expected) return found;
    REQUIRE(waited < 6000);
  }
}

std::string draft_of(Guide& guide) {
  next_bytes(guide);
  const std::vector<kernels::TokenId> tokens = guide.draft();
  return {tokens.begin(), tokens.end()};
}

TEST_CASE("a guide drafts what its grammar forces, with a mask for each place, and takes it back") {
  Rig rig;
  const auto guide = rig.begin(Kind::regex, "[ab]-forced-[0-9]!", "", "a", {.most = 20});
  CHECK(draft_of(*guide) == "-forced-");
  CHECK(next_bytes(*guide, 2) == "o");
  CHECK(next_bytes(*guide, 8) == "0123456789");
  guide->advance(std::vector<kernels::TokenId>{'-', 'f'}, {.most = 3});
  CHECK(draft_of(*guide) == "orc");
}

TEST_CASE("a guide keeps a proposal as far as its grammar allows it") {
  Rig rig;
  const auto guide = rig.begin(Kind::regex, "[a-c]{2}end", "", "", {{'c', 'a', 'b', 'n'}, 20});
  CHECK(draft_of(*guide) == "caend");
  CHECK(next_bytes(*guide, 5) == "$");
}

TEST_CASE("a guide follows its answer, also from the middle") {
  Rig rig;
  const auto guide = rig.begin(Kind::regex, "a[bc]d?");
  CHECK(next_bytes(*guide) == "a");
  guide->advance(std::vector<kernels::TokenId>{'a'}, {});
  CHECK(next_bytes(*guide) == "bc");
  CHECK(next_bytes(*rig.begin(Kind::regex, "a[bc]d?", "", "ab")) == "d$");
  CHECK(next_bytes(*rig.begin(Kind::grammar, "start: \"a\" (\"b\" | \"c\")", "", "a")) == "bc");
}

TEST_CASE("no mask lets a character be malformed") {
  Rig rig;
  CHECK(next_bytes(*rig.begin(Kind::regex, "[^a]", "", "\xED")).back() == '\x9F');
  CHECK(next_bytes(*rig.begin(Kind::regex, "[^a]", "", "\xE0")).front() == '\xA0');
}

TEST_CASE("a tenant's grammar is compiled once, and the idle ones are kept within a budget") {
  Rig rig({.idle_processes = 2});
  CHECK(next_bytes(*rig.begin(Kind::regex, "a")) == "a");
  const std::vector<int> first = grammar_processes(1);
  CHECK(next_bytes(*rig.begin(Kind::regex, "a")) == "a");
  CHECK(grammar_processes(1) == first);
  for (const char* pattern : {"b", "c", "d"})
    CHECK(next_bytes(*rig.begin(Kind::regex, pattern, "other")) == pattern);
  CHECK_THAT(grammar_processes(2), Catch::VectorContains(first[0]));
}

TEST_CASE("a malformed grammar is refused, and harms no other") {
  Rig rig;
  CHECK_THROWS_WITH(next_bytes(*rig.begin(Kind::grammar, "root ::= missing")), Catch::Contains("missing"));
  CHECK(next_bytes(*rig.begin(Kind::regex, "a")) == "a");
}

TEST_CASE("a grammar that takes too long is stopped") {
  Rig rig({.time_limit = 300ms});
  CHECK_THROWS_WITH(next_bytes(*rig.begin(Kind::grammar, kEndless)), Catch::Contains("takes over 0.3 s"));
  grammar_processes(0);
}

TEST_CASE("others have their turns while a grammar works on, and it ends when nobody waits") {
  Rig rig({.time_limit = 1h});
  auto endless = rig.begin(Kind::grammar, kEndless, "heavy");
  for (const char* tenant : {"light", "heavy"})
    CHECK(next_bytes(*rig.begin(Kind::regex, "a", tenant)) == "a");
  CHECK_FALSE(endless->wait({}));
  endless.reset();
  grammar_processes(2);
}

TEST_CASE("over the memory budget, the tenant that holds most gives way") {
  Rig rig({.memory_bytes = 50 << 20});
  const auto light = rig.begin(Kind::regex, "a", "light");
  CHECK(next_bytes(*light) == "a");
  std::vector<std::shared_ptr<Guide>> many;
  many.reserve(30);
  int refused = 0;
  for (int i = 0; i < 30; ++i) many.push_back(rig.begin(Kind::regex, std::to_string(i), "heavy"));
  for (const auto& guide : many) guide->wait(std::chrono::steady_clock::now() + 120s);
  for (const auto& guide : many) {
    try {
      next_bytes(*guide);
    } catch (const Error& error) {
      refused += error.kind() == ErrorKind::overloaded;
    }
  }
  CHECK(refused > 0);
  CHECK(next_bytes(*light) == "a");
}

TEST_CASE("vocabularies count against the budget too") {
  Rig rig({.memory_bytes = 40 << 20});
  for (int i = 0; i < 10; ++i) {
    rig.vocabulary = rig.guides.add_vocabulary(bytes_vocabulary());
    CHECK(next_bytes(*rig.begin(Kind::regex, "a")) == "a");
  }
  for (int waited = 0; children_of(getpid()).size() > 3; ++waited, std::this_thread::sleep_for(10ms))
    REQUIRE(waited < 6000);
}

TEST_CASE("after its processes are killed, the next attempt starts new ones") {
  Rig rig;
  CHECK(next_bytes(*rig.begin(Kind::regex, "a")) == "a");
  const int grammar = grammar_processes(1)[0];
  kill(children_of(getpid()).at(0), SIGKILL);
  std::error_code gone;
  while (!std::filesystem::read_symlink(fmt::format("/proc/{}/exe", grammar), gone).empty())
    std::this_thread::sleep_for(10ms);
  CHECK_THROWS_AS(next_bytes(*rig.begin(Kind::regex, "a")), Error);
  CHECK(next_bytes(*rig.begin(Kind::regex, "a")) == "a");
}

}  // namespace
}  // namespace troupe
