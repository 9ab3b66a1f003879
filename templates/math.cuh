// The primitives of evtc/ir/primitives.py that CUDA lacks, or has only with a stack frame or another meaning.
#pragma once
#include "elements.cuh"
#include "fast_math.cuh"

namespace evtc {

template <class T>
CUTLASS_DEVICE T magnitude(T x) { return x > T(0) ? x : T(T(0) - x); }
CUTLASS_DEVICE float magnitude(float x) { return fabsf(x); }

// Integer division. A kernel divides a tile's padding too, so here a zero divisor gives 0. `Assert` reports it.
template <class T>
CUTLASS_DEVICE T trunc_divide(T a, T b) {
  bool negates = T(-1) < T(0) && b == T(-1);  // the most negative number over -1 would overflow
  T quotient = a / (b == T(0) || negates ? T(1) : b);
  return b == T(0) ? T(0) : negates ? T(0ull - uint64_t(a)) : quotient;
}
template <class T>
CUTLASS_DEVICE T trunc_modulo(T a, T b) { return b == T(0) ? T(0) : T(uint64_t(a) - uint64_t(trunc_divide(a, b)) * b); }
CUTLASS_DEVICE float trunc_divide(float a, float b) { return truncf(divide(a, b)); }
CUTLASS_DEVICE float trunc_modulo(float a, float b) { return fmodf(a, b); }

// Whether truncating rounded the quotient up.
template <class T>
CUTLASS_DEVICE bool overshoots(T rest, T b) { return rest != T(0) && (rest > T(0)) != (b > T(0)); }

template <class T>
CUTLASS_DEVICE T floor_modulo(T a, T b) {
  T rest = trunc_modulo(a, b);
  return overshoots(rest, b) ? T(rest + b) : rest;
}
template <class T>
CUTLASS_DEVICE T floor_divide(T a, T b) { return trunc_divide(a, b) - T(overshoots(trunc_modulo(a, b), b)); }

// From the exact remainder, as Python does: floorf(1 / 0.1f) is 10, but 0.1f goes into 1 only 9 times.
CUTLASS_DEVICE float floor_divide(float a, float b) {
  float rest = fmodf(a, b), plain = divide(a, b);
  float whole = rintf(divide(a - rest, b)) - float(overshoots(rest, b));
  return b == 0.f ? plain : whole == 0.f ? copysignf(0.f, plain) : whole;
}

template <class T>
CUTLASS_DEVICE T power(T base, T exponent) {
  uint64_t result = 1, square = base;
  for (uint64_t bits = exponent > T(0) ? exponent : exponent & 1; bits; bits >>= 1, square *= square) {
    result *= bits & 1 ? square : 1;
  }
  return exponent > T(0) || exponent == T(0) || magnitude(base) == T(1) ? T(result) : T(0);
}
CUTLASS_DEVICE float power(float base, float exponent) { return powf(base, exponent); }

// As in PyTorch, a negative count, or one past the width, shifts everything out.
template <class T>
CUTLASS_DEVICE T shift_left(T x, T n) { return uint64_t(n) < 8 * sizeof(T) ? T(uint64_t(x) << (n & 63)) : T(0); }
template <class T>
CUTLASS_DEVICE T shift_right(T x, T n) { return T(int64_t(x) >> (uint64_t(n) < 8 * sizeof(T) ? int(n) : 63)); }

namespace angle {

// Bits [32 * (word + First) + shift, + 32) of 1 / (2 pi), written with 32 bits before the point. Selects, since an
// indexed array would live in local memory, as that of CUDA's own sinf does.
template <int First>
CUTLASS_DEVICE uint32_t bits(int word, int shift) {
  constexpr uint32_t k[] = {0, 0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
  uint32_t high = k[First], low = k[First + 1];
  CUTLASS_PRAGMA_UNROLL
  for (int i = 1; i <= 4; ++i) {
    high = word >= i ? k[First + i] : high;
    low = word >= i ? k[First + i + 1] : low;
  }
  return __funnelshift_l(low, high, shift);
}

// |x| / (2 pi) modulo 1, in units of 2^-64, for |x| >= 0.5. Bits of 1 / (2 pi) that give whole turns are skipped.
CUTLASS_DEVICE uint64_t turns(float x) {
  uint32_t raw = __float_as_uint(x);
  uint64_t mantissa = (raw & 0x7fffff) | 0x800000;
  int skipped = int(raw >> 23 & 0xff) - 150 + 32, word = skipped >> 5, shift = skipped & 31;
  return (mantissa * bits<0>(word, shift) << 32) + mantissa * bits<1>(word, shift) +
         (mantissa * bits<2>(word, shift) >> 32);
}

// x = quarters * pi / 2 + r, with |r| <= pi / 4.
struct Reduced {
  float sine, cosine;  // of r
  int quarters;

  CUTLASS_DEVICE explicit Reduced(float x) {
    uint64_t whole = turns(x);
    constexpr float kUnit = 1.57079637f * 0x1p-64f, kUnitError = -4.37113883e-8f * 0x1p-64f;
    float rest = float(int64_t(whole << 2)), reduced = fmaf(rest, kUnit, rest * kUnitError);
    int nearest = int((whole + (1ull << 61)) >> 62);
    bool small = fabsf(x) < 0.75f;
    quarters = small ? 0 : x < 0.f ? -nearest : nearest;
    float r = small ? x : fmaf(x, 0.f, x < 0.f ? -reduced : reduced);  // NaN for an infinity
    // Taylor series, whose next terms are below 2^-28.
    float s = r * r, odd = fmaf(s, fmaf(s, fmaf(s, 1.f / 362880, -1.f / 5040), 1.f / 120), -1.f / 6);
    float even = fmaf(s, fmaf(s, fmaf(s, -1.f / 3628800, 1.f / 40320), -1.f / 720), 1.f / 24);
    sine = copysignf(fmaf(r * s, odd, r), r);
    cosine = fmaf(s, fmaf(s, even, -0.5f), 1.f);
  }

  CUTLASS_DEVICE float sine_after(int more) const {
    float y = (quarters + more) & 1 ? cosine : sine;
    return (quarters + more) & 2 ? -y : y;
  }
};

}  // namespace angle

CUTLASS_DEVICE float sine(float x) { return angle::Reduced(x).sine_after(0); }
CUTLASS_DEVICE float cosine(float x) { return angle::Reduced(x).sine_after(1); }
CUTLASS_DEVICE float tangent(float x) {
  angle::Reduced reduced(x);
  return divide(reduced.sine_after(0), reduced.sine_after(1));
}

template <class T>
CUTLASS_DEVICE T relu(T x) { return maximum(x, T(0)); }

CUTLASS_DEVICE float softplus(float x) { return relu(x) + log1pf(expf(-fabsf(x))); }

CUTLASS_DEVICE float silu(float x) { return x * sigmoid(x); }
CUTLASS_DEVICE float silu_slope(float x) {
  float s = sigmoid(x);
  return s * fmaf(x, 1.f - s, 1.f);
}

CUTLASS_DEVICE float normal_cdf(float x) { return fmaf(0.5f, erff(x * 0.707106781f), 0.5f); }
CUTLASS_DEVICE float gelu(float x) { return x * normal_cdf(x); }
CUTLASS_DEVICE float gelu_slope(float x) { return fmaf(x, 0.398942280f * expf(-0.5f * x * x), normal_cdf(x)); }

CUTLASS_DEVICE float gelu_tanh_gate(float x) { return sigmoid(x * fmaf(x * x, fast::kCubic, fast::kLinear)); }
CUTLASS_DEVICE float gelu_tanh(float x) { return x * gelu_tanh_gate(x); }
CUTLASS_DEVICE float gelu_tanh_slope(float x) {
  float s = gelu_tanh_gate(x);
  return fmaf(s * (1.f - s) * x, fmaf(x * x, 3 * fast::kCubic, fast::kLinear), s);
}

namespace fast {

// Near 0 the hardware's error is absolute, so a series takes over.
CUTLASS_DEVICE float expm1(float x) {
  return fabsf(x) < 0x1p-5f ? x * fmaf(x, fmaf(x, 1.f / 6, 0.5f), 1.f) : exp(x) - 1.f;
}
CUTLASS_DEVICE float log1p(float x) {
  return fabsf(x) < 0x1p-5f ? x * fmaf(x, fmaf(x, 1.f / 3, -0.5f), 1.f) : __logf(1.f + x);
}

CUTLASS_DEVICE float softplus(float x) { return relu(x) + log1p(exp(-fabsf(x))); }
CUTLASS_DEVICE float silu(float x) { return x * sigmoid(x); }

}  // namespace fast
}  // namespace evtc
