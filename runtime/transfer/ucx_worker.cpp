#include "runtime/transfer/ucx_worker.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <openssl/rand.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <ucs/async/async_fwd.h>
#include <ucs/debug/log_def.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <latch>
#include <mutex>
#include <set>
#include <utility>

#include "runtime/common/error.h"

namespace troupe {
namespace {

bool is_on(const ifaddrs& interface, const SocketAddress& address) {
  if (!interface.ifa_addr || interface.ifa_addr->sa_family != address.storage.ss_family) return false;
  if (address.storage.ss_family == AF_INET6) {
    return IN6_ARE_ADDR_EQUAL(&reinterpret_cast<const sockaddr_in6*>(interface.ifa_addr)->sin6_addr,
                              &reinterpret_cast<const sockaddr_in6*>(&address.storage)->sin6_addr);
  }
  const auto number = [](const void* ipv4) {
    return ntohl(static_cast<const sockaddr_in*>(ipv4)->sin_addr.s_addr);
  };
  const auto loopback = [](uint32_t ipv4) { return ipv4 >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET; };
  const uint32_t ours = number(&address.storage), its = number(interface.ifa_addr);
  return ours == its || (loopback(ours) && loopback(its));
}

// The address's interface and every RDMA port. Left alone, UCX would listen on all interfaces.
std::string devices_for(const SocketAddress& address) {
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) fail(ErrorKind::unavailable, "can't list the network interfaces");
  std::string devices;
  for (const ifaddrs* each = interfaces; each && devices.empty(); each = each->ifa_next) {
    if (is_on(*each, address)) devices = each->ifa_name;
  }
  freeifaddrs(interfaces);
  if (devices.empty()) refuse("the node's host is not the address of any of this machine's interfaces");

  namespace fs = std::filesystem;
  std::error_code none_there;
  for (const auto& device : fs::directory_iterator("/sys/class/infiniband", none_there)) {
    for (const auto& port : fs::directory_iterator(device.path() / "ports", none_there)) {
      devices += fmt::format(",{}:{}", device.path().filename().string(), port.path().filename().string());
    }
  }
  return devices;
}

// Left alone, UCX logs to stdout, which is for results.
ucs_log_func_rc_t log_through_spdlog(const char*, unsigned, const char*, ucs_log_level_t level,
                                     const ucs_log_component_config_t*, const char* format,
                                     va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 1024> line{};
  std::vsnprintf(line.data(), line.size(), format, arguments);
  spdlog::log(level <= UCS_LOG_LEVEL_WARN ? spdlog::level::warn : spdlog::level::info, "UCX: {}",
              line.data());
  return UCS_LOG_FUNC_RC_STOP;
}

// Stops UCX's thread for setting up connections while it lives, by making that thread wait in our handler.
class PausedEventThread {
 public:
  PausedEventThread() {
    const auto pause = [](int event, ucs_event_set_types_t, void* self) {
      eventfd_t count = 0;
      if (eventfd_read(event, &count) != 0) return;
      auto& owner = *static_cast<PausedEventThread*>(self);
      owner.paused_.count_down();
      owner.resumed_.wait();
      owner.left_.count_down();
    };
    registered_ =
        event_ >= 0 && ucs_async_set_event_handler(UCS_ASYNC_MODE_THREAD, event_, UCS_EVENT_SET_EVREAD, pause,
                                                   this, nullptr) == UCS_OK;
    if (registered_) paused_.wait();
  }

  ~PausedEventThread() {
    resumed_.count_down();
    if (registered_) {
      left_.wait();  // UCX waits for the handler too, but where ThreadSanitizer can't see it
      ucs_async_remove_handler(event_, /*sync=*/1);
    }
    close(event_);
  }

 private:
  const int event_ = eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK);
  bool registered_ = false;
  std::latch paused_{1}, resumed_{1}, left_{1};
};

}  // namespace

SocketAddress::SocketAddress(const std::string& host, int port) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    fail(ErrorKind::unavailable, "can't resolve {}: {}", host, gai_strerror(error));
  }
  // Every node must pick the same one of a name's addresses.
  const addrinfo* chosen = found;
  while (chosen && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (!chosen) chosen = found;
  length = chosen->ai_addrlen;
  std::memcpy(&storage, chosen->ai_addr, length);
  freeaddrinfo(found);
}

void check_ucx(ucs_status_t status, const std::string& what) {
  if (status != UCS_OK) fail(ErrorKind::unavailable, "{}: {}", what, ucs_status_string(status));
}

std::string transports_of(ucp_ep_h endpoint) {
  // UCX 1.13 tells this only in its description of an endpoint, as "lane[1]:  2:tcp/lo.0 md[1] ...".
  std::array<char, 8192> description{};
  FILE* stream = fmemopen(description.data(), description.size() - 1, "w");
  if (!stream) return "unknown";
  ucp_ep_print_info(endpoint, stream);
  std::fclose(stream);

  std::set<std::string> names;
  for (const char* lane = description.data(); (lane = std::strstr(lane, "lane[")); ++lane) {
    std::array<char, 32> name{};
    if (std::sscanf(lane, "lane[%*d]: %*d:%31[^/]", name.data()) == 1) names.insert(name.data());
  }
  std::string joined;
  for (const std::string& name : names) joined += (joined.empty() ? "" : "+") + name;
  return joined.empty() ? "unknown" : joined;
}

std::string new_secret() {
  std::string secret(kSecretBytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(secret.data()), kSecretBytes) != 1) {
    fail(ErrorKind::internal, "no random numbers for a ticket");
  }
  return secret;
}

UcxWorker::UcxWorker(const SocketAddress& own, bool unbuffered) {
  static std::once_flag once;
  std::call_once(once, ucs_log_push_handler, log_through_spdlog);

  ucp_config_t* read = nullptr;
  check_ucx(ucp_config_read(nullptr, nullptr, &read), "can't read UCX's settings");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(read, ucp_config_release);
  // The operator's own UCX_ variables come first.
  const auto set_default = [&](const std::string& variable, const char* name, const std::string& value) {
    if (std::getenv(variable.c_str())) return;
    check_ucx(ucp_config_modify(config.get(), name, value.c_str()), "can't set " + variable);
  };
  set_default("UCX_NET_DEVICES", "NET_DEVICES", devices_for(own));
  set_default("UCX_TCP_TX_SEG_SIZE", "TX_SEG_SIZE", "256k");
  set_default("UCX_TCP_RX_SEG_SIZE", "RX_SEG_SIZE", "256k");
  set_default("UCX_TCP_CM_REUSEADDR", "CM_REUSEADDR", "y");
  if (unbuffered)
    check_ucx(ucp_config_modify(config.get(), "ZCOPY_THRESH", "1"), "can't set UCX_ZCOPY_THRESH");

  // Without UCP_FEATURE_RMA, which over TCP would let a peer read any address.
  const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  check_ucx(ucp_init(&features, config.get(), &context), "can't start UCX");
  context_.reset(context);

  const ucp_worker_params_t threads{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                    .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  check_ucx(ucp_worker_create(context, &threads, &worker), "can't start UCX");
  worker_.reset(worker);
  check_ucx(ucp_worker_get_efd(worker, &events_), "can't wait for UCX");
}

void UcxWorker::on_message(unsigned id, void* argument, ucp_am_recv_callback_t callback) {
  const ucp_am_handler_param_t handler{.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                     UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                     UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                       .id = id,
                                       .cb = callback,
                                       .arg = argument};
  check_ucx(ucp_worker_set_am_recv_handler(get(), &handler), "can't start UCX");
}

int UcxWorker::listen(const SocketAddress& address, ucp_listener_conn_handler_t accept,
                      const std::string& what) {
  const ucp_listener_params_t with{
      .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
      .sockaddr = address.for_ucx(),
      .conn_handler = accept};

  const ucs_status_t status = ucp_listener_create(get(), &with, &listener_);
  if (status == UCS_ERR_BUSY) fail(ErrorKind::unavailable, "{}: the port is in use", what);
  check_ucx(status, what);
  ucp_listener_attr_t bound{.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
  check_ucx(ucp_listener_query(listener_, &bound), what);
  return ntohs(reinterpret_cast<const sockaddr_in&>(bound.sockaddr).sin_port);  // IPv6's is at the same place
}

void UcxWorker::stop() {
  if (!listener_) return worker_.reset();
  // Half-made connections still refer to the listener after UCX has freed it, until the worker ends too. If
  // UCX's event thread read a request in between, the process would crash.
  const PausedEventThread paused;
  ucp_listener_destroy(std::exchange(listener_, nullptr));
  worker_.reset();
}

ucp_ep_h UcxWorker::open(ucp_ep_params_t with, ucp_err_handler_t on_failure) {
  // In any other mode a dead peer hangs or aborts this process.
  with.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  with.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  with.err_handler = on_failure;
  ucp_ep_h endpoint = nullptr;
  const ucs_status_t status = ucp_ep_create(get(), &with, &endpoint);
  if (status == UCS_OK) return endpoint;
  on_failure.cb(on_failure.arg, nullptr, status);
  return nullptr;
}

bool UcxWorker::reaches_gpu_memory() const {
  ucp_context_attr_t built{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  check_ucx(ucp_context_query(context_.get(), &built), "can't ask UCX for its kinds of memory");
  return (built.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)) != 0;
}

void UcxWorker::wait(int milliseconds) {
  if (ucp_worker_arm(get()) != UCS_OK) return;
  pollfd events{.fd = events_, .events = POLLIN};
  poll(&events, 1, milliseconds);
}

}  // namespace troupe
