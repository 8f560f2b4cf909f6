#include "actors/front/tokenizers.h"

#include "actors/front/prepared.h"
#include "actors/front/transcript.h"
#include "actors/protocol/codec.h"

namespace troupe {
namespace {

constexpr size_t kMaxTextTransferBytes = 256 << 20;
constexpr size_t kLongJobBytes = 256 << 10;
// For each lane. A job stays in its queue even if its client has gone.
constexpr size_t kMaxWaitingBytes = 256 << 20;
constexpr size_t kBytesOfEmptyJob = 1024;

std::vector<client::TokenId> encode_text(const wire::Encode& job, std::string_view text, bool add_special) {
  add_special = job.prompt.add_special_tokens.value_or(add_special);
  if (job.max_context == 0 || job.prompt.truncate > 0) return job.text->encode(text, add_special);
  // A prompt that is somewhat too long is counted to its end, so that its refusal can say by how much.
  const size_t max_tokens = size_t{2} * job.max_context;
  auto tokens = job.text->encode_at_most(max_tokens, text, add_special);
  if (!tokens) {
    refuse("the prompt is too long: it has over {} tokens, and the context limit, answer included, is {}",
           max_tokens, job.max_context);
  }
  return std::move(*tokens);
}

std::vector<client::TokenId> tokens_of(const wire::Encode& job) {
  const client::Prompt& prompt = job.prompt;
  if (!prompt.token_ids.empty()) return prompt.token_ids;
  try {
    if (!prompt.chat) return encode_text(job, prompt.text, /*add_special=*/true);
    const client::Chat& chat = *prompt.chat;
    const std::string rendered =
        job.text->render_chat({chat.messages, chat.tools, chat.template_kwargs, chat.add_generation_prompt,
                               chat.continue_final_message});
    return encode_text(job, rendered, /*add_special=*/false);
  } catch (const Error& error) {
    if (!error.field().empty()) throw;
    throw Error(error.kind(), error.what(), prompt.chat ? "messages" : "prompt");
  }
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

class TokenizerActor final : public Actor<TokenizerActor, wire::TokenizerMessage> {
 public:
  explicit TokenizerActor(Network& network) : Actor(network) {}

  void on(const Sender&, const wire::Encode& job) {
    job.done(attempt([&] {
      client::Tokenized result{tokens_of(job)};
      auto& ids = result.token_ids;
      const int keep = job.prompt.truncate;
      if (keep > 0 && std::ssize(ids) > keep) ids.erase(ids.begin(), ids.end() - keep);
      if (job.with_pieces) result.pieces = pieces_of(*job.text, ids);
      return result;
    }));
  }

  void on(const Sender&, const wire::Decode& job) {
    job.done(attempt([&] { return job.text->decode(job.tokens, job.skip_special); }));
  }
};

}  // namespace

Tokenizers::Tokenizers(Network& network, Transfers& transfers, wire::TextPointer base,
                       std::shared_ptr<Mailbox> owner)
    : network_(network), transfers_(transfers), base_(std::move(base)), owner_(std::move(owner)) {
  pool_.resize(std::clamp(std::thread::hardware_concurrency() / 4, 2U, 8U));
  for (Member& member : pool_) member.actor = TokenizerActor::spawn<Threading::own_thread>(network);
}

Tokenizers::~Tokenizers() {
  for (const Member& member : pool_) member.actor->quit();
}

void Tokenizers::find_text(const wire::Version& version, Callback<wire::TextPointer> done) {
  const std::string& hash = version.text;
  if (hash.empty()) return done(base_);
  if (const wire::TextPointer* text = texts_.use(hash)) return done(*text);
  if (!loading_.wait(hash, std::move(done))) return;
  network_.ask(wire::kHead,
               wire::ToStore(wire::OfferContent{version.adapter.fingerprint, /*text_only=*/true}), 5min,
               owner_, expecting<Ticket>([this, hash](Result<Ticket> ticket) {
                 ticket.ok() ? load(hash, ticket.value()) : loading_.finish(hash, ticket.failure());
               }));
}

void Tokenizers::prefetch(const wire::Version& version) {
  if (texts_.entries().size() + prefetching_ >= kPrefetchedTexts) return;
  ++prefetching_;
  find_text(version, [this](const auto&) { --prefetching_; });
}

void Tokenizers::load(const std::string& hash, const Ticket& ticket) {
  const auto receive = [this, ticket]() -> wire::TextPointer {
    if (ticket.bytes > kMaxTextTransferBytes) refuse("the adapter's text files are too large");
    std::string bytes(ticket.bytes, '\0');
    transfers_.fetch(ticket, std::as_writable_bytes(std::span(bytes)), wire::kHead);
    TextFiles files;
    for (client::File& file : wire::decode_files(bytes).files) files[file.name] = std::move(file.bytes);
    return std::make_shared<ModelText>(base_->overlaid_with(std::move(files)));
  };
  loaders_.post([this, hash, receive] {
    owner_->post([this, hash, text = attempt(receive)]() mutable {
      if (text.ok())
        texts_.put(hash, text.value(), std::max(text.value()->own_memory_bytes(), kKeptBytes / kKeptTexts));
      loading_.finish(hash, text);
    });
  });
}

template <class Job>
void Tokenizers::run(Job job, size_t bytes) {
  // An adapter's jobs share one lane, since any of them may be slow.
  const Lane lane{job.text.get(), job.text == base_ && bytes > kLongJobBytes};
  auto queue = std::ranges::find(queues_, lane, &Queue::lane);
  if (queue == queues_.end()) queue = queues_.insert(queue, {lane});
  if (queue->bytes > kMaxWaitingBytes)
    fail(ErrorKind::overloaded, "too many prompts wait for this model's tokenizer; try again later");
  auto start = [this, job = std::move(job)](Member& member) mutable {
    job.done = [this, &member, owner = owner_, done = std::move(job.done)](auto result) {
      owner->post([this, &member, done, result = std::move(result)]() mutable {
        member.busy_with.reset();
        start_jobs();
        done(std::move(result));
      });
    };
    member.actor->deliver({}, std::move(job));
  };
  queue->jobs.push_back({std::move(start), kBytesOfEmptyJob + bytes});
  queue->bytes += queue->jobs.back().bytes;
  start_jobs();
}

void Tokenizers::start_jobs() {
  for (Member& member : pool_) {
    if (member.busy_with) continue;
    const auto queue = std::ranges::find_if(queues_, [this](const Queue& waiting) {
      return waiting.lane == Lane{base_.get(), false} ||
             std::ranges::count(pool_, std::optional(waiting.lane), &Member::busy_with) <
                 std::ssize(pool_) - 1;
    });
    if (queue == queues_.end()) return;
    member.busy_with = queue->lane;
    queue->jobs.front().start(member);
    queue->bytes -= queue->jobs.front().bytes;
    queue->jobs.pop_front();
    if (queue->jobs.empty()) {
      queues_.erase(queue);
    } else {
      queues_.splice(queues_.end(), queues_, queue);
    }
  }
}

void Tokenizers::encode(wire::TextPointer text, client::Prompt prompt, bool with_pieces, int max_context,
                        Callback<client::Tokenized> done) {
  const size_t bytes = bytes_of(prompt);
  run(wire::Encode{std::move(text), std::move(prompt), with_pieces, max_context, std::move(done)}, bytes);
}

void Tokenizers::decode(wire::TextPointer text, std::vector<client::TokenId> tokens, bool skip_special,
                        Callback<std::string> done) {
  const size_t bytes = std::span(tokens).size_bytes();
  run(wire::Decode{std::move(text), std::move(tokens), skip_special, std::move(done)}, bytes);
}

}  // namespace troupe
