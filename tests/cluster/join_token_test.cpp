#include "cluster/keys/join_token.h"

#include <sys/socket.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <future>

#include "tests/support/files.h"

namespace troupe {
namespace {

// Returns the claim that the head saw and the line that it got, or nothing if either end refused.
std::string present(const JoinToken& token, const Authority& authority) {
  std::signal(SIGPIPE, SIG_IGN);
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  auto head = std::async(std::launch::async, [&] {
    const Descriptor socket(ends[0]);
    const JoinChannel channel(socket, authority);
    channel.send(channel.claim().text() + " " + channel.receive());
  });
  try {
    const Descriptor socket(ends[1]);
    const JoinChannel channel(socket, token);
    channel.send("hello\n");
    return channel.receive();
  } catch (const std::runtime_error&) {
    CHECK_THROWS(head.get());
    return {};
  }
}

TEST_CASE("a token opens a channel to its own cluster only, and its claim can't be changed") {
  const test::TempFolder keys;
  const auto authority = [&](const std::string& name) {
    return Authority(keys.path() / (name + ".pem"), keys.path() / (name + ".key"));
  };
  JoinToken token =
      JoinToken::parse(JoinToken::mint(authority("ours"), {"::1", 9}, std::chrono::seconds(60), true).text());
  CHECK(token.address.text() == "[::1]:9");
  CHECK(token.claim.standby);
  CHECK(present(token, authority("ours")) == token.claim.text() + " hello\n");
  CHECK(present(token, authority("theirs")).empty());
  ++token.claim.expires;
  CHECK(present(token, authority("ours")).empty());

  for (const char* text : {"", "abc", "../x-1-0.ab@host:1", "ab-1-0.@host:1"}) {
    CHECK_THROWS_WITH(JoinToken::parse(text), Catch::Contains("not a join token"));
  }
}

}  // namespace
}  // namespace troupe
