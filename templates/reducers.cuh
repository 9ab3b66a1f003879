// The kinds of reduction. Each is a state that `add`s values and `merge`s with another, in the order given.
#pragma once
#include "elements.cuh"
#include "fast_math.cuh"

namespace evtc {

template <class T>
CUTLASS_DEVICE T lowest() {
  if constexpr (same<T, float>) return __uint_as_float(0xff800000);
  else return same<T, bool> || same<T, uint8_t> ? T(0) : T(uint64_t(1) << (8 * sizeof(T) - 1));
}
template <class T>
CUTLASS_DEVICE T highest() {
  if constexpr (same<T, float>) return -lowest<float>();
  else return T(~int64_t(lowest<T>()));
}

// A reduction whose state is its result so far.
template <class T, class Op>
struct Fold {
  using Value = T;
  static constexpr int kOutputs = 1;
  T state;

  static CUTLASS_DEVICE Fold empty() { return {Op::template identity<T>()}; }
  CUTLASS_DEVICE Fold merge(Fold other) const { return {T(Op::apply(state, other.state))}; }
  template <int N>
  CUTLASS_DEVICE Fold add(T const (&values)[N], bool const (&valid)[N]) const {
    if constexpr (N == 2) {  // two predicated instructions, where the tree would also take two selects
      Fold first = valid[0] ? merge({values[0]}) : *this;
      return valid[1] ? first.merge({values[1]}) : first;
    }
    T tree[N];
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) tree[i] = valid[i] ? values[i] : empty().state;
    CUTLASS_PRAGMA_UNROLL
    for (int i = N - 1; i > 0; --i) tree[(i - 1) / 2] = Op::apply(tree[(i - 1) / 2], tree[i]);
    return merge({tree[0]});
  }
  CUTLASS_DEVICE T result() const { return state; }
  CUTLASS_DEVICE T output(int) const { return state; }
};

struct Plus {
  template <class T> static CUTLASS_DEVICE T identity() { return T(0); }
  template <class T> static CUTLASS_DEVICE T apply(T a, T b) { return a + b; }
};
struct Times {
  template <class T> static CUTLASS_DEVICE T identity() { return T(1); }
  template <class T> static CUTLASS_DEVICE T apply(T a, T b) { return a * b; }
};
struct Greatest {
  template <class T> static CUTLASS_DEVICE T identity() { return lowest<T>(); }
  template <class T> static CUTLASS_DEVICE T apply(T a, T b) { return maximum(a, b); }
};
struct Least {
  template <class T> static CUTLASS_DEVICE T identity() { return highest<T>(); }
  template <class T> static CUTLASS_DEVICE T apply(T a, T b) { return minimum(a, b); }
};

// In one pass. `peak` is the maximum so far, kept finite so that infinities and NaN show in `total` alone.
struct LogSumExp {
  using Value = float;
  static constexpr int kOutputs = 1;
  float peak, total;

  // This is `expf` without its range reduction, which only terms too small to count would need.
  static CUTLASS_DEVICE float exp(float x) { return hardware::exp2(x * kLog2e); }
  static CUTLASS_DEVICE LogSumExp empty() { return {-kLargest, 0.f}; }
  CUTLASS_DEVICE LogSumExp merge(LogSumExp other) const {
    float top = fmaxf(peak, other.peak);
    return {top, __fmul_rn(total, exp(peak - top)) + __fmul_rn(other.total, exp(other.peak - top))};
  }
  template <int N>
  CUTLASS_DEVICE LogSumExp add(float const (&values)[N], bool const (&valid)[N]) const {
    float masked[N], tree[N], sum = 0.f;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) tree[i] = masked[i] = valid[i] ? values[i] : lowest<float>();
    CUTLASS_PRAGMA_UNROLL
    for (int i = N - 1; i > 0; --i) tree[(i - 1) / 2] = fmaxf(tree[(i - 1) / 2], tree[i]);
    float top = fminf(fmaxf(peak, tree[0]), kLargest);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) sum += exp(masked[i] - top);
    return {top, fmaf(total, exp(peak - top), sum)};
  }
  CUTLASS_DEVICE float result() const { return peak + logf(total); }
  CUTLASS_DEVICE float output(int) const { return result(); }
};

// The sum of exp(x - peak), where the peak is the maximum, or the lowest float if that is more.
struct SumExp {
  using Value = float;
  static constexpr int kOutputs = 2;
  float peak, total;

  static CUTLASS_DEVICE SumExp empty() { return {-kLargest, 0.f}; }
  CUTLASS_DEVICE SumExp merge(SumExp other) const {
    LogSumExp both = LogSumExp{peak, total}.merge({other.peak, other.total});
    return {both.peak, both.total};
  }
  template <int N>
  CUTLASS_DEVICE SumExp add(float const (&values)[N], bool const (&valid)[N]) const {
    float top = Fold<float, Greatest>{peak}.add(values, valid).result(), sum = 0.f;
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) sum += LogSumExp::exp(__fsub_rn(valid[i] ? values[i] : lowest<float>(), top));
    return {top, fmaf(total, LogSumExp::exp(peak - top), sum)};
  }
  CUTLASS_DEVICE float result() const { return total; }
  CUTLASS_DEVICE float output(int i) const { return i == 0 ? peak : total; }
};

// The sum of x - peak, with the same peak.
struct SumGap {
  using Value = float;
  static constexpr int kOutputs = 3;
  float count, peak, total;

  static CUTLASS_DEVICE SumGap empty() { return {0.f, -kLargest, 0.f}; }
  CUTLASS_DEVICE float from(float top) const { return count > 0.f ? fmaf(count, peak - top, total) : 0.f; }
  CUTLASS_DEVICE SumGap merge(SumGap other) const {
    float top = maximum(peak, other.peak);
    return {count + other.count, top, from(top) + other.from(top)};
  }
  template <int N>
  CUTLASS_DEVICE SumGap add(float const (&values)[N], bool const (&valid)[N]) const {
    float top = Fold<float, Greatest>{peak}.add(values, valid).result();
    SumGap both = {count, top, from(top)};
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) both.count += valid[i], both.total += valid[i] ? __fsub_rn(values[i], top) : 0.f;
    return both;
  }
  CUTLASS_DEVICE float result() const { return total; }
  CUTLASS_DEVICE float output(int i) const { return i == 0 ? count : i == 1 ? peak : total; }
};

// The sum of exp(x - peak) * (x - peak), with the same peak. As in eager, an x of -inf makes it NaN.
struct SumExpGap {
  using Value = float;
  static constexpr int kOutputs = 3;
  float peak, weight, total;

  static CUTLASS_DEVICE SumExpGap empty() { return {-kLargest, 0.f, 0.f}; }
  CUTLASS_DEVICE SumExpGap from(float top) const {
    float drop = fmaxf(peak - top, -kLargest), factor = LogSumExp::exp(drop);
    return {top, __fmul_rn(weight, factor), fmaf(weight * factor, drop, total * factor)};
  }
  CUTLASS_DEVICE SumExpGap merge(SumExpGap other) const {
    float top = maximum(peak, other.peak);
    SumExpGap a = from(top), b = other.from(top);
    return {top, a.weight + b.weight, a.total + b.total};
  }
  template <int N>
  CUTLASS_DEVICE SumExpGap add(float const (&values)[N], bool const (&valid)[N]) const {
    SumExpGap both = from(Fold<float, Greatest>{peak}.add(values, valid).result());
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) {
      float gap = __fsub_rn(values[i], both.peak), term = LogSumExp::exp(gap);
      if (valid[i]) both.weight += term, both.total = fmaf(term, gap, both.total);
    }
    return both;
  }
  CUTLASS_DEVICE float result() const { return total; }
  CUTLASS_DEVICE float output(int i) const { return i == 0 ? peak : i == 1 ? weight : total; }
};

// The sum of squared deviations from the mean, merged by Chan's formula.
struct Deviations {
  using Value = float;
  static constexpr int kOutputs = 3;
  float count, mean, squares;

  static CUTLASS_DEVICE Deviations empty() { return {0.f, 0.f, 0.f}; }
  CUTLASS_DEVICE Deviations merge(Deviations other) const {
    float both = count + other.count, share = divide(other.count, fmaxf(both, 1.f)), gap = other.mean - mean;
    return {both, fmaf(gap, share, mean), squares + other.squares + gap * (count * share) * gap};
  }
  template <int N>
  CUTLASS_DEVICE Deviations add(float const (&values)[N], bool const (&valid)[N]) const {
    Deviations these = empty();
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) these.count += valid[i], these.mean += valid[i] ? values[i] : 0.f;
    these.mean = divide(these.mean, fmaxf(these.count, 1.f));
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < N; ++i) {
      float gap = valid[i] ? values[i] - these.mean : 0.f;
      these.squares += gap * gap;
    }
    return merge(these);
  }
  CUTLASS_DEVICE float result() const { return squares; }
  CUTLASS_DEVICE float output(int i) const { return i == 0 ? count : i == 1 ? mean : squares; }
};

}  // namespace evtc
