// Hopper's copy engine: operand tiles in, and the visitor node that sends fragments out.
#pragma once
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>

#include "staged.cuh"

namespace evtc {

// A tensor map over (inner, outer, *batch). Batch axes that the tensor is broadcast along have size 1 and no bit.
struct alignas(64) Mapped {
  char map[128];
  unsigned batch_mask, box_bytes;

  // Calls `copy` with all of the map's coordinates.
  template <class F, class Copy>
  CUTLASS_DEVICE void locate(Tile<F> const& tile, int inner, int outer, Copy copy) const {
    auto at = [&](int axis) { return batch_mask >> axis & 1 ? tile.batch[axis] : 0; };
    if constexpr (F::kBatch == 0) copy(inner, outer);
    if constexpr (F::kBatch == 1) copy(inner, outer, at(0));
    if constexpr (F::kBatch == 2) copy(inner, outer, at(0), at(1));
    if constexpr (F::kBatch == 3) copy(inner, outer, at(0), at(1), at(2));
  }
};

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

  // TMA is slow to fill rows with zeros, so a lone K-major box ends with the operand. The rest of the tile is stale.
  static CUTLASS_DEVICE unsigned arriving(Mapped const& from) { return from.box_bytes * Sharers * (Extent / kBoxWidth); }

  template <class F>
  static CUTLASS_DEVICE void load(Mapped const& from, Tile<F> const& tile, int index, int k, int rank, char* to,
                                  uint64_t* barrier) {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    CUTLASS_PRAGMA_UNROLL
    for (int box = 0; box < Extent; box += kBoxWidth) {
      char* share = to + box * 128 + (Sharers > 1 ? rank * kBoxWidth * 128 / Sharers : 0);
      int skipped = Sharers > 1 ? rank * (KMajor ? Extent : kDepth) / Sharers : 0;
      from.locate(tile, KMajor ? k : index + box, (KMajor ? index : k) + skipped, [&](auto... at) {
        if constexpr (Sharers == 1) cute::SM90_TMA_LOAD::copy(from.map, barrier, kHint, share, at...);
        else cute::SM90_TMA_LOAD_MULTICAST::copy(from.map, barrier, (1 << Sharers) - 1, kHint, share, at...);
      });
    }
  }

  static CUTLASS_DEVICE uint64_t descriptor(char const* memory) {
    cute::GmmaDescriptor d;
    d.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(memory) >> 4;
    d.bitfield.leading_byte_offset_ = KMajor ? 1 : kBoxWidth * 128 / 16;
    d.bitfield.stride_byte_offset_ = 8 * kLineBytes / 16;
    d.bitfield.layout_type_ = uint8_t(kLineBytes == 128 ? cute::SM90::GMMA::LayoutType::B128 : cute::SM90::GMMA::LayoutType::B64);
    return d.desc_;
  }
};

// All of a tree's stores share one ring, of `Slots` slots, at the start of the warp's scratch.
template <class F, class T, int Slots, int SlotBytes>
struct TmaStore : Node<F> {
  Mapped const& to;

  CUTLASS_DEVICE void visit(Tile<F>& tile, Spot at, Fragment<Held<T>> const& values) const {
    Slot<T> slot{tile.scratch() + tile.turn * SlotBytes};
    tile.turn = unsigned(tile.turn + 1) % Slots;
    auto rounded = Slot<T>::round(values);
    cute::tma_store_wait<Slots - 1>();
    __syncwarp();
    slot.store(rounded);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      to.locate(tile, tile.chunk_col(at.chunk), tile.warp_row(at.block),
                [&](auto... where) { cute::SM90_TMA_STORE::copy(to.map, slot.memory, where...); });
      cute::tma_store_arrive();
    }
  }
};

}  // namespace evtc
