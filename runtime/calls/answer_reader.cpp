#include "runtime/calls/answer_reader.h"

#include <utility>

namespace troupe {
namespace {

using Part = AnswerPart::Kind;

constexpr size_t kMaxHeaderBytes = 2048;

// Whether the text begins with the mark, or may yet.
bool may_begin_with(const Scanner& text, std::string_view mark) {
  Scanner attempt = text;
  return attempt.take(mark) || attempt.starved();
}

}  // namespace

AnswerReader::AnswerReader(Options options) : options_(std::move(options)) {
  if (options_.thinking && !options_.open_thinking.empty()) begin_thinking(options_.open_thinking);
}

std::vector<AnswerPart> AnswerReader::feed(std::string_view text, bool last) {
  if (!options_.thinking && !options_.calls) {
    add(Part::content, text);
    return std::exchange(parts_, {});
  }
  held_ += text;
  if (!last && held_.size() < next_look_) return {};
  Scanner scanner(held_, last);
  while (!scanner.rest().empty() && step(scanner)) scanner = Scanner(scanner.rest(), last);
  held_.erase(0, held_.size() - scanner.rest().size());
  if (last && !after_call_) add(Part::content, std::exchange(blanks_, {}));
  // Each look reads all that is held, so looking at every token of a long call would take quadratic time.
  next_look_ = held_.size() < 1024 ? 0 : held_.size() + held_.size() / 64;
  return std::exchange(parts_, {});
}

// False if it must wait for more.
bool AnswerReader::step(Scanner& text) {
  if (state_ == State::start) return read_start(text);
  if (state_ == State::thinking) return read_thinking(text);
  if (state_ == State::content) return read_content(text);
  Scanner attempt = text;
  if (attempt.take("\n")) attempt.take("\n");
  if (attempt.starved()) return false;
  text = attempt;
  state_ = State::start;
  has_thought_ = true;
  return true;
}

bool AnswerReader::read_start(Scanner& text) {
  for (const ThinkingForm& form : kThinkingForms) {
    if (!options_.thinking || has_thought_ || &form == harmony::kThinking) continue;
    Scanner attempt = text;
    if (attempt.take_loosely(form.open)) {
      text = attempt;
      begin_thinking(form.close);
      return true;
    }
    if (attempt.starved()) return false;
  }
  Scanner attempt = text;
  if (!may_begin_with(text, harmony::kRecipient)) attempt.skip_any();
  const Found found = attempt.peek() || attempt.starved() ? read_mark(attempt, true) : Found::nothing;
  if (found == Found::too_early) return false;
  if (found == Found::done) text = attempt;
  if (state_ == State::start) state_ = State::content;
  return true;
}

void AnswerReader::begin_thinking(std::string_view close) {
  state_ = State::thinking;
  thinking_close_ = close;
  amid_thoughts_ = false;
}

bool AnswerReader::read_thinking(Scanner& text) {
  if (!amid_thoughts_) text.skip_any("\n");
  Scanner attempt = text;
  std::string_view thoughts = attempt.until(thinking_close_);
  thoughts = thoughts.substr(0, thoughts.find_last_not_of('\n') + 1);
  add(Part::thinking, thoughts);
  amid_thoughts_ |= !thoughts.empty();
  if (attempt.starved()) {
    text.skip(thoughts.size());
    return false;
  }
  attempt.take(thinking_close_);
  text = attempt;
  state_ = State::after_thinking;
  return true;
}

bool AnswerReader::read_content(Scanner& text) {
  const bool takes_marks = !options_.calls_lead || !has_content_;
  const Found found = takes_marks ? read_mark(text, false) : Found::nothing;
  if (found != Found::nothing) return found == Found::done;
  const std::string_view plain = text.rest().substr(0, text.rest().find_first_of("<[", 1));
  text.skip(plain.size());
  const size_t solid = options_.calls ? plain.find_last_not_of(kBlanks) + 1 : plain.size();
  if (solid > 0) add_content(plain.substr(0, solid));
  blanks_ += plain.substr(solid);
  return true;
}

AnswerReader::Found AnswerReader::read_mark(Scanner& text, bool at_start) {
  if (text.starved()) return Found::too_early;
  const bool may_have_headers = !options_.only_form || options_.only_form == harmony::kCalls;
  if (may_have_headers &&
      (may_begin_with(text, harmony::kChannel) || (at_start && may_begin_with(text, harmony::kRecipient)) ||
       (has_headers_ && may_begin_with(text, harmony::kNextMessage)))) {
    if (const Found found = read_header(text); found != Found::nothing) return found;
  }
  if (Scanner attempt = text;
      has_headers_ && (attempt.take(harmony::kThinking->close) || attempt.starved())) {
    if (attempt.starved()) return Found::too_early;
    text = attempt;
    return Found::done;
  }
  for (const CallForm& form : kCallForms) {
    if (!options_.calls || &form == harmony::kCalls || (options_.only_form && options_.only_form != &form))
      continue;
    if (form.trigger.empty() ? !at_start : !may_begin_with(text, form.trigger)) continue;
    if (const Found found = read_calls(form, text); found != Found::nothing) return found;
  }
  return Found::nothing;
}

AnswerReader::Found AnswerReader::read_header(Scanner& text) {
  const bool cut = text.rest().size() > kMaxHeaderBytes;
  Scanner attempt(text.rest().substr(0, kMaxHeaderBytes), text.complete() || cut);
  const std::string_view header = attempt.until(harmony::kBody);
  if (!attempt.take(harmony::kBody)) return attempt.starved() ? Found::too_early : Found::nothing;
  has_headers_ = true;
  if (header.find(harmony::kRecipient) != std::string_view::npos)
    return options_.calls ? read_calls(*harmony::kCalls, text) : Found::nothing;
  if (header.find("analysis") != std::string_view::npos) begin_thinking(harmony::kThinking->close);
  text.skip(header.size() + harmony::kBody.size());
  return Found::done;
}

AnswerReader::Found AnswerReader::read_calls(const CallForm& form, Scanner& text) {
  Scanner attempt = text;
  std::vector<ToolCall> calls;
  const bool valid = parse_calls(form, attempt, options_.text_parameters, calls);
  // With no mark, it may be an answer in JSON that happens to have a name.
  const bool doubtful = form.trigger.empty() && !calls.empty() && !options_.is_tool(calls[0].name);
  if (doubtful && options_.calls_lead) return Found::nothing;
  if (!valid && (calls.empty() || !options_.streams || doubtful)) {
    if (attempt.starved()) return Found::too_early;
    // What was read in vain is not read again, which would take quadratic time.
    const std::string_view read = text.rest().substr(0, text.rest().size() - attempt.rest().size());
    if (read.size() < kMaxHeaderBytes || form.trigger.empty()) return Found::nothing;
    add_content(read);
    text = attempt;
    return Found::done;
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    if (i == sent_.size()) {
      sent_.push_back(0);
      add(Part::call, calls[i].name);
    }
    add(Part::arguments, calls[i].arguments.substr(std::exchange(sent_[i], calls[i].arguments.size())));
  }
  blanks_.clear();
  after_call_ = true;
  if (!valid && attempt.starved()) return Found::too_early;
  sent_.clear();
  text = attempt;
  return Found::done;
}

void AnswerReader::add_content(std::string_view text) {
  add(Part::content, std::exchange(blanks_, {}));
  add(Part::content, text);
  has_content_ = true;
  after_call_ = false;
}

void AnswerReader::add(Part kind, std::string_view text) {
  if (text.empty() && kind != Part::call) return;
  if (parts_.empty() || parts_.back().kind != kind || kind == Part::call) parts_.push_back({kind});
  parts_.back().text += text;
}

}  // namespace troupe
