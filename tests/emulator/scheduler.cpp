#include "scheduler.h"

#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <utility>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kLanes = 32, kMaxWarps = 32;

enum class State { kExited, kReady, kExchanging, kAtBarrier };

struct Thread {
  Fiber fiber;
  State state;
  int line;
  Exchange kind;
  unsigned mask, source, width;
  uint64_t offered, received;
};

Thread threads[kMaxWarps * kLanes];
Body block_body;
unsigned current_order;
uint64_t random_state;

Thread& wait_in(State state, int line) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  thread.line = line;
  thread.fiber.suspend();
  return thread;
}

void thread_main() {
  for (;;) {
    block_body.run(block_body.closure);
    wait_in(State::kExited, 0);
  }
}

void check_exchange(const Thread& thread, unsigned lane) {
  const unsigned width = thread.width, mask = thread.mask;
  if (width > kLanes || width == 0 || (width & (width - 1)))
    fault("line %d: width %d", thread.line, width);
  for (unsigned used : {lane, thread.source}) {
    if (!(mask >> used & 1))
      fault("line %d: mask %08x leaves out lane %u", thread.line, mask, used);
  }
}

// Completes the exchange that `first` waits in, if every lane of its mask has arrived.
bool complete_exchange(Thread* warp, const Thread& first) {
  if (first.state != State::kExchanging) return false;
  uint64_t ballot = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    if (!(first.mask >> lane & 1)) continue;
    const Thread& other = warp[lane];
    if (other.state != State::kExchanging || other.line != first.line || other.kind != first.kind ||
        other.mask != first.mask) {
      return false;
    }
    ballot |= uint64_t{other.offered != 0} << lane;
  }
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    if (!(first.mask >> lane & 1)) continue;
    Thread& thread = warp[lane];
    thread.received = first.kind == Exchange::kBallot ? ballot : warp[thread.source].offered;
    thread.state = State::kReady;
  }
  return true;
}

// Until each lane has exited or waits at a barrier.
void run_warp(unsigned index) {
  Thread* const warp = threads + index * kLanes;
  unsigned lanes[kLanes];
  arrange(lanes, kLanes);
  for (bool moved = true; moved;) {
    for (unsigned lane : lanes) {
      threadIdx = {index * kLanes + lane, 0, 0};
      if (warp[lane].state != State::kReady) continue;
      warp[lane].fiber.resume(thread_main);
      if (warp[lane].state == State::kExchanging) check_exchange(warp[lane], lane);
    }
    moved = false;
    for (unsigned lane : lanes) moved |= complete_exchange(warp, warp[lane]);
  }
  for (unsigned lane : lanes) {
    if (warp[lane].state != State::kExchanging) continue;
    fault("line %d: mask %08x names a lane that never arrives", warp[lane].line, warp[lane].mask);
  }
}

// False once every thread has exited.
bool release_barrier() {
  const State state = threads[0].state;
  const int line = threads[0].line;
  for (unsigned index = 0; index < blockDim.x; ++index) {
    Thread& thread = threads[index];
    if (thread.state != state || thread.line != line) {
      fault("line %d: only some threads reach this barrier", line ? line : thread.line);
    }
    if (state == State::kAtBarrier) thread.state = State::kReady;
  }
  return state == State::kAtBarrier;
}

}  // namespace

void set_order(unsigned order) { random_state = current_order = order; }

void arrange(unsigned* indices, unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    indices[i] = current_order == 1 ? count - 1 - i : i;
    if (current_order < 2) continue;
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    std::swap(indices[i], indices[(random_state >> 33) % (i + 1)]);
  }
}

void run_block(Body body) {
  block_body = body;
  const unsigned count = (blockDim.x + kLanes - 1) / kLanes;
  for (unsigned index = 0; index < count * kLanes; ++index) {
    threads[index].state = index < blockDim.x ? State::kReady : State::kExited;
  }
  do {
    unsigned warps[kMaxWarps];
    arrange(warps, count);
    for (unsigned i = 0; i < count; ++i) run_warp(warps[i]);
  } while (release_barrier());
}

void barrier(int line) { wait_in(State::kAtBarrier, line); }

uint64_t exchange(Exchange kind, int line, unsigned mask, uint64_t value, int operand, int width) {
  const unsigned lane = threadIdx.x % kLanes, group = lane & ~(width - 1);
  unsigned source = lane;
  if (kind == Exchange::kIndexed) source = group | (operand & (width - 1));
  // A butterfly reaches earlier groups, but gets its own value back from later ones.
  if (kind == Exchange::kButterfly && (lane ^ operand) < group + width) source = lane ^ operand;
  Thread& thread = threads[threadIdx.x];
  thread.kind = kind;
  thread.mask = mask;
  thread.source = source;
  thread.width = width;
  thread.offered = value;
  return wait_in(State::kExchanging, line).received;
}

void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char text[256];
  const int start =
      sprintf(text, "emulator: in block (%u, %u, %u): ", blockIdx.x, blockIdx.y, blockIdx.z);
  vsnprintf(text + start, sizeof(text) - start, format, arguments);
  va_end(arguments);
  for (Thread& thread : threads) thread.fiber.abandon();
  throw std::runtime_error(text);
}

}  // namespace emulator
