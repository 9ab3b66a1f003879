// An operand whose lines are rows of a table, chosen by an index. Hopper's TMA cannot gather, so the rest of the
// producer's warpgroup copies them by `cp.async`, to where TMA would have put them.
#pragma once
#include "tma.cuh"

namespace evtc {

constexpr int kCopyThreads = 96;

template <class Int>
struct Gathered {
  char const* table;
  Int const* index;
  int64_t index_stride;
  unsigned row_bytes;
  int last_row;

  CUTLASS_DEVICE void prefetch() const {}

  CUTLASS_DEVICE Int entry(int line) const { return read<Int>(index + line * index_stride); }
  CUTLASS_DEVICE int row(Int entry) const { return int(min(max(entry, Int(0)), Int(last_row))); }
};

// In place of A's `SwizzledTile`, for 16 bits. Eight threads copy 128 bytes of a line, and so all take twelve lines.
template <class T, bool KMajor, int Extent, class Int>
struct GatheredTile : SwizzledTile<T, KMajor, Extent, 1> {
  using From = Gathered<Int>;
  static constexpr int kLines = KMajor ? Extent : 64, kPass = kCopyThreads / 8, kPasses = (kLines + kPass - 1) / kPass;
  static_assert(sizeof(T) == 2 && Extent % 64 == 0);

  // TMA loads none of it.
  static CUTLASS_DEVICE int lines(From const&, int) { return 0; }
  static CUTLASS_DEVICE void const* map(From const&, int, int) { return nullptr; }
  template <class... Arguments>
  static CUTLASS_DEVICE void load(Arguments const&...) {}

  // Copies a tile's steps. `fill(copy)` waits for the next stage, calls `copy` with it, and signals.
  template <class F, class Fill>
  static CUTLASS_DEVICE void gather(From const& from, Tile<F> const& tile, unsigned thread, Fill fill) {
    int steps = tile.template steps<64>(), k = tile.first_step(steps * 64);
    int line = thread / 8, col = thread % 8 * 8;
    auto copy = [&](char* stage, int pass, char const* source, int row, bool exists) {
      char* to = stage + line * 128 + ((thread ^ line ^ pass * kPass) % 8 * 16) + pass * kPass * 128;
      if (pass < kLines / kPass || line < kLines % kPass)
        copy_async_if(exists, to, source + uint64_t(unsigned(row)) * from.row_bytes);
    };
    if constexpr (KMajor) {  // lines past the last row repeat it
      int rows[kPasses];
      CUTLASS_PRAGMA_UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        rows[pass] = from.row(from.entry(min(tile.row + line + pass * kPass, tile.rows() - 1)));
      CUTLASS_PRAGMA_NO_UNROLL
      for (k += col; steps > 0; --steps, k += 64) {
        fill([&](char* stage) {
          char const* source = opaque(from.table + 2 * int64_t(k));
          CUTLASS_PRAGMA_UNROLL
          for (int pass = 0; pass < kPasses; ++pass) copy(stage, pass, source, rows[pass], k < tile.end_k());
        });
      }
    } else {
      // Each step has new lines, and a lane looks up one of its warp's. Loads return in order, behind the copies that
      // are in flight, so they are made for several steps at once, and as many ahead. Lines outside K's span are zeros.
      constexpr int kAhead = 4;
      int mine = thread / 32 * 4 + thread % 32 / 4 * kPass + thread % 4;
      auto exists = [&](int at) { return at >= tile.first_k() && at < tile.end_k(); };
      Int ahead[kAhead];
      int rows[kAhead];
      auto look_up = [&](int at) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < kAhead; ++i) ahead[i] = exists(at + i * 64) ? from.entry(at + i * 64) : 0;
      };
      look_up(k += mine);
      char const* source = opaque(from.table + 2 * int64_t(col += tile.row));
      CUTLASS_PRAGMA_NO_UNROLL
      for (int step = 0; step < steps; ++step, k += 64) {
        if (step % kAhead == 0) {
          CUTLASS_PRAGMA_UNROLL
          for (int i = 0; i < kAhead; ++i) rows[i] = from.row(ahead[i]);
          look_up(k + kAhead * 64);
        }
        int held = exists(k) ? pick(rows, step % kAhead) : -1, each[kPasses];
        CUTLASS_PRAGMA_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) each[pass] = shuffle(held, pass * 4 + line % 4);
        fill([&](char* stage) {
          CUTLASS_PRAGMA_UNROLL
          for (int pass = 0; pass < kPasses; ++pass) {
            CUTLASS_PRAGMA_UNROLL
            for (int box = 0; box < Extent; box += 64)
              copy(stage + box * 128, pass, source + 2 * box, each[pass], each[pass] >= 0 && tile.has_row(col + box));
          }
        });
      }
    }
  }
};

}  // namespace evtc
