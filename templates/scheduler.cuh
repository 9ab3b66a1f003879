// Hands out a persistent Hopper kernel's tiles as its clusters become free. A thread block takes a whole SM, so one
// that has to wait for another stream's kernel would otherwise run its share after all the others have finished.
#pragma once
#include <cutlass/arch/barrier.h>

#include "tile.cuh"

namespace evtc {

// Each is 0 between launches. Launches that may run at once are given different ones: see runtime/counters.py.
__device__ unsigned tile_counters[4096];

// Takes each turn's tile number from one thread, the leader, to every role of its cluster. Each block has one in
// shared memory.
template <int Cluster>
struct TileRing {
  // The leader is a producer, so it is at most a pipeline's stages and three tiles ahead. No slot needs to be released:
  // in a cluster, its reuse is ordered as a stage's is, by one thread's release for its warpgroup.
  static constexpr unsigned kSlots = 16;
  cutlass::arch::ClusterTransactionBarrier posted[kSlots];
  unsigned numbers[kSlots];

  CUTLASS_DEVICE void initialise() {
    CUTLASS_PRAGMA_UNROLL
    for (unsigned i = 0; i < kSlots; ++i) posted[i].init(1);  // nvcc 13.0 can hang if a loop steps a pointer
  }
  CUTLASS_DEVICE void post(unsigned turn, unsigned number) {
    auto& barrier = posted[turn % kSlots];
    unsigned& slot = numbers[turn % kSlots];
    if constexpr (Cluster == 1) {
      slot = number;
      return barrier.arrive();
    }
    CUTLASS_PRAGMA_UNROLL
    for (int rank = 0; rank < Cluster; ++rank) {
      barrier.arrive_and_expect_tx(sizeof(slot), rank);
      cute::store_shared_remote(number, cute::cast_smem_ptr_to_uint(&slot), cute::cast_smem_ptr_to_uint(&barrier),
                                rank);
    }
  }
  CUTLASS_DEVICE unsigned receive(unsigned turn) {
    posted[turn % kSlots].wait(turn / kSlots % 2);
    return *static_cast<unsigned volatile*>(numbers + turn % kSlots);
  }
};

// Every role walks the same tiles with its own copy. The leader draws each tile's number one tile ahead. With counter
// 0, tiles go in turn instead.
template <int Cluster>
struct Scheduler {
  using Ring = TileRing<Cluster>;
  Ring& ring;
  unsigned counter;
  unsigned index = blockIdx.x / Cluster;  // the tile, counted from the start of the current segment
  unsigned turn = 0;                      // how many came before it
  unsigned drawn = 0, passed = 0;         // the leader's: its next tile, and the tiles of earlier segments

  // By the thread that may be the leader, before the cluster's first barrier.
  CUTLASS_DEVICE void initialise() {
    if (!counter) return;
    if (leads()) draw();
    ring.initialise();
    cutlass::arch::fence_barrier_init();
  }

  // By all, after that barrier. The first draw does not wait for the previous kernel, which has `finish`ed.
  CUTLASS_DEVICE void begin(bool may_lead) {
    if (!counter) return follow_previous_kernel();
    if (may_lead && leads()) post();
    index = shuffle(ring.receive(turn), 0);
    wait_for_previous_kernel();
    if (may_lead && leads()) draw();
  }

  // By a whole warp, unless `Alone`.
  template <bool Alone = false>
  CUTLASS_DEVICE void advance(bool may_lead = false) {
    ++turn;
    if (counter && may_lead && leads()) post(), draw();
    index = counter ? ring.receive(turn) : index + gridDim.x / Cluster;
    if (!Alone) index = shuffle(index, 0);
  }
  CUTLASS_DEVICE void leave_segment(unsigned tiles) { index -= tiles, passed += tiles; }

  // By the thread that may be the leader, after the last segment. Each cluster has drawn two numbers past the end.
  CUTLASS_DEVICE void finish() const {
    if (!counter) return;
    if (leads() && drawn - passed == 2 * (gridDim.x / Cluster) - 1) {
      atomicExch(tile_counters + counter, 0u);
      __threadfence();
    }
    release_next_kernel();
  }

 private:
  static CUTLASS_DEVICE bool leads() { return blockIdx.x % Cluster == 0; }

  // The limit is never reached. A plain addition would be joined across the warp, and so be waited for at once.
  CUTLASS_DEVICE void draw() { drawn = atomicInc(tile_counters + counter, ~1u); }
  CUTLASS_DEVICE void post() const { ring.post(turn, drawn - passed); }
};

// For tiles that wait for earlier ones. A block draws only when it is about to start a tile, so that it waits only for
// tiles that are running, however few blocks the GPU has room for. Tiles may never go in turn, so `next` is the launch's.
struct OrderedScheduler {
  TileRing<1>& ring;
  unsigned* next;
  unsigned index = 0, turn = 0;

  template <bool Alone>
  CUTLASS_DEVICE void advance(bool) {
    if (Alone && threadIdx.x / 32 == 8) ring.post(turn, atomicAdd(next, 1u));
    index = ring.receive(turn++);
    if (!Alone) index = shuffle(index, 0);
  }
};

}  // namespace evtc
