#pragma once

#include "runtime/calls/call_parser.h"

namespace troupe {

struct AnswerPart {
  enum class Kind {
    thinking,
    content,
    call,       // begins one, and has its name
    arguments,  // of the last call
  };
  Kind kind;
  std::string text;
  bool operator==(const AnswerPart&) const = default;
};

// Tells an answer's thinking, content and tool calls apart as it arrives, in any of the forms.
class AnswerReader {
 public:
  struct Options {
    bool thinking = false;
    std::string open_thinking;  // if the prompt has begun the thinking: the mark that ends it
    bool calls = false;
    const CallForm* only_form = nullptr;  // set if a grammar checks the calls, which it does in one form
    // Calls count only before any content, because that is JSON, whose strings may hold anything.
    bool calls_lead = false;
    std::function<bool(const std::string& name)> is_tool;
    FindTextParameters text_parameters;
    // A call is given out as it comes, and can't be taken back. Otherwise a broken one stays content.
    bool streams = false;
  };

  explicit AnswerReader(Options options);

  // Holds back what may yet become a mark, until `last`.
  std::vector<AnswerPart> feed(std::string_view text, bool last);
  bool is_thinking() const { return state_ == State::thinking; }

 private:
  enum class State { start, thinking, after_thinking, content };
  enum class Found { nothing, too_early, done };

  bool step(Scanner& text);
  bool read_start(Scanner& text);
  bool read_thinking(Scanner& text);
  bool read_content(Scanner& text);
  Found read_mark(Scanner& text, bool at_start);
  Found read_header(Scanner& text);
  Found read_calls(const CallForm& form, Scanner& text);
  void begin_thinking(std::string_view close);
  void add_content(std::string_view text);
  void add(AnswerPart::Kind kind, std::string_view text);

  Options options_;
  State state_ = State::start;
  std::string thinking_close_;
  bool has_thought_ = false;
  bool amid_thoughts_ = false;  // something of the present thinking has been given out
  bool has_headers_ = false;
  bool after_call_ = false;
  bool has_content_ = false;
  std::string blanks_;  // at the end of the content so far, which a call would drop
  std::string held_;
  size_t next_look_ = 0;      // the size that `held_` must reach before it is read again
  std::vector<size_t> sent_;  // for each call in `held_`, the bytes of its arguments already given out
  std::vector<AnswerPart> parts_;
};

}  // namespace troupe
