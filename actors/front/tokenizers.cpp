#include "actors/front/tokenizers.h"

#include "actors/front/transcript.h"
#include "actors/protocol/codec.h"

namespace troupe {
namespace {

constexpr size_t kMaxTextTransferBytes = 256 << 20;

std::vector<client::TokenId> tokens_of(const ModelText& text, const client::Prompt& prompt) {
  if (!prompt.token_ids.empty()) return prompt.token_ids;
  try {
    if (!prompt.chat) return text.encode(prompt.text, prompt.add_special_tokens.value_or(true));
    const client::Chat& chat = *prompt.chat;
    const std::string rendered = text.render_chat({chat.messages, chat.tools, chat.template_kwargs,
                                                   chat.add_generation_prompt, chat.continue_final_message});
    return text.encode(rendered, prompt.add_special_tokens.value_or(false));
  } catch (const Error& error) {
    if (!error.field().empty()) throw;
    throw Error(error.kind(), error.what(), prompt.chat ? "messages" : "prompt");
  }
}

class TokenizerActor final : public Actor<TokenizerActor, wire::TokenizerMessage> {
 public:
  explicit TokenizerActor(Network& network) : Actor(network) {}

  void on(const Sender&, const wire::Encode& job) {
    job.done(attempt([&] {
      client::Tokenized result{tokens_of(*job.text, job.prompt)};
      auto& ids = result.token_ids;
      const int keep = job.prompt.truncate;
      if (keep > 0 && std::ssize(ids) > keep) ids.erase(ids.begin(), ids.end() - keep);
      for (size_t i = 0; job.with_pieces && i < ids.size(); ++i)
        result.pieces.push_back(describe_token(*job.text, ids[i]));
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
  if (texts_.used() < kKeptTexts / 8) find_text(version, [](const auto&) {});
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
      if (text.ok()) texts_.put(hash, text.value());
      loading_.finish(hash, text);
    });
  });
}

template <class Job>
void Tokenizers::run(Job job) {
  Member& member = *std::ranges::min_element(pool_, {}, &Member::jobs);
  ++member.jobs;
  job.done = [&member, owner = owner_, done = std::move(job.done)](auto result) {
    owner->post([&member, done, result = std::move(result)]() mutable {
      --member.jobs;
      done(std::move(result));
    });
  };
  member.actor->deliver({}, std::move(job));
}

void Tokenizers::encode(wire::TextPointer text, client::Prompt prompt, bool with_pieces,
                        Callback<client::Tokenized> done) {
  run(wire::Encode{std::move(text), std::move(prompt), with_pieces, std::move(done)});
}

void Tokenizers::decode(wire::TextPointer text, std::vector<client::TokenId> tokens, bool skip_special,
                        Callback<std::string> done) {
  run(wire::Decode{std::move(text), std::move(tokens), skip_special, std::move(done)});
}

}  // namespace troupe
