// A convolution's scratch memory.
#pragma once

#include <memory>

#include "common/memory.h"
#include "conv/layout.h"

namespace hpkern::conv {

// The C library returns megabytes to the system when they are freed, and clearing them again would
// take a small convolution longer than its products. So each calling thread keeps its workspace
// for the next call, unless it is large.
class Workspace {
 public:
  explicit Workspace(int64_t vectors) {
    if (kept_.size >= vectors) return;
    kept_ = {};
    kept_ = {std::make_unique<Buffer<Vec>>(vectors), vectors};
  }
  ~Workspace() {
    if (kept_.size > kMaxKeptBytes / int64_t{sizeof(Vec)}) kept_ = {};
  }

  Vec* data() const { return kept_.buffer->data(); }

 private:
#ifdef __SANITIZE_ADDRESS__
  // An overrun must not land in an earlier call's room.
  static constexpr int64_t kMaxKeptBytes = 0;
#else
  static constexpr int64_t kMaxKeptBytes = 32 << 20;
#endif

  struct Kept {
    std::unique_ptr<Buffer<Vec>> buffer;
    int64_t size;
  };
  static inline thread_local Kept kept_ = {};
};

}  // namespace hpkern::conv
