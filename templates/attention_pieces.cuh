// The small kernels before and after the sweep of attention_dq.cuh.
#pragma once
#include "tile.cuh"

namespace evtc {

// A piece is 64 queries by 64 of a head, as a warpgroup holds it: each thread's first four registers, then its next.
constexpr int kPieceSize = 64 * 64;

// `counts` has the next tile's number, and then how many tiles have added to each piece.
struct Pieces {
  unsigned* counts;
  float const* sums;
  char* dq;
  int64_t row_stride, strides[3];
  unsigned sizes[3], pieces, queries, width, step;
  float scale;
};

CUTLASS_DEVICE void clear_counts(Pieces const& p) {
  follow_previous_kernel();
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i <= p.pieces) p.counts[i] = 0;
}

// A thread block for each piece. A thread takes 8 columns of two rows, which four lanes held.
template <class T>
CUTLASS_DEVICE void round_pieces(Pieces const& p) {
  follow_previous_kernel();
  unsigned steps = (p.queries + p.step - 1) / p.step, half = blockIdx.x % 2 * 64, outer = blockIdx.x / 2 / steps;
  unsigned unit = threadIdx.x % 8, quad = threadIdx.x / 8;
  unsigned row = blockIdx.x / 2 % steps * p.step + (p.step == 128 ? half : 0) + quad / 8 * 16 + quad % 8;
  unsigned col = (p.step == 128 ? 0 : half) + 8 * unit;
  T* to = reinterpret_cast<T*>(p.dq) + row * p.row_stride + col;
  CUTLASS_PRAGMA_UNROLL
  for (int axis = 2; axis >= 0; --axis) to += outer % p.sizes[axis] * p.strides[axis], outer /= p.sizes[axis];
  auto* from = reinterpret_cast<float4 const*>(p.sums + int64_t(blockIdx.x) * kPieceSize) + 128 * unit + 4 * quad;
  bool is_written = p.counts[1 + blockIdx.x];
  Vector<Pair<T>, 4> rows[2];
  CUTLASS_PRAGMA_UNROLL
  for (int lane = 0; lane < 4; ++lane) {
    float4 x = is_written ? from[lane] : float4{};
    rows[0][lane] = narrow<T>(x.x * p.scale, x.y * p.scale), rows[1][lane] = narrow<T>(x.z * p.scale, x.w * p.scale);
  }
  CUTLASS_PRAGMA_UNROLL
  for (int h = 0; h < 2; ++h) write_if(row + 8 * h < p.queries && col < p.width, to + 8 * h * p.row_stride, rows[h]);
}

}  // namespace evtc
