// Scratch memory for the CPU kernels.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace hpkern {

// A hint: where the system declines, the memory is only slower to touch.
inline void advise_huge_pages([[maybe_unused]] uintptr_t address,
                              [[maybe_unused]] uintptr_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Uninitialised values that start on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(::operator new(count * sizeof(T), kAlignment)) {
    advise_huge_pages(reinterpret_cast<uintptr_t>(data_), count * sizeof(T));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }

  T* data() const { return static_cast<T*>(data_); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void* data_;
};

}  // namespace hpkern
