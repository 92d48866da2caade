// How ggml's threads work together on a step: stages, shared work and scratch memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <vector>

#include "vector.h"

namespace kernels {

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

struct alignas(CACHE_LINE) Line {
  char bytes[CACHE_LINE];
};

// Scratch memory that only ever grows.
class Scratch {
 public:
  void reserve(size_t bytes) {
    size_t lines = ceil_div<size_t>(bytes, CACHE_LINE);
    if (lines <= lines_) return;
    memory_.reset(new Line[lines]);
    lines_ = lines;
  }
  char* data() const { return reinterpret_cast<char*>(memory_.get()); }

 private:
  std::unique_ptr<Line[]> memory_;
  size_t lines_ = 0;
};

// An array's place in scratch memory, fixed before that memory exists.
template <class T>
struct Slot {
  size_t offset = 0;
  T* in(const Scratch& scratch) const { return reinterpret_cast<T*>(scratch.data() + offset); }
};

struct Layout {
  size_t bytes = 0;
  template <class T>
  Slot<T> add(size_t count) {
    Slot<T> slot{bytes};
    bytes += ceil_div<size_t>(count * sizeof(T), CACHE_LINE) * CACHE_LINE;
    return slot;
  }
};

// What the threads of one context share.
struct Team {
  struct Member {
    // A stage's number, above how many items have gone from this thread's part of it.
    alignas(CACHE_LINE) std::atomic<uint64_t> taken{0};
    alignas(CACHE_LINE) Scratch scratch;
  };
  Scratch scratch;
  std::vector<Member> members;
  uint32_t stages = 0;  // that have been given a number
};

// One thread, in one stage.
class Thread {
 public:
  Thread(Team& team, int index, int count, uint32_t stage)
      : team_(team), index_(index), count_(count), stage_(uint64_t(stage) << 32) {}

  const Scratch& own() const { return team_.members[index_].scratch; }
  const Scratch& shared() const { return team_.scratch; }

  // Calls `work(first, end)` on ranges of [0, items), until none is left. A thread starts on its
  // own even part and then takes from the others'. So each reads memory in order, and the part of
  // a slow or absent thread is done by the rest. A stage shares out its work once.
  template <class Work>
  void share_ranges(int64_t items, Work work) const {
    for (int offset = 0; offset < count_; offset++) {
      int owner = (index_ + offset) % count_;
      auto& taken = team_.members[owner].taken;
      int64_t first = items * owner / count_, size = items * (owner + 1) / count_ - first;
      for (uint64_t seen = taken.load(std::memory_order_relaxed);;) {
        int64_t gone = (seen ^ stage_) >> 32 ? 0 : uint32_t(seen);
        if (gone == size) break;
        int64_t end = gone + ceil_div<int64_t>(size - gone, BITES);
        if (!taken.compare_exchange_weak(seen, stage_ | end, std::memory_order_relaxed)) continue;
        work(first + gone, first + end);
        seen = taken.load(std::memory_order_relaxed);
      }
    }
  }

  template <class Work>
  void share(int64_t items, Work work) const {
    share_ranges(items, [&](int64_t item, int64_t end) {
      while (item < end) work(item++);
    });
  }

 private:
  static constexpr int BITES = 6;  // a thread takes this fraction of what is left of a part

  Team& team_;
  int index_, count_;
  uint64_t stage_;
};

// One node of a graph, or a few, as we compute it. It runs in stages, each of which ends before the
// next begins. Any of the threads may take part in a stage, so none may rely on its own scratch
// from an earlier one. A step states its scratch when it is made, and allocates nothing as it runs.
class Step {
 public:
  virtual ~Step() = default;
  virtual void run(int stage, const Thread& thread) const = 0;
  int stages = 1;
  Layout own, shared;
};

// Takes threads through stages in order. Unlike a barrier, it waits only for the threads that have
// entered a stage, so one that the system has set aside holds up no later stage.
class Gate {
 public:
  // Joins the stage that is open, and returns its index.
  uint32_t enter() { return uint32_t(state_.fetch_add(1, std::memory_order_acq_rel) >> 32); }

  // For a thread that found no work left. The last one out opens the next stage.
  void leave(uint32_t stage) {
    uint64_t empty = uint64_t(stage) << 32;
    if (state_.fetch_sub(1, std::memory_order_acq_rel) - 1 == empty &&
        state_.compare_exchange_strong(empty, uint64_t(stage + 1) << 32)) {
      ended_.fetch_add(1);
      if (sleepers_.load()) ended_.notify_all();
    } else {
      await(stage);
    }
  }

 private:
  // Spinning longer would keep the system from moving the thread that we wait for to this core.
  static constexpr std::chrono::microseconds PATIENCE{100};

  void await(uint32_t stage) {
    using Clock = std::chrono::steady_clock;
    auto since = Clock::now();
    for (uint32_t ended, spins = 1; (ended = ended_.load()) <= stage; spins++) {
      relax();
      if (spins % 64 || Clock::now() - since < PATIENCE) continue;
      sleepers_++, ended_.wait(ended), sleepers_--;
    }
  }

  alignas(CACHE_LINE) std::atomic<uint64_t> state_{0};  // the open stage, above its threads' count
  alignas(CACHE_LINE) std::atomic<uint32_t> ended_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace kernels
