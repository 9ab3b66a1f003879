// Which steps each tile of a sweep takes. Under a modifier's mask, a small kernel first lists them.
#pragma once
#include "tile.cuh"

namespace evtc {

// The columns that a causal mask leaves to the rows from `row` to `end`, in whole steps. There is always one.
struct Reach {
  int col, steps;

  CUTLASS_DEVICE Reach(bool of_keys, int row, int end, int cols, int shift, int step) {
    col = of_keys ? min(max(row - shift, 0), cols - 1) / step * step : 0;
    steps = (max((of_keys ? cols : min(end + shift, cols)) - col, 1) + step - 1) / step;
  }
};

// As in ir/sweep.py.
constexpr int kCell = 64, kHidden = 1, kPlain = 2;

// A tile's list has its length, and then each step's first column. To that is added bit i, if the step is plain in the
// tile's ith row of cells. With `ranks`, a second part says, for every step that there is, how many earlier tiles take
// it too; or -1, if this one has nothing to add there.
struct Listing {
  uint8_t const* cells;
  int* lists;
  int64_t batch_stride, row_stride, col_stride;
  int batches, tiles_m, pitch, rows, cols, tile_rows, step, of_keys, ranks, shift;

  CUTLASS_DEVICE int end(int tile) const { return min((tile + 1) * tile_rows, rows); }
  CUTLASS_DEVICE Reach reach(int tile) const { return {bool(of_keys), tile * tile_rows, end(tile), cols, shift, step}; }
  CUTLASS_DEVICE int* list(int batch, int tile) const { return lists + (int64_t(batch) * tiles_m + tile) * pitch; }

  // The step's entry, or -1 if it is skipped. It meets two cells at most, each way.
  CUTLASS_DEVICE int entry(int batch, int tile, int col) const {
    if (tile >= tiles_m || col < reach(tile).col || col >= reach(tile).col + reach(tile).steps * step) return -1;
    int left = col / kCell, right = (min(col + step, cols) - 1) / kCell, all = kHidden;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 2; ++i) {
      auto* line = cells + batch * batch_stride + min(tile * tile_rows + i * kCell, end(tile) - 1) / kCell * row_stride;
      int state = line[left * col_stride] & line[right * col_stride];
      all &= state, col |= bool(state & kPlain) << i;
    }
    return all ? -1 : col;
  }
};

// Calls `take(i, entry, how many before it are not -1)` for the `size` entries that `find(i)` gives, and counts those.
template <class Find, class Take>
CUTLASS_DEVICE int scan_entries(int size, Find find, Take take) {
  int count = 0, lane = threadIdx.x % 32;
  for (int i = lane; i - lane < size; i += 32) {
    int entry = find(i);
    unsigned taken = __ballot_sync(0xffffffff, entry >= 0);
    if (i < size) take(i, entry, count + __popc(taken & ((1u << lane) - 1)));
    count += __popc(taken);
  }
  return count;
}

// A warp for each tile, and then one for each of the `ranks` steps.
CUTLASS_DEVICE void list_steps(Listing const& p) {
  follow_previous_kernel();
  int warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  int batch = warp / (p.tiles_m + p.ranks), tile = warp % (p.tiles_m + p.ranks), step = tile - p.tiles_m;
  if (batch >= p.batches) return;
  if (step >= 0) {
    scan_entries(p.tiles_m, [&](int i) { return p.entry(batch, i, step * p.step); },
                 [&](int i, int entry, int rank) { p.list(batch, i)[1 + p.ranks + step] = entry < 0 ? -1 : rank; });
    return;
  }
  Reach reach = p.reach(tile);
  int* list = p.list(batch, tile);
  int count = scan_entries(reach.steps, [&](int i) { return p.entry(batch, tile, reach.col + i * p.step); },
                           [&](int, int entry, int place) { if (entry >= 0) list[1 + place] = entry; });
  if (threadIdx.x % 32) return;
  list[0] = max(count, 1);
  if (count == 0) list[1] = reach.col;
}

}  // namespace evtc
