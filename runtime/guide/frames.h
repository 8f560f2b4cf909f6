#pragma once
// What a worker and its grammar processes say to each other. Both are the same program on the same machine.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace troupe {

struct Frame {
  enum class Kind : uint32_t {
    // To a vocabulary's process.
    vocabulary,  // the bytes are a packed vocabulary
    fork,        // comes with the new process's socket, and a `number` for it
    kill,        // the process of that `number`
    // To a grammar's process.
    grammar,
    advance,  // the bytes are words: the most to draft, `number` accepted tokens, and then a proposal
    forget,
    // From a grammar's process.
    hello,  // `number` is its id
    masks,  // rows as in answer_follower.h, for a draft of `number` tokens
    refusal,
  };

  Kind kind = Kind::hello;
  uint64_t answer = 0;
  uint64_t number = 0;
  std::string bytes;
};

inline constexpr size_t kFrameHeadBytes = 4 * sizeof(uint64_t);

std::string encode_frame(const Frame& frame);
// Removes the first one, if it is whole.
std::optional<Frame> take_frame(std::string& buffer);

// These block, and fail only if the peer is gone. A frame may bring a file descriptor along.
bool send_frame(int socket, const Frame& frame, int descriptor = -1);
std::optional<Frame> receive_frame(int socket, int* descriptor = nullptr);

}  // namespace troupe
