#pragma once

#include <map>

#include "runtime/text/jinja/template.h"
#include "runtime/text/model_text.h"

namespace troupe {

// Does what transformers' apply_chat_template does around the Jinja template.
class ChatTemplate {
 public:
  // Takes TextConfig::chat_templates and TextConfig::named_tokens.
  ChatTemplate(const std::map<std::string, std::string>& sources,
               std::map<std::string, std::string> named_tokens);

  std::string render(const Chat& chat) const;
  // What the template writes after an assistant's answer. Empty if it rejects a plain conversation.
  std::string text_after_answer() const;

 private:
  std::map<std::string, jinja::Template> templates_;
  std::map<std::string, std::string> named_tokens_;
};

}  // namespace troupe
