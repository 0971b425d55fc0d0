// Reads what a kernel needs from its cubin, an ELF file whose .nv.info sections are lists of attributes.
#pragma once

#include <elf.h>

#include "common.h"

struct Needs {
  bool found = false;
  int registers = 32, static_shared_memory = 0;
  unsigned threads = 0;           // of a block, if the kernel fixes that
  std::map<int, int> parameters;  // the size of each
};

template <class T>
T read_at(const char* place) {
  T value;
  memcpy(&value, place, sizeof value);
  return value;
}

// The tables of sections and of segments come last.
inline size_t cubin_size(const char* image) {
  auto file = read_at<Elf64_Ehdr>(image);
  return std::max(file.e_shoff + file.e_shnum * file.e_shentsize, file.e_phoff + file.e_phnum * file.e_phentsize);
}

inline Needs read_cubin(const char* image, const std::string& kernel) {
  constexpr unsigned char kSizedFormat = 4, kRequiredThreads = 0x10, kParameter = 0x17, kRegisterCount = 0x2f;
  auto file = read_at<Elf64_Ehdr>(image);
  auto section = [&](int index) { return read_at<Elf64_Shdr>(image + file.e_shoff + index * file.e_shentsize); };
  Needs needs;
  for (int index = 0; index < file.e_shnum; index++) {
    Elf64_Shdr part = section(index);
    std::string name = image + section(file.e_shstrndx).sh_offset + part.sh_name;
    needs.found |= name == ".text." + kernel;
    // The size includes the kilobyte that the system reserves, which no limit counts.
    if (name == ".nv.shared." + kernel) needs.static_shared_memory = std::max(int(part.sh_size) - 1024, 0);
    if (name != ".nv.info" && name != ".nv.info." + kernel) continue;
    for (const char *entry = image + part.sh_offset, *end = entry + part.sh_size; entry < end;) {
      const char* value = entry + 4;
      if (entry[1] == kRegisterCount) needs.registers = read_at<int>(value + 4);
      if (entry[1] == kRequiredThreads) needs.threads = read_at<unsigned>(value);
      if (entry[1] == kParameter) needs.parameters[read_at<uint16_t>(value + 4)] = read_at<unsigned>(value + 8) >> 18;
      entry = value + (entry[0] == kSizedFormat ? read_at<uint16_t>(entry + 2) : 0);
    }
  }
  return needs;
}
