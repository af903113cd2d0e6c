// The checked longjmp refuses to go to another stack.
#undef _FORTIFY_SOURCE

#include "kernels.h"

#include <dlfcn.h>
#include <elf.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>

namespace simulated_gpu {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;

// Threads that have returned are not waited for.
struct Barrier {
  unsigned living = 0;
  unsigned waiting = 0;
  unsigned passes = 0;

  void open_if_full() {
    if (waiting == 0 || waiting < living) return;
    waiting = 0;
    ++passes;
  }
};

// Every other launch takes its blocks and threads in reverse, since no kernel may rely on their order.
struct Order {
  unsigned count;
  bool is_reversed;

  unsigned at(unsigned turn) const { return is_reversed ? count - 1 - turn : turn; }
};

// A thread runs until it has to wait, so a missing barrier shows as a wrong result. Only one block runs at a
// time.
class Block {
 public:
  static Block& only() {
    static auto* const block = new Block;
    return *block;
  }

  void run(const Entry& entry, unsigned index, Order order, void** arguments) {
    threads_.block = {index};
    threads_.count = {order.count};
    entry_ = &entry;
    arguments_ = arguments;
    if (entry.has_barriers) return interleave(order);
    for (unsigned turn = 0; turn < order.count; ++turn) {
      threads_.thread = {order.at(turn)};
      entry.run_thread(threads_, arguments);
    }
  }

 private:
  struct Fiber {
    std::jmp_buf place;
    const Barrier* awaited;  // null once it has returned
    unsigned passes_seen;
    std::array<std::byte, 1 << 16> stack;
  };
  struct Warp {
    Barrier barrier;
    std::array<Offers, 2> offers;  // a lane may make its next before the others have read the last
  };

  // Unlike swapcontext, it makes no system call.
  static void jump(std::jmp_buf& from, std::jmp_buf& to) {
    if (_setjmp(from) == 0) _longjmp(to, 1);
  }

  void start_fiber(unsigned id) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = fibers_[id].stack.data(), .ss_size = fibers_[id].stack.size()};
    makecontext(&context, [] { only().live(); }, 0);
    threads_.thread = {id};
    if (_setjmp(scheduler_) == 0) setcontext(&context);
  }

  void interleave(Order order) {
    static constexpr Barrier kStart{.passes = 1};
    const unsigned count = order.count;
    whole_ = {.living = count};
    for (unsigned id = 0; id < count; ++id) {
      Fiber& fiber = fibers_[id];
      if (id == started_) start_fiber(started_++);
      fiber.awaited = &kStart;
      fiber.passes_seen = 0;
      warps_[id / kWarp].barrier = {.living = std::min(kWarp, count - id / kWarp * kWarp)};
    }
    while (whole_.living > 0) {
      bool has_moved = false;
      for (unsigned turn = 0; turn < count; ++turn) {
        const unsigned id = order.at(turn);
        if (fibers_[id].awaited == nullptr || fibers_[id].awaited->passes == fibers_[id].passes_seen)
          continue;
        has_moved = true;
        threads_.thread = {id};
        jump(scheduler_, fibers_[id].place);
      }
      if (has_moved) continue;
      started_ = 0;
      throw std::logic_error("the threads of a block wait at different barriers");
    }
  }

  [[noreturn]] void live() {
    for (Fiber& fiber = fibers_[threads_.thread.x];;) {
      jump(fiber.place, scheduler_);
      entry_->run_thread(threads_, arguments_);
      fiber.awaited = nullptr;
      for (Barrier* barrier : {&whole_, &warps_[threads_.thread.x / kWarp].barrier}) {
        --barrier->living;
        barrier->open_if_full();
      }
    }
  }

  void wait_at(Barrier& barrier) {
    Fiber& fiber = fibers_[threads_.thread.x];
    fiber.awaited = &barrier;
    fiber.passes_seen = barrier.passes;
    ++barrier.waiting;
    barrier.open_if_full();
    jump(fiber.place, scheduler_);
  }

  const Offers& offer(const void* data, unsigned bytes) {
    Warp& warp = warps_[threads_.thread.x / kWarp];
    Offers& offers = warp.offers[warp.barrier.passes % 2];
    std::memcpy(offers.of_lane[threads_.thread.x % kWarp], data, bytes);
    wait_at(warp.barrier);
    return offers;
  }

  Threads threads_{
      .wait_for_block = [] { only().wait_at(only().whole_); },
      .offer = [](const void* data, unsigned bytes) -> const Offers& { return only().offer(data, bytes); }};
  const Entry* entry_ = nullptr;
  void** arguments_ = nullptr;
  std::jmp_buf scheduler_{};
  unsigned started_ = 0;
  Barrier whole_;
  std::array<Warp, kMostThreads / kWarp> warps_;
  std::array<Fiber, kMostThreads> fibers_;
};

}  // namespace

Kernel* Kernel::load(const void* image) {
  if (std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG) != 0) return nullptr;
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  std::string path = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
  close(mkstemp(path.data()));
  std::ofstream(path, std::ios::binary)
      .write(static_cast<const char*>(image), header.e_shoff + header.e_shnum * header.e_shentsize);
  void* const library = dlopen(path.c_str(), RTLD_NOW);
  std::filesystem::remove(path);
  return library == nullptr ? nullptr : new Kernel(*static_cast<const Entry*>(dlsym(library, "entry")));
}

Work Kernel::bind(unsigned blocks, unsigned threads, void** arguments) const {
  std::vector<std::vector<void*>> words;
  for (const unsigned* bytes = entry_.argument_bytes; *bytes != 0; ++bytes) {
    std::vector<void*>& argument = words.emplace_back((*bytes + sizeof(void*) - 1) / sizeof(void*));
    std::memcpy(static_cast<void*>(argument.data()), *arguments++, *bytes);
    std::ranges::transform(argument, argument.begin(), contents_of);
  }
  return [this, blocks, threads, words]() mutable {
    std::vector<void*> passed;
    passed.reserve(words.size());
    for (std::vector<void*>& argument : words) passed.push_back(static_cast<void*>(argument.data()));
    const bool is_reversed = runs_++ % 2 == 0;
    for (unsigned turn = 0; turn < blocks; ++turn)
      Block::only().run(entry_, Order{blocks, is_reversed}.at(turn), {threads, is_reversed}, passed.data());
  };
}

}  // namespace simulated_gpu
