// Runs one kernel in a process without torch, so that an emulator can run another processor's build.
// Usage: emulated LIBRARY KERNEL FILE ADDRESS BYTES [ACTIVATION PLACE]. The file starts with BYTES of arguments, whose
// pointers count from ADDRESS. The one at PLACE is set to the program in the library ACTIVATION. The exit status is the
// kernel's.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "runtime.h"

int main(int count, char** words) {
  using ep_ops::bit_cast;
  ep_ops::Torch torch{};
  torch.parallel_for = [](int64_t begin, int64_t end, int64_t, void (*work)(int64_t, int64_t, void*), void* context) {
    work(begin, end, context);
    return 0;
  };
  torch.get_num_threads = [](uint32_t* threads) {
    *threads = 3;
    return 0;
  };

  void* library = dlopen(words[1], RTLD_NOW);
  const int file = open(words[3], O_RDWR);
  void* address = bit_cast<void*>(std::strtoull(words[4], nullptr, 10));
  if (library == nullptr || file < 0) return 100;
  if (mmap(address, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != address) return 101;
  if (count > 6) {
    ep_ops::store(static_cast<char*>(address) + std::atoi(words[7]), dlsym(dlopen(words[6], RTLD_NOW), "program"));
  }
  bit_cast<void (*)(const ep_ops::Torch*)>(dlsym(library, "bind_torch"))(&torch);
  return bit_cast<int (*)(const void*, int)>(dlsym(library, words[2]))(address, std::atoi(words[5]));
}
