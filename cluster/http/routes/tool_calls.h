#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace troupe::http {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object's text
};

// Finds tool calls in an answer as it arrives. Qwen wraps each in <tool_call> tags; Llama 3 answers with
// nothing but JSON objects. What only looks like a call stays content.
class ToolCallParser {
 public:
  struct Output {
    std::string content;
    std::vector<ToolCall> calls;
  };

  // Holds back what may yet become a call, until `last`.
  Output feed(std::string_view text, bool last);

 private:
  enum class Form { unknown, bare_json, tagged };

  void choose_form(bool last);
  void read_tagged(Output& output, bool last);

  Form form_ = Form::unknown;
  bool called_ = false;
  std::string held_;
  size_t next_look_ = 0;  // the size that `held_` must reach first
};

}  // namespace troupe::http
