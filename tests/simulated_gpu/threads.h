// What a kernel that is compiled for the host can ask of the threads that run it.
#pragma once

namespace simulated_gpu {

struct Coordinate {
  unsigned x;
};

// What each lane of a warp has offered.
struct Offers {
  unsigned of_lane[32][6];
};

struct Threads {
  Coordinate block, thread, count;
  void (*wait_for_block)();
  // Waits for the warp. The result lasts until this thread's next offer.
  const Offers& (*offer)(const void* data, unsigned bytes);
};

// Each compiled kernel exports one, as `entry`.
struct Entry {
  void (*run_thread)(const Threads& threads, void** arguments);
  const unsigned* argument_bytes;  // ended by 0
  bool has_barriers;
};

}  // namespace simulated_gpu
