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
// tile's ith row of cells.
struct Listing {
  uint8_t const* cells;
  int* lists;
  int64_t batch_stride, row_stride, col_stride;
  int tiles, tiles_m, pitch, rows, cols, tile_rows, step, of_keys, shift;
};

// A warp for each tile.
CUTLASS_DEVICE void list_steps(Listing const& p) {
  follow_previous_kernel();
  int tile = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (tile >= p.tiles) return;
  int row = tile % p.tiles_m * p.tile_rows, end = min(row + p.tile_rows, p.rows), count = 0;
  uint8_t const* cells = p.cells + tile / p.tiles_m * p.batch_stride;
  int* list = p.lists + int64_t(tile) * p.pitch;
  Reach reach(p.of_keys, row, end, p.cols, p.shift, p.step);
  for (int first = 0; first < reach.steps; first += 32) {
    int col = reach.col + (first + lane) * p.step, plain = 0;
    bool is_taken = false;
    if (first + lane < reach.steps) {
      int left = col / kCell, right = (min(col + p.step, p.cols) - 1) / kCell;  // a step meets two cells at most
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        int64_t line = min(row + i * kCell, end - 1) / kCell * p.row_stride;
        int state = cells[line + left * p.col_stride] & cells[line + right * p.col_stride];
        is_taken |= !(state & kHidden), plain |= bool(state & kPlain) << i;
      }
    }
    unsigned taken = __ballot_sync(0xffffffff, is_taken);
    if (is_taken) list[1 + count + __popc(taken & ((1u << lane) - 1))] = col | plain;
    count += __popc(taken);
  }
  if (lane == 0) list[0] = max(count, 1);
  if (lane == 0 && count == 0) list[1] = reach.col;
}

}  // namespace evtc
