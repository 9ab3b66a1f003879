// Attention's forward and backward, for any GPU. Both are sweeps (see ir/sweep.py): a tile's rows stay resident, the
// other side's stream past them a step at a time, and a visitor tree turns each step's products into weights.
//
// An engine moves the operands and multiplies them. For pair I of operands it has:
//   wait<I>, release<I>        the next streamed tile has arrived, or is no longer needed
//   multiply<I>(product)       resident times streamed, transposed
//   accumulate<I>(sum, by)     weights in registers times streamed
// Its `tiles` say which come to this thread block, as `Scheduler` does.
// Its MMAs may be asynchronous: `issue` starts a batch, and `settle<N>` waits for all but the last N.
#pragma once
#include "attention_nodes.cuh"
#include "attention_steps.cuh"

namespace evtc {

enum class Kind { kForward, kQueries, kKeys };

// Each pair's head size, rounded up, and the type that its sum is stored in, or void.
template <class T, Kind K, int Parts, int Width0, int Width1, class Sum0, class Sum1>
struct SweepShape {
  using Element = T;
  static constexpr Kind kKind = K;
  static constexpr int kParts = Parts;
  template <int I> static constexpr int kWidth = I ? Width1 : Width0;
  template <int I> using Sum = Choose<bool(I), Sum1, Sum0>;
  template <int I> static constexpr bool kSums = !same<Sum<I>, void>;
};

// A tile's steps, for each of `heads` query heads from `head` on: those of its list, or else from `first` on.
// With dq, they are taken backwards: under a causal mask or a window, no tile then gets ahead of the one before it.
template <class Tree>
struct Course {
  int first, steps, head, heads;
  int const* list;
  int entries;  // a lane's share of the next 32

  // In each round, every head takes `span` steps. If each took all its steps at once, a short tile with dq would wait
  // at every head for the longer one that it follows.
  CUTLASS_DEVICE int rounds() const { return Tree::kHeadsInner ? steps : 1; }
  CUTLASS_DEVICE int span() const { return Tree::kHeadsInner ? 1 : steps; }
  CUTLASS_DEVICE int place(int number) const { return Tree::kHasDq ? steps - 1 - number : number; }
  CUTLASS_DEVICE int col(int number) const {
    return Tree::kListed ? list[1 + place(number)] & ~3 : first + place(number) * Tree::F::kCols;
  }
  // By a whole warp. Moves to a step, starts its loads, and says whether it is plain.
  CUTLASS_DEVICE bool enter(Tree& tree, Tile<typename Tree::F>& tile, int number) {
    if (Tree::kListed && number % 32 == 0) entries = list[1 + place(min(number + tile.lane(), steps - 1))];
    int entry = Tree::kListed ? shuffle(entries, number) : 0;
    bool is_plain = entry >> tile.warp / 4 & 1;
    tile.col = Tree::kListed ? entry & ~3 : col(number);
    with_pass<Tree>(is_plain, [&](auto pass) { tree.each(pass, [&](auto& node) { begin_step(node, tile); }); });
    return is_plain;
  }
};

// Calls `run(course)` for each of this thread block's tiles. Under a mask, long and short tiles go in pairs:
// a head then has only `tiles_n` places for its `tiles_m` tiles. With dq, a `band` of heads take turns instead, so that
// each tile starts a little after the one that it has to follow.
template <class Tree, bool Producer, class Tiles, class Run>
CUTLASS_DEVICE void each_tile(typename Tree::Params const& params, Tile<typename Tree::F>& tile, Tiles& tiles,
                              Run run) {
  using F = typename Tree::F;
  constexpr bool kKeys = Tree::Shape::kKind == Kind::kKeys;
  auto const& problem = params.problem;
  CUTLASS_PRAGMA_NO_UNROLL
  for (unsigned second = 0; tiles.index < problem.tiles;) {
    unsigned outer = tiles.index / problem.tiles_n, place = tiles.index - outer * problem.tiles_n;
    if constexpr (Tree::kHasDq) {
      unsigned start = outer - outer % problem.band, rest = tiles.index - start * problem.tiles_n;
      unsigned height = min(problem.band, problem.tiles / problem.tiles_n - start);
      place = rest / height, tile.number = outer = start + rest - place * height;
    }
    unsigned partner = problem.tiles_m - 1 - place;
    CUTLASS_PRAGMA_UNROLL
    for (int axis = F::kBatch - 1; axis > 0; --axis) {
      tile.batch[axis] = outer % problem.fold_and_batch[1 + axis];
      outer /= problem.fold_and_batch[1 + axis];
    }
    tile.batch[0] = outer, tile.row = (second ? partner : place) * F::kRows;
    Reach reach(kKeys, tile.row, min(tile.row + F::kRows, problem.rows), problem.cols, params.shift, F::kCols);
    int heads = kKeys ? problem.fold_and_batch[0] : 1;
    Course<Tree> course{reach.col, reach.steps, tile.batch[F::kBatch - 1] * heads, heads};
    if constexpr (Tree::kListed) {
      course.list = tile.template matrix<int>(params.lists) + (second ? partner : place) * params.lists.row;
      course.steps = Producer ? *course.list : shuffle(*course.list, 0);
    }
    run(course);
    second = !Tree::kHasDq && !second && partner >= problem.tiles_n;
    if (!second) tiles.template advance<Producer>(Producer);
  }
}

// The same place in an operand of which each head serves `group` query heads.
template <class F>
CUTLASS_DEVICE Tile<F> at_head(Tile<F> tile, unsigned head, unsigned group) {
  tile.batch[F::kBatch - 1] = head / group;
  return tile;
}

// Which of a thread's points in this step count: key j is visible to query i if j <= i + shift.
template <class Tree>
struct Visible {
  using F = typename Tree::F;
  static constexpr bool kKeys = Tree::Shape::kKind == Kind::kKeys;
  int low[2], high[2];

  // The same throughout a warp.
  static CUTLASS_DEVICE bool is_all(Tile<F> const& tile, int shift) {
    int row = tile.warp_row(0), end = tile.col + F::kCols;
    if (Tree::kHasDq && !tile.has_row(row + 15)) return false;
    return end <= tile.cols() && (kKeys ? row + 15 - shift <= tile.col : end - 1 <= row + shift);
  }
  CUTLASS_DEVICE Visible(Tile<F> const& tile, int shift) {
    CUTLASS_PRAGMA_UNROLL
    for (int h = 0; h < 2; ++h) {
      int row = tile.row_of(0, h), first = tile.col_of(0, 0);
      low[h] = kKeys ? row - shift - first : 0;
      high[h] = (kKeys ? tile.cols() : min(row + shift + 1, tile.cols())) - first;
      if (Tree::kHasDq && !tile.has_row(row)) high[h] = 0;
    }
  }
  // Of an MMA's register i.
  CUTLASS_DEVICE bool operator()(int i) const {
    int h = i / 2 % 2, col = i / 4 * 8 + i % 2;
    return low[h] <= col && col < high[h];
  }
};

// One step's weights as an MMA's first operand. It has the layout of a result, two registers to a word.
template <class Tree>
struct Weights {
  static constexpr int kWords = Tree::F::kCols / 4;
  uint32_t words[kWords];

  CUTLASS_DEVICE void set(int word, float a, float b) {
    words[word] = bit_cast<uint32_t>(narrow<typename Tree::Shape::Element>(a, b));
  }
  CUTLASS_DEVICE void set(int chunk, Fragment<float> const& values) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; i += 2) set(Tree::Product::place(chunk, i) / 2, values[i], values[i + 1]);
  }
  CUTLASS_DEVICE void keep(Visible<Tree> const& visible) {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] &= (visible(2 * i) ? 0xffffu : 0) | (visible(2 * i + 1) ? ~0xffffu : 0);
  }
};

// Writes the sum of pair I, with each of a thread's two rows times its factor; or else what rounding takes from that.
template <int I, class Tree, class Engine, bool Residual = false, class F, int N>
CUTLASS_DEVICE void store_sum(typename Tree::Params const& params, Tile<F> const& tile, float const (&sum)[N],
                              float const (&factors)[2]) {
  typename F::Problem extent = {tile.rows(), params.widths[I]};
  Tile<F> place{extent, tile.shared, tile.warp};
  place.row = tile.row;
  CUTLASS_PRAGMA_UNROLL
  for (int axis = 0; axis < F::kBatch; ++axis) place.batch[axis] = tile.batch[axis];
  using T = typename Tree::Shape::template Sum<I>;
  typename Engine::template Store<T> store{{}, params.sums[I + Residual]};
  CUTLASS_PRAGMA_UNROLL
  for (int chunk = 0; chunk < N / 16; ++chunk) {
    Fragment<float> values;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 16; ++i) values[i] = sum[16 * chunk + Tree::Product::place(0, i)] * factors[i / 8];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; Residual && i < 16; i += 2) {
      Pair<float> rounded = widen(narrow<T>(values[i], values[i + 1]));
      values[i] -= rounded[0], values[i + 1] -= rounded[1];
    }
    store.visit(place, Spot{chunk, 0}, values);
  }
  __syncwarp();  // the next tile's loads may land in the same scratch
}

// The running softmax of a thread's two rows. The peak is subtracted before any scaling, so that a row of huge
// negative scores, as an additive mask gives, keeps its weights.
struct Softmax {
  float peak[2] = {-kLargest, -kLargest}, total[2] = {}, shrink[2];

  // Turns scores into weights.
  template <int N>
  CUTLASS_DEVICE void add(float (&scores)[N]) {
    CUTLASS_PRAGMA_UNROLL
    for (int h = 0; h < 2; ++h) {
      float tops[2] = {peak[h], peak[h]};
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < N / 2; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2 * 4 + 2 * h + i % 2]);
      float top = fmaxf(tops[0], tops[1]);
      top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 1));
      top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, 2));
      shrink[h] = LogSumExp::exp(peak[h] - top), peak[h] = top, total[h] *= shrink[h];
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) total[i / 2 % 2] += scores[i] = LogSumExp::exp(__fsub_rn(scores[i], peak[i / 2 % 2]));
  }
  template <int N>
  CUTLASS_DEVICE void rescale(float (&sum)[N]) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) sum[i] *= shrink[i / 2 % 2];
  }
};

// A step's softmax runs under the MMAs that apply the weights of the step before.
template <class Tree, class Engine>
CUTLASS_DEVICE void forward(Engine& engine, typename Tree::Params const& params, Tile<typename Tree::F>& tile,
                            Course<Tree> course) {
  constexpr int kCols = Tree::F::kCols;
  Tree tree{params};
  Softmax softmax;
  Weights<Tree> weights;
  float sum[Tree::Shape::template kWidth<1> / 2] = {};
  auto apply_weights = [&] {
    softmax.rescale(sum);
    engine.template wait<1>();
    engine.issue([&] { engine.template accumulate<1>(sum, weights.words); }, sum);
  };
  auto step = [&](int number, auto later) {
    bool is_plain = course.enter(tree, tile, number);
    typename Tree::Product product;
    engine.template wait<0>();
    engine.take_turn();
    engine.issue([&] { engine.template multiply<0>(product.registers[0]); });
    if constexpr (later) apply_weights();
    engine.pass_turn();
    engine.template settle<later>(product.registers[0]);
    engine.template release<0>();
    if (number == course.steps - 1) engine.release_resident();

    float scores[kCols / 2];
    with_pass<Tree>(is_plain, [&](auto pass) {
      visit_step(tree, pass, tile, product, [&](int chunk) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < 16; ++i) scores[Tree::Product::place(chunk, i)] = tree.handed1()[i];
      });
    });
    if (!Visible<Tree>::is_all(tile, params.shift)) {
      Visible<Tree> visible(tile, params.shift);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kCols / 2; ++i) scores[i] = visible(i) ? scores[i] : lowest<float>();
    }
    softmax.add(scores);
    if constexpr (later) {
      engine.finish_first(scores);
      engine.template settle<0>(sum);
      engine.template release<1>();
    }
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kCols / 4; ++i) weights.set(i, scores[2 * i], scores[2 * i + 1]);
  };

  tree.each([&](auto& node) { begin_rows(node, tile); });
  engine.begin(tile, course);
  step(0, cute::false_type{});
  CUTLASS_PRAGMA_NO_UNROLL
  for (int number = 1; number < course.steps; ++number) step(number, cute::true_type{});
  apply_weights();

  float factors[2];
  CUTLASS_PRAGMA_UNROLL
  for (int h = 0; h < 2; ++h) {
    float total = merge_lanes<4>(Fold<float, Plus>{softmax.total[h]}).result();
    factors[h] = total == 0.f ? 0.f : divide(1.f, total);
    store_for_row(tile, params.statistics[0], h, softmax.peak[h]);
    store_for_row(tile, params.statistics[1], h, log2f(factors[h]));
    if constexpr (sizeof(params.statistics) > 2 * sizeof(params.statistics[0]))
      store_for_row(tile, params.statistics[2], h, softmax.peak[h] + (softmax.peak[h] > kLargest ? 0.f : logf(total)));
  }
  engine.template settle<0>(sum);
  engine.template release<1>();
  store_sum<1, Tree, Engine>(params, tile, sum, factors);
  if constexpr (sizeof(params.sums) > 2 * sizeof(params.sums[0]))
    store_sum<1, Tree, Engine, true>(params, tile, sum, factors);
}

// A backward step's weights, for the first sum and the second.
template <bool First, bool Second, class Tree>
CUTLASS_DEVICE void weigh(Tree& tree, Tile<typename Tree::F>& tile, typename Tree::Product const& product,
                          bool is_plain, Weights<Tree> (&weights)[2]) {
  with_pass<Tree>(is_plain, [&](auto pass) {
    visit_step(tree, pass, tile, product, [&](int chunk) {
      if constexpr (First) weights[0].set(chunk, tree.handed0());
      if constexpr (Second) weights[1].set(chunk, tree.handed1());
    });
  });
  if ((First || Second) && !Visible<Tree>::is_all(tile, tree.params.shift)) {
    Visible<Tree> visible(tile, tree.params.shift);
    weights[0].keep(visible), weights[1].keep(visible);
  }
}

// A backward's steps, for each of the heads that share its tile.
template <class Tree, class Run>
CUTLASS_DEVICE void each_step(typename Tree::Params const& params, Tile<typename Tree::F>& tile, Course<Tree>& course,
                              Run run) {
  int& head = tile.batch[Tree::F::kBatch - 1];
  int stored_head = head;
  __builtin_assume(course.steps > 0);
  CUTLASS_PRAGMA_NO_UNROLL
  for (int round = 0; round < course.rounds(); ++round) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int heads_left = course.heads; heads_left > 0; --heads_left) {
      head = course.head + course.heads - heads_left;
      Tree tree{params};
      tree.each([&](auto& node) { begin_rows(node, tile); });
      CUTLASS_PRAGMA_NO_UNROLL
      for (int number = round; number < round + course.span(); ++number)
        run(tree, course.enter(tree, tile, number), heads_left == 1 && number == course.steps - 1);
      tree.each([&](auto& node) { end_rows(node, tile); });
    }
  }
  head = stored_head;
}

template <class Tree, class Engine>
CUTLASS_DEVICE void backward(Engine& engine, typename Tree::Params const& params, Tile<typename Tree::F>& tile,
                             Course<Tree> course) {
  using F = typename Tree::F;
  using Shape = typename Tree::Shape;
  constexpr bool kFirst = Shape::template kSums<0>, kSecond = Shape::template kSums<1>;
  float first[kFirst ? Shape::template kWidth<0> / 2 : 1] = {};
  float second[kSecond ? Shape::template kWidth<1> / 2 : 1] = {};
  engine.begin(tile, course);
  each_step<Tree>(params, tile, course, [&](Tree& tree, bool is_plain, bool is_last) {
    typename Tree::Product product;
    engine.template wait<0>();
    engine.template wait<1>();
    engine.take_turn();
    engine.issue([&] {
      engine.template multiply<0>(product.registers[0]);
      if constexpr (Shape::kParts > 1) engine.template multiply<1>(product.registers[0] + F::kCols / 2);
    });
    engine.pass_turn();
    engine.template settle<0>(product.registers[0]);
    if constexpr (!kFirst) engine.template release<0>();
    if constexpr (!kSecond) engine.template release<1>();
    if (is_last) engine.release_resident();

    Weights<Tree> weights[2] = {};
    weigh<kFirst, kSecond>(tree, tile, product, is_plain, weights);
    if constexpr (kFirst || kSecond) {
      auto accumulate = [&] {
        if constexpr (kFirst) engine.template accumulate<0>(first, weights[0].words);
        if constexpr (kSecond) engine.template accumulate<1>(second, weights[1].words);
      };
      engine.issue(accumulate, first, second);
      engine.template settle<0>(first, second);
      if constexpr (kFirst) engine.template release<0>();
      if constexpr (kSecond) engine.template release<1>();
    }
  });
  if constexpr (kFirst) store_sum<0, Tree, Engine>(params, tile, first, {params.scale, params.scale});
  if constexpr (kSecond) store_sum<1, Tree, Engine>(params, tile, second, {1.f, 1.f});
}

template <class Tree, class Engine>
CUTLASS_DEVICE void sweep(Engine& engine, typename Tree::Params const& params, Tile<typename Tree::F>& tile) {
  each_tile<Tree, false>(params, tile, engine.tiles, [&](Course<Tree> course) {
    if constexpr (Tree::Shape::kKind == Kind::kForward) forward<Tree>(engine, params, tile, course);
    else backward<Tree>(engine, params, tile, course);
  });
}

}  // namespace evtc
