// llama.cpp writes zeros over a whole new cache, so all of it is resident from the start. On Linux
// those pages can be handed back instead. They still read as zeros, and take memory once written.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>

#include "ggml.h"

namespace kernels {

#ifdef __linux__

inline void clear_untouched(ggml::Buffer* buffer, uint8_t value) {
  size_t page = size_t(sysconf(_SC_PAGESIZE));
  size_t before = std::min(-reinterpret_cast<uintptr_t>(buffer->context) % page, buffer->size);
  size_t whole = (buffer->size - before) / page * page;
  if (value || madvise(buffer->context + before, whole, MADV_DONTNEED)) whole = 0;
  std::memset(buffer->context, value, before);
  std::memset(buffer->context + before + whole, value, buffer->size - before - whole);
}

// From now on, the CPU's buffers are cleared that way.
inline void leave_buffers_untouched(ggml::Device* cpu) {
  ggml::BufferType* type = cpu->get_buffer_type(cpu);
  static auto allocate = type->alloc_buffer;
  type->alloc_buffer = [](ggml::BufferType* type, size_t bytes) {
    ggml::Buffer* buffer = allocate(type, bytes);
    if (buffer) buffer->clear = clear_untouched;
    return buffer;
  };
}

#else

inline void leave_buffers_untouched(ggml::Device*) {}

#endif

}  // namespace kernels
