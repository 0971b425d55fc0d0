// NCCL between the processes of one machine, through files. Each call waits for its peers' calls, and is refused unless
// they match in kind and size: the real one would hang, or corrupt memory. Only sends and all-to-alls move bytes.
#pragma once

#include <unistd.h>

#include <chrono>
#include <fstream>
#include <optional>

#include "memory.h"

constexpr int kSystemError = 2, kInvalidArgument = 4, kInvalidUsage = 5;
constexpr auto kPatience = std::chrono::minutes(5);  // a peer may be compiling

struct UniqueId {
  char name[128];
};

struct Communicator {
  std::string name;
  int size, rank;
  std::map<int, long> sent, received;  // how many messages, by peer
  int splits = 0;
  Clock clock;  // NCCL runs a communicator's calls one after another, whatever their streams

  std::string path(int source, int target, long number) const {
    return getenv("MOCK_CUDA_FOLDER") + ("/" + name) + json_list(std::vector<long>{source, target, number});
  }

  void post(int peer, const std::string& message) {
    std::string file = path(rank, peer, sent[peer]++), partial = file + ".partial";
    std::ofstream(partial, std::ios::binary) << message;
    rename(partial.c_str(), file.c_str());
  }

  std::optional<std::string> take(int peer) {
    std::string file = path(peer, rank, received[peer]++);
    auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (int pause = 100; access(file.c_str(), F_OK); pause = std::min(2 * pause, 20000)) {
      if (std::chrono::steady_clock::now() > deadline) return {};
      usleep(pause);
    }
    std::ifstream stream(file, std::ios::binary);
    unlink(file.c_str());
    return std::string(std::istreambuf_iterator<char>(stream), {});
  }
};

// What passes between this rank and one peer, in one direction.
struct Transfer {
  std::string call;
  Communicator* group;
  cudaStream_t stream;
  int peer;
  bool outgoing;
  const void* address;  // null if no bytes move
  size_t size;

  std::string title() const { return call + " of " + std::to_string(size) + " bytes"; }
};

inline thread_local std::vector<Transfer> transfers;
inline thread_local int group_depth = 0;

inline size_t type_size(int type) {
  constexpr size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
  return sizes[type];
}

inline int log_transfers(const std::vector<Transfer>& batch) {
  const Transfer& first = batch[0];
  std::vector<size_t> sent(first.group->size), received(first.group->size);
  for (const Transfer& each : batch) (each.outgoing ? sent : received)[each.peer] += each.size;
  std::string sizes = ", \"sent\": " + json_list(sent) + ", \"received\": " + json_list(received);
  LOCKED;
  stream_of(first.stream).wait_for(first.group->clock);
  Status status = enqueue(first.stream, "nccl", first.call, ", \"group\": \"" + first.group->name + "\"" + sizes);
  first.group->clock = stream_of(first.stream).clock;
  return status.code;
}

inline int run_transfers() {
  if (group_depth || transfers.empty()) return 0;
  std::vector<Transfer> batch = std::exchange(transfers, {});
  for (const Transfer& each : batch)
    if (each.address && each.size > from(each.address).size)
      return refuse(kInvalidArgument, "a buffer that is not all on the device").code;
  if (log_transfers(batch)) return kInvalidUsage;
  for (const Transfer& each : batch) {
    std::string bytes = each.outgoing && each.address ? std::string(mockHostAddress(each.address), each.size) : "";
    if (each.outgoing) each.group->post(each.peer, each.title() + "\n" + bytes);
  }
  int result = 0;
  for (const Transfer& each : batch) {
    if (each.outgoing) continue;
    std::optional<std::string> message = each.group->take(each.peer);
    std::string peer = "rank " + std::to_string(each.peer);
    if (!message) return refuse(kSystemError, each.title() + ", which " + peer + " never joins").code;
    std::string title = message->substr(0, message->find('\n'));
    if (title != each.title())
      result = refuse(kInvalidUsage, each.title() + ", which meets " + title + " on " + peer).code;
    else if (each.address)
      message->copy(mockHostAddress(each.address), each.size, title.size() + 1);
  }
  return result;
}

inline int collective(const std::string& call, Communicator* group, cudaStream_t stream, size_t size,
                      const char* source = nullptr, char* target = nullptr) {
  for (int peer = 0; peer < group->size; peer++) {
    transfers.push_back({call, group, stream, peer, true, source ? source + peer * size : nullptr, size});
    transfers.push_back({call, group, stream, peer, false, target ? target + peer * size : nullptr, size});
  }
  return run_transfers();
}

extern "C" {

int ncclGetVersion(int* version) { return *version = 22809, 0; }
const char* ncclGetErrorString(int) { return last_reason; }
const char* ncclGetLastError(Communicator*) { return last_reason; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }
int ncclCommCount(Communicator* group, int* size) { return *size = group->size, 0; }
int ncclCommUserRank(Communicator* group, int* rank) { return *rank = group->rank, 0; }
int ncclCommRegister(Communicator*, void* buffer, size_t, void** handle) { return *handle = buffer, 0; }
int ncclCommDeregister(Communicator*, void*) { return 0; }
int ncclCommFinalize(Communicator*) { return 0; }
int ncclCommDestroy(Communicator*) { return 0; }
int ncclCommAbort(Communicator*) { return 0; }

int ncclGetUniqueId(UniqueId* id) {
  LOCKED;
  static int made = 0;
  return snprintf(id->name, sizeof id->name, "%d.%d", getpid(), made++), 0;
}

int ncclCommInitRankConfig(Communicator** group, int size, UniqueId id, int rank, void*) {
  if (check_unsafe_call("a new communicator").code) return kInvalidUsage;
  return *group = new Communicator{id.name, size, rank}, 0;
}

// Every rank of the parent takes part, those with a negative color too.
int ncclCommSplit(Communicator* parent, int color, int key, Communicator** group, void*) {
  for (int peer = 0; peer < parent->size; peer++)
    parent->post(peer, "split " + std::to_string(color) + " " + std::to_string(key));
  int size = 0, rank = 0;
  for (int peer = 0, its_color, its_key; peer < parent->size; peer++) {
    if (sscanf(parent->take(peer).value_or("").c_str(), "split %d %d", &its_color, &its_key) != 2)
      return refuse(kInvalidUsage, "a split, which rank " + std::to_string(peer) + " does not join").code;
    size += its_color == color;
    rank += its_color == color && std::pair(its_key, peer) < std::pair(key, parent->rank);
  }
  std::string name = parent->name + "." + std::to_string(parent->splits++) + "." + std::to_string(color);
  return *group = color < 0 ? nullptr : new Communicator{name, size, rank}, 0;
}

int ncclGroupStart() { return group_depth++, 0; }
int ncclGroupEnd() { return group_depth--, run_transfers(); }

int ncclSend(const void* source, size_t count, int type, int peer, Communicator* group, cudaStream_t stream) {
  transfers.push_back({"send/receive", group, stream, peer, true, source, count * type_size(type)});
  return run_transfers();
}

int ncclRecv(void* target, size_t count, int type, int peer, Communicator* group, cudaStream_t stream) {
  transfers.push_back({"send/receive", group, stream, peer, false, target, count * type_size(type)});
  return run_transfers();
}

int ncclAlltoAll(const char* source, char* target, size_t count, int type, Communicator* group, cudaStream_t stream) {
  return collective("all-to-all", group, stream, count * type_size(type), source, target);
}

int ncclAllReduce(const void*, void*, size_t count, int type, int, Communicator* group, cudaStream_t stream) {
  return collective("all-reduce", group, stream, count * type_size(type));
}

int ncclReduceScatter(const void*, void*, size_t count, int type, int, Communicator* group, cudaStream_t stream) {
  return collective("reduce-scatter", group, stream, count * type_size(type));
}

int ncclAllGather(const void*, void*, size_t count, int type, Communicator* group, cudaStream_t stream) {
  return collective("all-gather", group, stream, count * type_size(type));
}

int ncclBcast(void*, size_t count, int type, int root, Communicator* group, cudaStream_t stream) {
  return collective("broadcast from " + std::to_string(root), group, stream, count * type_size(type));
}

int ncclBroadcast(const void*, void* target, size_t count, int type, int root, Communicator* group,
                  cudaStream_t stream) {
  return ncclBcast(target, count, type, root, group, stream);
}
}
