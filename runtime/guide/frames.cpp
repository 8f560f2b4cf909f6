#include "runtime/guide/frames.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

namespace troupe {
namespace {

using FrameHead = std::array<uint64_t, 4>;  // the last is the count of bytes

struct Envelope {
  Envelope(char* bytes, size_t size) : data{bytes, size} {}
  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

bool receive_all(int socket, char* bytes, size_t size, int* descriptor) {
  while (size > 0) {
    Envelope envelope(bytes, size);
    const ssize_t got = recvmsg(socket, &envelope.message, 0);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return false;
    if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message); header && descriptor)
      std::memcpy(descriptor, CMSG_DATA(header), sizeof(int));
    bytes += got;
    size -= got;
  }
  return true;
}

}  // namespace

std::string encode_frame(const Frame& frame) {
  const FrameHead head{static_cast<uint64_t>(frame.kind), frame.answer, frame.number, frame.bytes.size()};
  return std::string(reinterpret_cast<const char*>(head.data()), kFrameHeadBytes) + frame.bytes;
}

std::optional<Frame> take_frame(std::string& buffer) {
  FrameHead head;
  if (buffer.size() < kFrameHeadBytes) return std::nullopt;
  std::memcpy(head.data(), buffer.data(), kFrameHeadBytes);
  if (buffer.size() - kFrameHeadBytes < head[3]) return std::nullopt;
  Frame frame{static_cast<Frame::Kind>(head[0]), head[1], head[2], buffer.substr(kFrameHeadBytes, head[3])};
  buffer.erase(0, kFrameHeadBytes + head[3]);
  return frame;
}

bool send_frame(int socket, const Frame& frame, int descriptor) {
  std::string bytes = encode_frame(frame);
  for (size_t sent = 0; sent < bytes.size();) {
    Envelope envelope(bytes.data() + sent, bytes.size() - sent);
    if (descriptor >= 0 && sent == 0) {
      cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
      *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
      std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
    } else {
      envelope.message.msg_controllen = 0;
    }
    const ssize_t count = sendmsg(socket, &envelope.message, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    sent += std::max<ssize_t>(count, 0);
  }
  return true;
}

std::optional<Frame> receive_frame(int socket, int* descriptor) {
  FrameHead head;
  if (!receive_all(socket, reinterpret_cast<char*>(head.data()), kFrameHeadBytes, descriptor))
    return std::nullopt;
  Frame frame{static_cast<Frame::Kind>(head[0]), head[1], head[2], std::string(head[3], '\0')};
  if (!receive_all(socket, frame.bytes.data(), frame.bytes.size(), nullptr)) return std::nullopt;
  return frame;
}

}  // namespace troupe
