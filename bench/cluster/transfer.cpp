// The rate of whole fetches between two processes on this machine, from the ticket to the last byte, with a
// new connection each. Compare with: ucx_perftest -t ucp_am_bw -e -s BYTES

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "runtime/transfer/transfers.h"

using namespace troupe;

namespace {

constexpr size_t kBytes = 84 << 20;
constexpr int kRounds = 21;

struct PipedTicket {
  int port = 0;
  std::array<char, 16> secret{};
};

void serve(int asks, int tickets) {
  UcxTransfers transfers({});
  const std::vector<std::byte> pack(kBytes, std::byte{1});
  for (char ask = 0; read(asks, &ask, 1) == 1;) {
    const Ticket ticket = transfers.offer({pack, nullptr, /*carries_checksum=*/true});
    PipedTicket piped{ticket.port};
    std::ranges::copy(ticket.secret, piped.secret.begin());
    if (write(tickets, &piped, sizeof piped) < 0) return;
  }
}

bool measure(int asks, int tickets) {
  UcxTransfers transfers({});
  std::vector<std::byte> pack(kBytes);
  std::vector<double> rates;
  std::string transports;
  for (int round = 0; round < kRounds; ++round) {
    PipedTicket piped;
    if (write(asks, "?", 1) != 1 || read(tickets, &piped, sizeof piped) != sizeof piped) return false;
    pack.back() = {};
    const auto began = std::chrono::steady_clock::now();
    transports =
        transfers.fetch({"127.0.0.1", piped.port, {piped.secret.begin(), piped.secret.end()}, kBytes}, pack);
    rates.push_back(kBytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    if (pack.back() != std::byte{1}) return false;
  }
  std::ranges::sort(rates);
  fmt::print("{} bytes over {}: {:.2f} GB/s, the median of {}\n", kBytes, transports,
             rates[kRounds / 2] / 1e9, kRounds);
  return true;
}

}  // namespace

int main() {
  int asks[2], tickets[2];
  if (pipe(asks) != 0 || pipe(tickets) != 0) return 1;
  if (fork() == 0) {
    close(asks[1]);
    serve(asks[0], tickets[1]);
    return 0;
  }
  close(tickets[1]);
  const bool measured = measure(asks[1], tickets[0]);
  close(asks[1]);
  wait(nullptr);
  return measured ? 0 : 1;
}
