// Hopper's copy engine: operand tiles in, and the visitor nodes that move fragments in and out.
#pragma once
#include <cutlass/arch/barrier.h>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>

#include "staged.cuh"

namespace evtc {

// A tensor map over (inner, outer, *batch), which lies `distance` bytes further on in the record.
struct Mapped {
  static constexpr int kClipped = 8, kExact = 16, kHasTail = 32;
  uint16_t distance;
  uint16_t flags;  // a bit for each batch axis that the tensor is not broadcast along, and those above
  unsigned box_bytes;

  // With `kExact`, boxes tile the outer axis. With `kHasTail`, the last is shorter, and is that of the next map.
  CUTLASS_DEVICE void const* map(bool tail = false) const {
    return reinterpret_cast<char const*>(this) + distance + (tail ? sizeof(cute::TmaDescriptor) : 0);
  }
  CUTLASS_DEVICE void prefetch() const {
    cute::prefetch_tma_descriptor(static_cast<cute::TmaDescriptor const*>(map()));
    if (flags & kHasTail) cute::prefetch_tma_descriptor(static_cast<cute::TmaDescriptor const*>(map(true)));
  }

  // Calls `copy` with all of the map's coordinates. In a clipped map the group axis steps by rows, so that the outer
  // axis can start where the group does: what lies before that is then out of bounds, and loads as zeros.
  template <class F, class Copy>
  CUTLASS_DEVICE void locate(Tile<F> const& tile, int inner, int outer, Copy copy) const {
    auto at = [&](int axis) { return flags >> axis & 1 ? tile.batch[axis] : 0; };
    int first = at(0);
    if (F::kSpan == Span::kDepth && flags & kClipped)
      first = min(tile.span.begin, tile.problem.depth - 1), outer -= tile.span.begin;
    if constexpr (F::kBatch == 0) copy(inner, outer);
    if constexpr (F::kBatch == 1) copy(inner, outer, first);
    if constexpr (F::kBatch == 2) copy(inner, outer, first, at(1));
    if constexpr (F::kBatch == 3) copy(inner, outer, first, at(1), at(2));
  }
};

constexpr auto kCacheHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);

// Tells `wgmma` where an operand lies. `box_bytes` counts only if its lines do not run along K.
CUTLASS_DEVICE uint64_t swizzled_descriptor(char const* memory, int box_bytes, int line_bytes) {
  cute::GmmaDescriptor d;
  d.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(memory) >> 4;
  d.bitfield.leading_byte_offset_ = box_bytes / 16;
  d.bitfield.stride_byte_offset_ = 8 * line_bytes / 16;
  using Swizzle = cute::SM90::GMMA::LayoutType;
  d.bitfield.layout_type_ = uint8_t(line_bytes == 128 ? Swizzle::B128 : Swizzle::B64);
  return d.desc_;
}

// `Extent` rows of A or columns of B, by 128 bytes of K, as `wgmma` reads them. Each of `Sharers` thread blocks loads
// its share for all. K-major, it is one box. Otherwise it is a row of boxes, each 64 or 32 wide and all of K deep.
template <class T, bool KMajor, int Extent, int Sharers>
struct SwizzledTile {
  using Element = T;
  static constexpr auto kMajor = KMajor ? cute::SM90::GMMA::Major::K : cute::SM90::GMMA::Major::MN;
  static constexpr int kDepth = 128 / sizeof(T), kBytes = Extent * 128;
  static constexpr int kBoxWidth = KMajor ? Extent : Extent % 64 ? 32 : 64;
  static constexpr int kLineBytes = KMajor ? 128 : kBoxWidth * sizeof(T);
  static constexpr int kSlice = (KMajor ? 32 : 16 * kLineBytes) / 16;  // moves a descriptor on by one MMA's K

  // TMA is three times as slow to fill a row with zeros as to load it, so K-major boxes end with the operand where they
  // can, and the rest of the tile is stale. This gives how many of a tile's lines are loaded, if `left` exist.
  static CUTLASS_DEVICE int lines(Mapped const& from, int left) {
    if (!KMajor) return Extent;
    return from.flags & Mapped::kExact ? min(max(left, 0), Extent) : from.box_bytes / 128 * Sharers;
  }

  // The map for this thread block's share of them, or null if it has none.
  static CUTLASS_DEVICE void const* map(Mapped const& from, int lines, int rank) {
    int mine = KMajor ? lines - (Sharers > 1 ? rank * Extent / Sharers : 0) : Extent;
    bool is_tail = KMajor && from.flags & Mapped::kHasTail && mine < Extent / Sharers;
    return opaque(mine > 0 ? from.map(is_tail) : nullptr);
  }

  template <class F>
  static CUTLASS_DEVICE void load(Mapped const& from, void const* map, Tile<F> const& tile, int index, int k, int rank,
                                  char* to, uint64_t* barrier) {
    if (KMajor && !map) return;
    CUTLASS_PRAGMA_UNROLL
    for (int box = 0; box < Extent; box += kBoxWidth) {
      char* share = to + box * 128 + (Sharers > 1 ? rank * kBoxWidth * 128 / Sharers : 0);
      int skipped = Sharers > 1 ? rank * (KMajor ? Extent : kDepth) / Sharers : 0;
      from.locate(tile, KMajor ? k : index + box, (KMajor ? index : k) + skipped, [&](auto... at) {
        if constexpr (Sharers == 1) cute::SM90_TMA_LOAD::copy(map, barrier, kCacheHint, share, at...);
        else cute::SM90_TMA_LOAD_MULTICAST::copy(map, barrier, (1 << Sharers) - 1, kCacheHint, share, at...);
      });
    }
  }

  static CUTLASS_DEVICE uint64_t descriptor(char const* memory) {
    return swizzled_descriptor(memory, KMajor ? 16 : kBoxWidth * 128, kLineBytes);
  }
};

// Each consumer warp has 16 barriers for its loads, just before the scratch.
using LoadBarrier = cutlass::arch::ClusterTransactionBarrier;
constexpr int kLoadBarrierBytes = 8 * 16 * sizeof(LoadBarrier);

CUTLASS_DEVICE LoadBarrier& load_barrier(char* shared, int warp, int index) {
  return reinterpret_cast<LoadBarrier*>(shared - kLoadBarrierBytes)[16 * warp + index];
}

// A full tensor, with `Depth` fragments in flight, the first of them during the mainloop. `cp.async` would not do:
// it shares a counter with TMA's stores, so that waiting for a store's slot also waits for the loads.
// A fence must part the reads of a slot from TMA's next write. If `Late`, that write waits for the next fragment's
// visit, by when `send_fragments` has had one. If `Ahead`, a fragment reaches registers one visit early, since shared
// memory answers slowly beside `wgmma`.
template <class F, class T, int Offset, int Depth, int FirstBarrier, bool Late, bool Ahead>
struct TmaLoad : Node<F> {
  static constexpr unsigned kCount = F::kChunks * F::kBlocks;
  Mapped const& from;
  typename Slot<T>::Rounded next;

  static CUTLASS_DEVICE Slot<T> slot(Tile<F> const& tile, unsigned fragment) {
    return {tile.scratch() + Offset + fragment % Depth * Slot<T>::kBytes};
  }
  CUTLASS_DEVICE void fetch(Tile<F> const& tile, unsigned fragment) const {
    auto& barrier = load_barrier(tile.shared, tile.warp, FirstBarrier + fragment % Depth);
    barrier.arrive_and_expect_tx(Slot<T>::kBytes);
    from.locate(tile, tile.chunk_col(fragment / F::kBlocks), tile.warp_row(fragment % F::kBlocks), [&](auto... at) {
      auto arrivals = reinterpret_cast<uint64_t*>(&barrier);
      cute::SM90_TMA_LOAD::copy(from.map(), arrivals, kCacheHint, slot(tile, fragment).memory, at...);
    });
  }

  static CUTLASS_DEVICE auto receive(Tile<F>& tile, unsigned fragment) {
    unsigned barrier = FirstBarrier + fragment % Depth;
    load_barrier(tile.shared, tile.warp, barrier).wait(tile.rings.phases >> barrier & 1);
    tile.rings.phases ^= 1 << barrier;
    return slot(tile, fragment).load();
  }

  CUTLASS_DEVICE void begin_tile(Tile<F> const& tile) const {
    if (!cute::elect_one_sync()) return;
    CUTLASS_PRAGMA_UNROLL
    for (int fragment = 0; fragment < Depth; ++fragment) fetch(tile, fragment);
  }
  CUTLASS_DEVICE void begin_pass(Tile<F>& tile) {
    if constexpr (Ahead) next = receive(tile, 0);
  }
  CUTLASS_DEVICE Fragment<Held<T>> visit(Tile<F>& tile, Spot at) {
    unsigned fragment = at.chunk * F::kBlocks + at.block;
    auto refill = [&](unsigned freed) {
      if (freed + Depth < kCount && cute::elect_one_sync()) fetch(tile, freed + Depth);
    };
    if (Late && fragment > 0) refill(fragment - 1);
    auto values = Ahead ? next : receive(tile, fragment);
    if (Ahead && fragment + 1 < kCount) next = receive(tile, fragment + 1);
    if constexpr (!Late) {
      cute::tma_store_fence();
      __syncwarp();
      refill(fragment);
    }
    return Slot<T>::widened(values);
  }
};

// TMA knows where the tensor ends but not where a group does, so a group's last rows go out by plain stores.
template <class F>
struct MappedAndPlain : Mapped { typename F::Access plain; };

// Holds `Copies` fragments. With two, one is written while TMA reads the other.
template <class F, class T, int Offset, int Copies>
struct TmaStore : Node<F> {
  static constexpr int kCopies = Copies;
  Choose<F::kRaggedRows, MappedAndPlain<F>, Mapped> const& to;
  typename Slot<T>::Rounded rounded;

  static CUTLASS_DEVICE Slot<T> slot(Tile<F> const& tile) {
    return {tile.scratch() + Offset + tile.rings.turn % Copies * Slot<T>::kBytes};
  }
  CUTLASS_DEVICE void visit(Tile<F> const&, Spot, Fragment<Held<T>> const& values) { rounded = Slot<T>::round(values); }
  CUTLASS_DEVICE void send(Tile<F> const& tile, Spot at) const {
    to.locate(tile, tile.chunk_col(at.chunk), tile.warp_row(at.block),
              [&](auto... where) { cute::SM90_TMA_STORE::copy(to.map(), slot(tile).memory, where...); });
  }
};

// Starts the copies of the fragment `at`, which is in each store's slot, with one fence for all.
template <class F, class... Stores>
CUTLASS_DEVICE void send_slots(Tile<F>& tile, Spot at, Stores const&... stores) {
  cute::tma_store_fence();
  __syncwarp();
  bool whole = !F::kRaggedRows || tile.has_row(tile.warp_row(at.block) + 15);
  if constexpr (F::kRaggedRows) {
    if (!whole) (drain<true>(stores.slot(tile), tile, at, stores.to.plain), ...);
  }
  if (cute::elect_one_sync()) {
    if (whole) (stores.send(tile, at), ...);
    cute::tma_store_arrive();
  }
  tile.rings.turn ^= 1;
}

// Takes the fragment that each of a tree's `TmaStore`s was just given. The fence waits for writes to shared memory,
// which are slow beside `wgmma`. So with two slots, a fragment is sent only when the next has been computed.
template <class F, class... Stores>
CUTLASS_DEVICE void send_fragments(Tile<F>& tile, Spot at, Stores const&... stores) {
  constexpr bool kLags = ((Stores::kCopies > 1) && ...);
  Spot before = at.block ? Spot{at.chunk, at.block - 1} : Spot{at.chunk - 1, F::kBlocks - 1};
  if (kLags && before.chunk >= 0) send_slots(tile, before, stores...);
  else if (kLags) cute::tma_store_fence();  // which a `Late` load counts on
  cute::tma_store_wait<kLags>();
  __syncwarp();
  (stores.slot(tile).store(stores.rounded), ...);
  if (!kLags || (at.chunk == F::kChunks - 1 && at.block == F::kBlocks - 1)) send_slots(tile, at, stores...);
}

}  // namespace evtc
