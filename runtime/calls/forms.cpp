#include "runtime/calls/forms.h"

#include <algorithm>

namespace troupe {
namespace {

constexpr std::string_view kCallMarkers[] = {"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]",
                                             "[ARGS]",      "<|tool_call>", "<tool_call|>", kGemmaQuote};
constexpr std::string_view kThinkingMarkers[] = {"<think>",  "</think>",   "[THINK]",
                                                 "[/THINK]", "<|channel>", "<channel|>"};
constexpr std::string_view kHarmonyMarkers[] = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>",
                                                "<|end|>"};

}  // namespace

const CallForm* find_call_form(std::string_view name) {
  const auto* form = std::ranges::find(kCallForms, name, &CallForm::name);
  return form == std::end(kCallForms) ? nullptr : form;
}

bool marks_calls(std::string_view token) {
  return std::ranges::count(kCallMarkers, token) + std::ranges::count(kHarmonyMarkers, token) > 0;
}

bool marks_thinking(std::string_view token) {
  return std::ranges::count(kThinkingMarkers, token) + std::ranges::count(kHarmonyMarkers, token) > 0;
}

}  // namespace troupe
