#include "cluster/http/routes/block_writer.h"

namespace troupe::http {

BlockWriter::BlockWriter(const Call& call, const client::Request& request, bool streams,
                         const char* call_prefix)
    : model_(request.model.name.empty() ? call.services->base : request.model.name),
      id_(call.id()),
      answers_(call, request, streams),
      streams_(streams),
      call_prefix_(call_prefix) {}

void BlockWriter::stream(Call& call, const Choice& choice, const client::Update& update) {
  if (update.tokens.empty() && !update.finish) return;
  if (!std::exchange(begun_, true)) begin(call, choice);
  add(call, choice, update.tokens, update.finish.has_value());
}

void BlockWriter::finish(Call& call, const std::vector<Choice>& choices) {
  const Choice& choice = choices[0];
  if (!streams_) add(call, choice, choice.tokens, true);
  cut_ = was_cut(choice.finish);
  if (!streams_) return call.reply(whole(choice));
  if (!blocks_.empty()) close_block(call, blocks_.back());
  end(call, choice);
  call.end_events();
}

void BlockWriter::add(Call& call, const Choice& choice, const std::vector<client::Token>& tokens, bool last) {
  using Kind = AnswerPart::Kind;
  for (const AnswerPart& part : answers_.read(choice, tokens, last)) {
    const bool is_call = part.kind == Kind::call;
    if (blocks_.empty() || is_call || (part.kind != Kind::arguments && part.kind != blocks_.back().kind)) {
      if (streams_ && !blocks_.empty()) close_block(call, blocks_.back());
      blocks_.push_back({part.kind, "", is_call ? part.text : "",
                         is_call ? answers_.call_id(choice, calls_++, call_prefix_) : ""});
      if (streams_) open_block(call, blocks_.back());
    }
    if (is_call) continue;
    blocks_.back().text += part.text;
    if (streams_) extend_block(call, blocks_.back(), part.text);
  }
}

}  // namespace troupe::http
