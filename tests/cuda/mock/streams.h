// Streams, events and graph capture, and the log of what is put on streams.
// The rules are those of "Creating a Graph Using Stream Capture" in the CUDA programming guide.
#pragma once

#include <algorithm>
#include <thread>

#include "common.h"

using Clock = std::map<int, long>;  // for each stream, how many of its calls come before

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::vector<CUstream_st*> streams;  // the first began it
  size_t nodes = 0;
  bool open = true, invalid = false;
};

inline int streams_made = 0;

struct CUstream_st {
  int device = current_device, priority = 0, id = streams_made++;
  bool blocking = false;  // it synchronizes with the default stream
  Clock clock;
  Capture* capture = nullptr;

  void wait_for(const Clock& other) {
    for (auto [stream, count] : other) clock[stream] = std::max(clock[stream], count);
  }
};

struct CUevent_st {
  Clock clock;
  Capture* capture = nullptr;
};

struct CUgraph_st {
  size_t nodes;
};

inline auto& default_streams = forever<std::map<int, CUstream_st>>();
inline auto& open_captures = forever<std::vector<Capture*>>();
inline auto& log_text = forever<std::string>();
inline bool logging = false;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// The special handles 0, 1 and 2 all mean the current device's default stream here.
inline CUstream_st& stream_of(cudaStream_t handle) {
  return uintptr_t(handle) > 2 ? *handle : default_streams[current_device];
}

inline Status invalidate(Capture& capture, int code, const std::string& what) {
  capture.invalid = true;
  return refuse(code, what + " during a capture");
}

inline void log_call(const CUstream_st& stream, const char* kind, const std::string& name, const std::string& details) {
  if (!logging) return;
  std::string clock;
  for (auto [id, count] : stream.clock)
    clock += (clock.empty() ? "\"" : ", \"") + std::to_string(id) + "\": " + std::to_string(count);
  log_text += std::string("{\"kind\": \"") + kind + "\", \"name\": \"" + name + "\", \"clock\": {" + clock + "}";
  log_text += ", \"device\": " + std::to_string(stream.device) + ", \"stream\": " + std::to_string(stream.id);
  log_text += std::string(", \"captured\": ") + (stream.capture ? "true" : "false") + details + "}\n";
}

inline Status enqueue(cudaStream_t handle, const char* kind, const std::string& name, const std::string& details = "") {
  LOCKED;
  CUstream_st& stream = stream_of(handle);
  if (stream.capture && stream.capture->invalid) return refuse(cudaErrorStreamCaptureInvalidated, "a failed capture");
  for (Capture* capture : open_captures)
    if (&stream != handle && capture->streams[0]->blocking)
      return invalidate(*capture, cudaErrorStreamCaptureImplicit, "the default stream");
  if (stream.capture) stream.capture->nodes++;
  stream.clock[stream.id]++;
  log_call(stream, kind, name, details);
  return {};
}

// A call that may synchronize by itself, such as cudaMalloc. See cudaThreadExchangeStreamCaptureMode.
inline Status check_unsafe_call(const char* name) {
  LOCKED;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return {};
  for (Capture* capture : open_captures) {
    bool own = capture->thread == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
    bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (own || global) return invalidate(*capture, cudaErrorStreamCaptureUnsupported, name);
  }
  return {};
}

inline Status host_waits(cudaStream_t handle, const char* name) {
  LOCKED;
  CUstream_st& stream = stream_of(handle);
  if (stream.capture) return invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, name);
  TRY(check_unsafe_call(name));
  log_call(stream, "wait", name, "");
  return {};
}

inline Status check_not_captured(cudaEvent_t event, const char* name) {
  LOCKED;
  return event->capture && event->capture->open ? invalidate(*event->capture, cudaErrorCapturedEvent, name) : Status{};
}

extern "C" {

void mockStartLog() {
  LOCKED;
  log_text.clear();
  logging = true;
}

const char* mockEndLog() {
  LOCKED;
  logging = false;
  return log_text.c_str();
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  LOCKED;
  *stream = new CUstream_st;
  (*stream)->priority = priority;
  (*stream)->blocking = !(flags & cudaStreamNonBlocking);
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  LOCKED;
  return *priority = stream_of(stream).priority, cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_waits(stream, "cudaStreamSynchronize"); }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  LOCKED;
  Capture* capture = stream_of(stream).capture;
  return capture ? invalidate(*capture, cudaErrorStreamCaptureUnsupported, "cudaStreamQuery") : Status{};
}
cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  for (Capture* capture : open_captures)
    if (capture->streams[0]->device == current_device) return host_waits(capture->streams[0], "cudaDeviceSynchronize");
  return host_waits(nullptr, "cudaDeviceSynchronize");
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return check_not_captured(event, "cudaEventQuery"); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRY(check_not_captured(event, "cudaEventSynchronize"));
  return host_waits(nullptr, "cudaEventSynchronize");
}
// Everything takes this long, so that benchmarks repeat it only a few times.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = 100, cudaSuccess; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  LOCKED;
  *event = {stream_of(stream).clock, flags & cudaEventRecordExternal ? nullptr : stream_of(stream).capture};
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  LOCKED;
  CUstream_st& stream = stream_of(handle);
  Capture* source = event->capture && event->capture->open ? event->capture : nullptr;
  if (stream.capture && source != stream.capture && !(flags & cudaEventWaitExternal))
    return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation, "a wait for an event from outside");
  if (source && &stream != handle) return invalidate(*source, cudaErrorStreamCaptureImplicit, "the default stream");
  if (source && !stream.capture) (stream.capture = source)->streams.push_back(&stream);
  stream.wait_for(event->clock);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  LOCKED;
  static unsigned long long made = 0;
  if (&stream_of(handle) != handle) return refuse(cudaErrorStreamCaptureUnsupported, "to capture the default stream");
  if (handle->capture) return refuse(cudaErrorIllegalState, "to capture a stream twice");
  open_captures.push_back(handle->capture = new Capture{++made, mode, std::this_thread::get_id(), {handle}});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  LOCKED;
  Capture* capture = stream_of(handle).capture;
  *graph = nullptr;
  if (!capture) return refuse(cudaErrorIllegalState, "to end a capture that never began");
  if (capture->streams[0] != handle)
    return invalidate(*capture, cudaErrorStreamCaptureUnmatched, "its end on another stream");
  bool joined = true;
  for (CUstream_st* stream : capture->streams) {
    joined &= handle->clock[stream->id] >= stream->clock[stream->id];
    stream->capture = nullptr;
  }
  capture->open = false;
  open_captures.erase(std::find(open_captures.begin(), open_captures.end(), capture));
  if (capture->invalid) return Status{cudaErrorStreamCaptureInvalidated};  // the first error's reason stands
  if (!joined) return refuse(cudaErrorStreamCaptureUnjoined, "to end a capture before its other streams have joined");
  *graph = new CUgraph_st{capture->nodes};
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  LOCKED;
  Capture* capture = stream_of(stream).capture;
  *status = !capture           ? cudaStreamCaptureStatusNone
            : capture->invalid ? cudaStreamCaptureStatusInvalidated
                               : cudaStreamCaptureStatusActive;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = nullptr;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->nodes, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return *ready = cudaGraphExec_t(graph), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) {
  return enqueue(stream, "graph", "cudaGraphLaunch");
}
// What a graph owns is never released.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* owned, cudaHostFn_t, unsigned, unsigned) {
  return *object = cudaUserObject_t(owned), cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
}
