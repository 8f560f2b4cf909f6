#pragma once

// An input is "METHOD TARGET", lines of "header: value", an empty line and the body. These headers direct the
// stand-ins: x-answer, x-fail-at and x-replaced the cluster; x-leave-at and x-slow the client.

#include <string>
#include <vector>

namespace troupe::fuzz {

std::vector<std::string> openai_seeds();
// OpenAI's Responses and Anthropic's Messages.
std::vector<std::string> agent_seeds();
// With Troupe's own routes, which also change adapters and tell of the cluster.
std::vector<std::string> vllm_seeds();
std::vector<std::string> lorax_seeds();
std::vector<std::string> triton_seeds();

}  // namespace troupe::fuzz
