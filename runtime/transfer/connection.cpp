#include "runtime/transfer/connection.h"

#include <cstring>
#include <numeric>
#include <utility>

namespace troupe {
namespace {

void on_done(void* request, ucs_status_t status, void* self) {
  auto& connection = *static_cast<Connection*>(self);
  --connection.operations;
  if (status != UCS_OK) connection.end(ucs_status_string(status));
  if (request) ucp_request_free(request);
}

void on_received(void* request, ucs_status_t status, void* self) {
  on_done(request, status, self);
  auto& connection = *static_cast<Connection*>(self);
  if (++connection.pieces_received == connection.fetch->into.pieces.size()) connection.end("");
}

ucp_request_param_t parameters_for(Connection& connection, uint32_t flags) {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
          .flags = flags,
          .cb = {.send = on_done},
          .user_data = &connection};
}

// An operation that UCX completes at once gets no callback.
void track(Connection& connection, ucs_status_ptr_t request, ucp_send_nbx_callback_t complete) {
  ++connection.operations;
  if (!UCS_PTR_IS_PTR(request)) complete(nullptr, UCS_PTR_STATUS(request), &connection);
}

void send_message(Connection& connection, MessageId id, std::span<const std::byte> header,
                  std::span<const std::byte> data, uint32_t flags) {
  const ucp_request_param_t with = parameters_for(connection, flags | UCP_AM_SEND_FLAG_REPLY);
  track(
      connection,
      ucp_am_send_nbx(connection.endpoint, id, header.data(), header.size(), data.data(), data.size(), &with),
      on_done);
}

// Empty unless the header names a piece that is still awaited.
Scatter::Piece take_piece(std::optional<Fetch>& fetch, std::span<const std::byte> header) {
  uint32_t number = 0;
  if (!fetch || header.size() != sizeof number) return {};
  std::memcpy(&number, header.data(), sizeof number);
  return number < fetch->into.pieces.size() ? std::exchange(fetch->into.pieces[number], {})
                                            : Scatter::Piece{};
}

}  // namespace

void Connection::open(UcxWorker& worker, const ucp_ep_params_t& with) {
  const auto on_failure = [](void* self, ucp_ep_h, ucs_status_t status) {
    static_cast<Connection*>(self)->end(ucs_status_string(status));
  };
  endpoint = worker.open(with, {on_failure, this});
}

void Connection::end(std::string cause) {
  if (!std::exchange(over, true)) error = std::move(cause);
}

void Connection::close() {
  const ucp_request_param_t with = parameters_for(*this, UCP_EP_CLOSE_FLAG_FORCE);
  track(*this, ucp_ep_close_nbx(std::exchange(endpoint, nullptr), &with), on_done);
}

void Connection::ask() {
  send_message(*this, kAsk, {}, std::as_bytes(std::span(fetch->ask)), UCP_AM_SEND_FLAG_EAGER);
}

void Connection::deliver(const std::vector<std::span<const std::byte>>& pieces) {
  if (pieces.empty()) end("the pieces are larger than the payload");
  piece_numbers.resize(pieces.size());
  std::iota(piece_numbers.begin(), piece_numbers.end(), 0);
  for (const uint32_t& number : piece_numbers) {
    if (over) return;
    send_message(*this, kDeliver, std::as_bytes(std::span(&number, 1)), pieces[number],
                 UCP_AM_SEND_FLAG_RNDV);
  }
}

ucs_status_t Connection::receive(UcxWorker& worker, const ActiveMessage& delivery) {
  const auto [bytes, on_gpu] = take_piece(fetch, delivery.header);
  if (!delivery.rendezvous || bytes.empty() || delivery.data.size() != bytes.size()) {
    end("it sent something other than the ticket's payload");
    return UCS_OK;
  }
  if (transports.empty()) transports = transports_of(endpoint);
  ucp_request_param_t with = parameters_for(*this, 0);
  with.cb.recv_am = [](void* request, ucs_status_t status, size_t, void* self) {
    on_received(request, status, self);
  };
  if (on_gpu) {
    // UCX may not have seen what the CUDA module's static runtime allocated.
    with.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    with.memory_type = UCS_MEMORY_TYPE_CUDA;
  }
  track(*this, ucp_am_recv_data_nbx(worker.get(), delivery.data.data(), bytes.data(), bytes.size(), &with),
        on_received);
  return UCS_INPROGRESS;
}

}  // namespace troupe
