#include "actors/front/tokenizers.h"

#include <algorithm>
#include <set>

#include "actors/front/transcript.h"
#include "actors/protocol/codec.h"

namespace troupe {
namespace {

constexpr size_t kMaxTextTransferBytes = 256 << 20;
constexpr size_t kLongJobBytes = 256 << 10;
constexpr Seconds kTimeForEachByte{2e-7};
// For each tenant, and each kind of job.
constexpr size_t kMaxWaitingBytes = 256 << 20;
constexpr size_t kBytesOfEmptyJob = 1024;

struct Encoding {
  TextPointer text;
  client::Prompt prompt;
  int max_context = 0;
};

std::vector<client::TokenId> encode_text(const Encoding& job, std::string_view text, bool add_special) {
  add_special = job.prompt.add_special_tokens.value_or(add_special);
  if (job.max_context == 0 || job.prompt.truncate > 0) return job.text->encode(text, add_special);
  // A prompt that is somewhat too long is counted to its end, so that its refusal can say by how much.
  const size_t max_tokens = size_t{2} * job.max_context;
  auto tokens = job.text->encode_at_most(max_tokens, text, add_special);
  if (!tokens) {
    refuse(
        "the prompt is too long: it has over {} tokens, and the model's maximum context limit, answer "
        "included, is {}",
        max_tokens, job.max_context);
  }
  return std::move(*tokens);
}

// Leaves a chat as its template wrote it in `rendered`.
std::vector<client::TokenId> all_tokens_of(const Encoding& job, std::string& rendered) {
  const client::Prompt& prompt = job.prompt;
  if (!prompt.token_ids.empty()) return prompt.token_ids;
  try {
    if (!prompt.chat) return encode_text(job, prompt.text, /*add_special=*/true);
    const client::Chat& chat = *prompt.chat;
    rendered = job.text->render_chat({chat.messages, chat.tools, chat.template_kwargs,
                                      chat.add_generation_prompt, chat.continue_final_message});
    return encode_text(job, rendered, /*add_special=*/false);
  } catch (const Error& error) {
    if (!error.field().empty()) throw;
    throw Error(error.kind(), error.what(), prompt.chat ? "messages" : "prompt");
  }
}

std::vector<client::TokenId> tokens_of(const Encoding& job, std::string& rendered) {
  std::vector<client::TokenId> ids = all_tokens_of(job, rendered);
  const int keep = job.prompt.truncate;
  if (keep > 0 && std::ssize(ids) > keep) ids.erase(ids.begin(), ids.end() - keep);
  return ids;
}

std::vector<wire::Phrase> phrases_of(const ModelText& text, const std::vector<std::string>& words) {
  const auto encode = [&](const std::string& piece) {
    return text.encode(piece, /*add_special_tokens=*/false);
  };
  std::set<std::vector<client::TokenId>> spellings;
  const std::vector<client::TokenId> line = words.empty() ? std::vector<client::TokenId>() : encode("\n");
  for (const std::string& word : words) {
    const std::string bare = word.substr(word.find_first_not_of(' '));
    spellings.insert({encode(bare), encode(' ' + bare)});
    // SentencePiece puts a space before a text, so a word has none only after something else.
    const std::vector<client::TokenId> both = encode('\n' + bare);
    const auto [in_line, rest] = std::ranges::mismatch(line, both);
    if (in_line == line.end()) spellings.emplace(rest, both.end());
  }
  std::vector<wire::Phrase> phrases;
  phrases.reserve(spellings.size());
  for (const auto& tokens : spellings) phrases.push_back({tokens});
  return phrases;
}

// A few bytes of text can give a token of kilobytes.
std::vector<client::Piece> pieces_of(const ModelText& text, const std::vector<client::TokenId>& tokens) {
  std::vector<client::Piece> pieces;
  size_t bytes = 0;
  for (const client::TokenId id : tokens) {
    const client::Piece& piece = pieces.emplace_back(describe_token(text, id));
    bytes += sizeof(piece.id) + sizeof(piece.logprob) + piece.bytes.size() + piece.text.size();
    if (bytes > wire::kMaxMessageBytes) {
      throw Error(
          ErrorKind::invalid,
          fmt::format("the prompt's tokens, with their texts, have over {} bytes", wire::kMaxMessageBytes),
          "prompt");
    }
  }
  return pieces;
}

}  // namespace

Tokenizers::Tokenizers(const Actor& owner, Transfers& transfers, TextPointer base)
    : owner_(owner), transfers_(transfers), base_(std::move(base)) {}

void Tokenizers::find_text(const Errand& errand, const wire::Version& version, Callback<TextPointer> done) {
  const std::string& hash = version.text;
  if (hash.empty()) return done(base_);
  if (const TextPointer* text = texts_.use(hash)) return done(*text);
  if (!loading_.wait(hash, std::move(done))) return;
  const auto keep = [this, hash](Result<TextPointer> text) {
    if (text.ok())
      texts_.put(hash, text.value(), std::max(text.value()->own_memory_bytes(), kKeptBytes / kKeptTexts));
    loading_.finish(hash, text);
  };
  // Others may come to wait for it, so it is never dropped.
  const FairThreads::Job job{lasting_errand(errand.caller)};
  fetch_text(version.adapter.fingerprint, job,
             owner_.now() + tries_for_head(owner_.network) * kHeadRetryDelay, keep);
}

void Tokenizers::fetch_text(const std::string& content, const FairThreads::Job& job, Instant deadline,
                            const Callback<TextPointer>& done) {
  const Callback<TextPointer> done_or_again = [=, this](Result<TextPointer> text) {
    if (text.ok() || text.failure().kind != FailureKind::unavailable || owner_.now() > deadline)
      return done(std::move(text));
    owner_.after(kHeadRetryDelay, [=, this] { fetch_text(content, job, deadline, done); });
  };
  const wire::OfferContent question{content, /*text_only=*/true};
  owner_.ask<Ticket>(wire::kHead, wire::ToStore(question), 5min, [=, this](Result<Ticket> ticket) {
    if (!ticket.ok()) return done_or_again(ticket.failure());
    loaders_.run<TextPointer>(job, std::bind_front(&Tokenizers::receive_text, this, ticket.value()),
                              done_or_again);
  });
}

void Tokenizers::prefetch(const wire::Version& version) {
  if (texts_.entries().size() + prefetching_ >= kPrefetchedTexts) return;
  ++prefetching_;
  find_text({}, version, [this](const auto&) { --prefetching_; });
}

TextPointer Tokenizers::receive_text(const Ticket& ticket) const {
  if (ticket.bytes > kMaxTextTransferBytes) refuse("the adapter's text files are too large");
  std::string bytes(ticket.bytes, '\0');
  transfers_.fetch(ticket, std::as_writable_bytes(std::span(bytes)), wire::kHead);
  TextFiles files;
  for (client::File& file : wire::decode_files(bytes).files) files[file.name] = std::move(file.bytes);
  return std::make_shared<ModelText>(base_->overlaid_with(std::move(files)));
}

template <class T>
void Tokenizers::run(const ErrandPointer& errand, const TextPointer& text, size_t bytes,
                     std::function<T()> work, Callback<T> done, bool slow) {
  FairThreads::Job job{.errand = errand, .bytes = kBytesOfEmptyJob + bytes};
  job.expected = kTimeForEachByte * job.bytes;
  // A long prompt, or any use of an adapter's own template or regexes, may take seconds.
  if (slow || text != base_ || bytes > kLongJobBytes) job.slow_kind = fmt::to_string(fmt::ptr(text.get()));
  if (const auto [in_line, of_tenant] = threads_.waiting_bytes(job);
      in_line > kMaxWaitingBytes || of_tenant > 4 * kMaxWaitingBytes)
    fail(ErrorKind::overloaded, "too many prompts wait for this model's tokenizer; try again later");
  threads_.run<T>(std::move(job), std::move(work), std::move(done));
}

void Tokenizers::encode(const ErrandPointer& errand, const TextPointer& text, client::Prompt prompt,
                        bool with_pieces, Callback<client::Tokenized> done) {
  const size_t bytes = bytes_of(prompt);
  auto work = [with_pieces, job = Encoding{text, std::move(prompt)}] {
    std::string rendered;
    client::Tokenized result{tokens_of(job, rendered)};
    if (with_pieces) result.pieces = pieces_of(*job.text, result.token_ids);
    return result;
  };
  run<client::Tokenized>(errand, text, bytes, std::move(work), std::move(done));
}

void Tokenizers::encode(const ErrandPointer& errand, const TextPointer& text, client::Request& request,
                        int max_context, Callback<Encoded> done) {
  size_t bytes = bytes_of(request.prompt) + request.prediction.size();
  for (const std::string& word : request.bad_words) bytes += 2 * word.size();
  if (request.constraint) bytes += bytes_of(*request.constraint);
  if (request.prompt.truncate == client::kTruncateToFit)
    request.prompt.truncate = std::max(1, max_context - std::max(request.max_tokens.value_or(1), 0));
  // A few bytes of a schema may take half a second.
  const bool slow = request.constraint ||
                    (request.prompt.chat && request.prompt.chat->tool_choice != client::ToolChoice::unread);
  auto work = [this, words = std::move(request.bad_words), constraint = request.constraint,
               prediction = std::exchange(request.prediction, {}),
               job = Encoding{text, std::move(request.prompt), max_context}] {
    std::string rendered;
    Encoded encoded{tokens_of(job, rendered), phrases_of(*job.text, words),
                    job.prompt.chat && job.prompt.chat->add_generation_prompt};
    encoded.guidance = guidance_for(*job.text, job.prompt.chat, rendered, constraint);
    if (!encoded.guidance.grammar.empty()) encoded.guidance.vocabulary = vocabularies_.of(*job.text);
    if (!prediction.empty()) encoded.prediction = job.text->encode(prediction, /*add_special_tokens=*/false);
    return encoded;
  };
  run<Encoded>(errand, text, bytes, std::move(work), std::move(done), slow);
}

void Tokenizers::pack_vocabulary(const ErrandPointer& errand, const TextPointer& text,
                                 Callback<wire::Vocabulary> done) {
  run<wire::Vocabulary>(
      errand, text, 0, [text] { return wire::Vocabulary{packed_vocabulary(*text)}; }, std::move(done));
}

void Tokenizers::decode(const ErrandPointer& errand, const TextPointer& text,
                        std::vector<client::TokenId> tokens, bool skip_special, Callback<std::string> done) {
  const size_t bytes = std::span(tokens).size_bytes();
  auto work = [text, skip_special, tokens = std::move(tokens)] { return text->decode(tokens, skip_special); };
  run<std::string>(errand, text, bytes, std::move(work), std::move(done));
}

}  // namespace troupe
