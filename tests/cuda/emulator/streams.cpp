// Streams, events and graphs. Work runs as late as CUDA allows: only when the host waits for it, and then
// what it awaits from other streams before what precedes it in its own. So a missing wait, or a buffer that
// the host reuses too early, gives a wrong answer every time.

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

struct Node;
using Nodes = std::vector<std::shared_ptr<Node>>;

struct Node {
  std::function<void()> work;
  Nodes after;
  bool recorded = false;
  bool done = false;
  bool running = false;  // another thread may wait for it while it stalls
};

struct EmulatedGraph {
  Nodes all;
  Nodes last;
};

struct EmulatedStream {
  Nodes last;
  Nodes last_before_capture;
  EmulatedGraph* capture = nullptr;
  int user = 0;
};

struct EmulatedEvent {
  using Time = std::optional<std::chrono::steady_clock::time_point>;
  bool timed = false;
  Nodes last;
  EmulatedGraph* capture = nullptr;
  std::shared_ptr<Time> time = std::make_shared<Time>();
  bool asked = false;
};

namespace {

std::mutex stream_mutex;
std::set<EmulatedStream*> live_streams;
int launched_graphs = 0;
std::atomic<int> threads = 0;
thread_local const int thread_number = ++threads;  // the system gives an ended thread's id to a new one
thread_local bool thread_captures = false;
thread_local bool thread_queries = false;

struct Stalled {};

void run(Nodes nodes);

void run(Node& node) {
  if (!node.done) run(node.after);
  const std::atomic_ref<bool> running(node.running);
  while (running) troupe::emulator::stall_until([&] { return !running; });
  if (node.done) return;
  running = true;
  const std::shared_ptr<void> stop_running(nullptr, [&](void*) { running = false; });
  node.work();
  node.done = true;
  if (!node.recorded) node.after.clear();
}

// A copy, since another thread may change the list during a stall.
void run(Nodes nodes) {
  for (; !nodes.empty(); nodes.pop_back()) run(*nodes.back());
}

void append(EmulatedStream& stream, std::function<void()> work) {
  stream.user = thread_number;
  stream.last = {std::make_shared<Node>(Node{std::move(work), stream.last, stream.capture != nullptr})};
  if (stream.capture != nullptr) stream.capture->all.push_back(stream.last[0]);
}

void join_capture(EmulatedStream& stream, EmulatedGraph* capture) {
  stream.last_before_capture = std::exchange(stream.last, {});
  stream.capture = capture;
}

void reach(const Nodes& nodes, std::set<Node*>& reached) {
  for (const auto& node : nodes) {
    if (reached.insert(node.get()).second) reach(node->after, reached);
  }
}

cudaError_t wait_on_host(const Nodes& nodes, const EmulatedGraph* capture) {
  if (capture != nullptr || thread_captures) return cudaErrorStreamCaptureUnsupported;
  run(nodes);
  return troupe::emulator::sticky_error();
}

}  // namespace

cudaError_t troupe::emulator::enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::lock_guard lock(stream_mutex);
  if (!live_streams.contains(stream)) return cudaErrorInvalidValue;
  append(*stream, std::move(work));
  return cudaSuccess;
}

void troupe::emulator::stall_until(const std::function<bool()>& ready) {
  stream_mutex.unlock();
  const std::unique_ptr<std::mutex, void (*)(std::mutex*)> lock_again(
      &stream_mutex, [](std::mutex* mutex) { mutex->lock(); });
  for (int naps = 0; !ready(); ++naps) {
    if (thread_queries && naps == 50) throw Stalled();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

bool troupe::emulator::thread_is_capturing() { return thread_captures; }

int troupe::emulator::graph_launches() {
  const std::lock_guard lock(stream_mutex);
  return launched_graphs;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  const std::lock_guard lock(stream_mutex);
  live_streams.insert(*stream = new EmulatedStream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(stream_mutex);
  const cudaError_t status = wait_on_host(stream->last, stream->capture);
  live_streams.erase(stream);
  delete stream;
  return status;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(stream_mutex);
  return wait_on_host(stream->last, stream->capture);
}

// Shards on several threads share the one emulated GPU, so each waits only for its own streams.
cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(stream_mutex);
  if (thread_captures) return cudaErrorStreamCaptureUnsupported;
  for (EmulatedStream* stream : std::set(live_streams)) {
    if (live_streams.contains(stream) && stream->user == thread_number) run(stream->last);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const std::lock_guard lock(stream_mutex);
  if (stream->capture == nullptr && event->capture != nullptr) join_capture(*stream, event->capture);
  if (stream->capture != event->capture) return cudaErrorStreamCaptureIsolation;
  stream->last.insert(stream->last.end(), event->last.begin(), event->last.end());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new EmulatedEvent{(flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const std::lock_guard lock(stream_mutex);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock(stream_mutex);
  *event = {event->timed};
  if (event->timed) append(*stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  event->last = stream->last;
  event->capture = stream->capture;
  return cudaSuccess;
}

// Nothing is ready when first asked.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(stream_mutex);
  cudaError_t status = cudaErrorNotReady;
  if (!std::exchange(event->asked, true)) return status;
  thread_queries = true;
  try {
    status = wait_on_host(event->last, event->capture);
  } catch (const Stalled&) {
    status = cudaErrorNotReady;
  }
  thread_queries = false;
  return status;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::lock_guard lock(stream_mutex);
  return wait_on_host(event->last, event->capture);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
  const std::lock_guard lock(stream_mutex);
  if (!*first->time || !*second->time) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(**second->time - **first->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const std::lock_guard lock(stream_mutex);
  if (stream->capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  join_capture(*stream, new EmulatedGraph);
  thread_captures = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(stream_mutex);
  std::unique_ptr<EmulatedGraph> capture(stream->capture);
  capture->last = stream->last;
  for (EmulatedStream* member : live_streams) {
    if (member->capture == capture.get()) *member = {member->last_before_capture};
  }
  thread_captures = false;
  std::set<Node*> reached;
  reach(capture->last, reached);
  if (reached.size() != capture->all.size()) return cudaErrorStreamCaptureUnjoined;
  *graph = capture.release();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, uint64_t) {
  *executable = new EmulatedGraph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return troupe::emulator::enqueue(stream, [graph = *executable, begun = false]() mutable {
    if (!std::exchange(begun, true)) {
      ++launched_graphs;
      for (const auto& node : graph.all) node->done = false;
    }
    run(graph.last);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaGraphDestroy(executable); }
