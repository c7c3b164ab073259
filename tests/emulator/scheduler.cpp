#include "scheduler.h"

#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <utility>

#include "fiber.h"

dim3 threadIdx(0, 0, 0), blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kLanes = 32, kMaxWarps = 32;

enum class State { kExited, kReady, kExchanging, kAtBarrier };

void thread_main();

struct Thread {
  State state;
  int line;
  Exchange kind;
  unsigned mask, source;
  uint64_t offered;
  Fiber fiber{thread_main};
};

Thread threads[kMaxWarps * kLanes];
Fiber scheduler;
Body block_body;
unsigned current_order;
uint64_t random_state;
bool in_thread = false;
std::string complaint;

// The threads of one warp that are yet to run in this round. Each hands over to the next.
unsigned round_threads[kLanes], *next_in_round, *round_end;

Fiber& next_fiber() {
  if (next_in_round == round_end) return scheduler;
  threadIdx.x = *next_in_round++;
  return threads[threadIdx.x].fiber;
}

// Returns what the thread receives from an exchange.
uint64_t wait_in(State state, int line) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  thread.line = line;
  return thread.fiber.switch_to(next_fiber());
}

void thread_main() {
  for (;;) {
    block_body.run(block_body.closure);
    wait_in(State::kExited, 0);
  }
}

[[noreturn]] void throw_complaint() {
  for (Thread& thread : threads) thread.fiber.abandon();
  throw std::runtime_error(std::exchange(complaint, {}));
}

// Completes the exchange that `first` waits in, if every lane of its mask has arrived.
void complete_exchange(Thread* warp, const Thread& first) {
  uint64_t ballot = 0;
  for (unsigned rest = first.mask; rest; rest &= rest - 1) {
    const unsigned lane = __builtin_ctz(rest);
    const Thread& other = warp[lane];
    if (other.state != State::kExchanging || other.line != first.line || other.kind != first.kind ||
        other.mask != first.mask) {
      return;
    }
    ballot |= uint64_t{other.offered != 0} << lane;
  }
  for (unsigned rest = first.mask; rest; rest &= rest - 1) {
    Thread& thread = warp[__builtin_ctz(rest)];
    thread.fiber.message = first.kind == Exchange::kBallot ? ballot : warp[thread.source].offered;
    thread.state = State::kReady;
  }
}

// Until each lane has exited or waits at a barrier.
void run_warp(unsigned index) {
  Thread* const warp = threads + index * kLanes;
  unsigned lanes[kLanes];
  arrange(lanes, kLanes);
  for (;;) {
    unsigned* end = round_threads;
    for (unsigned lane : lanes) {
      if (warp[lane].state == State::kExchanging) complete_exchange(warp, warp[lane]);
      if (warp[lane].state == State::kReady) *end++ = index * kLanes + lane;
    }
    if (end == round_threads) break;
    next_in_round = round_threads;
    round_end = end;
    in_thread = true;
    scheduler.switch_to(next_fiber());
    in_thread = false;
    if (!complaint.empty()) throw_complaint();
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
    std::swap(indices[i], indices[(random_state >> 32) * (i + 1) >> 32]);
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
  if (width < 1 || width > 32 || (width & (width - 1))) fault("line %d: width %d", line, width);
  const unsigned lane = threadIdx.x % kLanes, group = lane & ~(width - 1);
  unsigned source = lane;
  if (kind == Exchange::kIndexed) source = group | (operand & (width - 1));
  // A butterfly reaches earlier groups, but gets its own value back from later ones.
  if (kind == Exchange::kButterfly && (lane ^ operand) < group + width) source = lane ^ operand;
  if (!(mask >> lane & mask >> source & 1)) {
    fault("line %d: mask %08x leaves out lane %u", line, mask, mask >> lane & 1 ? source : lane);
  }
  Thread& thread = threads[threadIdx.x];
  thread.kind = kind;
  thread.mask = mask;
  thread.source = source;
  thread.offered = value;
  return wait_in(State::kExchanging, line);
}

void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char text[256];
  const int start =
      sprintf(text, "emulator: in block (%u, %u, %u): ", blockIdx.x, blockIdx.y, blockIdx.z);
  vsnprintf(text + start, sizeof(text) - start, format, arguments);
  va_end(arguments);
  complaint = text;
  if (in_thread) threads[threadIdx.x].fiber.switch_to(scheduler);  // no exception can leave a fiber
  throw_complaint();
}

}  // namespace emulator
