// Arithmetic for the element loop. None of it branches: one warp a scheduler runs an epilogue, so its only
// parallelism is among a fragment's elements, and a branch for each element would put them in single file.
#pragma once
#include <cutlass/numeric_conversion.h>

namespace evtc {

constexpr float kLog2e = 1.44269504f;
constexpr float kLargest = 3.40282347e38f;

template <class T>
CUTLASS_DEVICE T maximum(T a, T b) { return a > b ? a : b; }
template <class T>
CUTLASS_DEVICE T minimum(T a, T b) { return a < b ? a : b; }
CUTLASS_DEVICE float maximum(float a, float b) { return cutlass::maximum<float, true>{}(a, b); }
CUTLASS_DEVICE float minimum(float a, float b) { return cutlass::minimum<float, true>{}(a, b); }

namespace hardware {

CUTLASS_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CUTLASS_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CUTLASS_DEVICE float reciprocal_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// A power of two that brings a divisor to where neither it nor its reciprocal is subnormal.
CUTLASS_DEVICE float divisor_scale(float b) {
  return fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1.f;
}

}  // namespace hardware

// One Newton step on an exact remainder: a quotient that float32 can hold comes out exactly.
CUTLASS_DEVICE float divide(float a, float b) {
  float scale = hardware::divisor_scale(b), x = a * scale, y = b * scale, inverse = hardware::reciprocal(y);
  float rough = x * inverse, refined = fmaf(fmaf(-y, rough, x), inverse, rough);
  return fabsf(refined) <= kLargest ? copysignf(refined, rough) : rough;
}

CUTLASS_DEVICE float root(float x) {
  float inverse = rsqrtf(x), rough = x * inverse, refined = fmaf(fmaf(-rough, rough, x), 0.5f * inverse, rough);
  return x == 0.f || x > kLargest ? x : refined;
}

// A quarter of any finite denominator has a normal reciprocal.
CUTLASS_DEVICE float sigmoid(float x) { return __fmul_rn(0.25f, hardware::reciprocal(fmaf(expf(-x), 0.25f, 0.25f))); }

// A polynomial fitted up to this square of x, below which the other form of tanh would cancel.
constexpr float kNearSquare = 0.55f * 0.55f;
CUTLASS_DEVICE float near_tanh(float x) {
  float s = x * x, p = fmaf(s, fmaf(s, fmaf(s, 1.64374352e-2f, -5.26717395e-2f), 1.33207239e-1f), -3.33329466e-1f);
  return __fmul_rn(x, fmaf(s, p, 1.f));
}

// Within 2 ulps.
CUTLASS_DEVICE float hyperbolic_tangent(float x) {
  float far = fmaf(-2.f, hardware::reciprocal(1.f + hardware::exp2(fabsf(x) * (2 * kLog2e))), 1.f);
  return x * x < kNearSquare ? near_tanh(x) : copysignf(far, x);
}

// Half of the work of those three is for rare arguments: subnormal or infinite ones, and large ones under a softcap.
// These forms leave that out, and note when it was needed. Otherwise they give the same bits.
struct Usual {
  bool missed = false;

  CUTLASS_DEVICE float divide(float a, float b) {
    float inverse = hardware::reciprocal(b), rough = a * inverse, refined = fmaf(fmaf(-b, rough, a), inverse, rough);
    missed |= fabsf(b) > 0x1p126f, missed |= !(fabsf(refined) <= kLargest);
    return copysignf(refined, rough);
  }
  CUTLASS_DEVICE float root(float x) {
    float inverse = hardware::reciprocal_root(x), rough = x * inverse;
    float refined = fmaf(fmaf(-rough, rough, x), 0.5f * inverse, rough);
    missed |= !(refined <= kLargest);
    return refined;
  }
  CUTLASS_DEVICE float hyperbolic_tangent(float x) {
    missed |= x * x >= kNearSquare;
    return near_tanh(x);
  }
};
struct Anywhere {
  static CUTLASS_DEVICE float divide(float a, float b) { return evtc::divide(a, b); }
  static CUTLASS_DEVICE float root(float x) { return evtc::root(x); }
  static CUTLASS_DEVICE float hyperbolic_tangent(float x) { return evtc::hyperbolic_tangent(x); }
};

// A warp tries the usual forms on each fragment of a tile, until they miss. That fragment is done again.
struct Guess {
  bool holds = true;

  template <class Points>
  CUTLASS_DEVICE void visit(Points points) {
    if (holds) {
      Usual usual;
      points(usual);
      holds = !__any_sync(0xffffffff, usual.missed);
    }
    if (!holds) points(Anywhere{});
  }
};

// For values that end in 16 bits or fewer. The errors are far below float16's rounding.
namespace fast {

CUTLASS_DEVICE float divide(float a, float b) {
  float scale = hardware::divisor_scale(b);
  return a * scale * hardware::reciprocal(b * scale);
}

CUTLASS_DEVICE float root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

CUTLASS_DEVICE float exp(float x) { return hardware::exp2(x * kLog2e); }

// Not by way of `tanh`, since a sigmoid's whole output may lie far out in its tail.
CUTLASS_DEVICE float sigmoid(float x) { return hardware::reciprocal(1.f + exp(-x)); }

// Measured on Hopper: within 8e-6, and 1 - |tanh| has a relative error of 1e-4 up to |x| = 3.5 and 2% up to 6.5.
CUTLASS_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The normal distribution function. The polynomial is log2 of its tail, fitted: the tail's relative error is 6e-5
// up to |x| = 3 and 5e-4 at 4. It falls all the way to -inf, so it needs no clamp.
CUTLASS_DEVICE float normal_cdf(float x) {
  float a = fabsf(x), p = fmaf(a, -3.51562434e-4f, 6.15855791e-3f);
  p = fmaf(a, fmaf(a, fmaf(a, fmaf(a, p, -4.94454327e-2f), -4.62326441e-1f), -1.15015561f), -1.f);
  float tail = hardware::exp2(p);
  return x > 0.f ? 1.f - tail : tail;
}

CUTLASS_DEVICE float gelu(float x) { return x * normal_cdf(x); }

CUTLASS_DEVICE float gelu_slope(float x) {
  return fmaf(x, hardware::exp2(fmaf(x * x, -0.5f * kLog2e, -1.32574806f)), normal_cdf(x));
}

// The tanh form of GELU is x * sigmoid(x * (kLinear + kCubic * x * x)).
constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;

// tanh of half of that argument.
CUTLASS_DEVICE float gelu_tanh_swing(float x) { return tanh(x * fmaf(x * x, kCubic / 2, kLinear / 2)); }

CUTLASS_DEVICE float gelu_tanh(float x) { return fmaf(0.5f * x, gelu_tanh_swing(x), 0.5f * x); }

CUTLASS_DEVICE float gelu_tanh_slope(float x) {
  float t = gelu_tanh_swing(x);
  return fmaf(fmaf(-t, t, 1.f) * x, fmaf(x * x, 3 * kCubic / 4, kLinear / 4), fmaf(0.5f, t, 0.5f));
}

CUTLASS_DEVICE float silu_slope(float x) {
  float s = sigmoid(x);
  return fmaf(fmaf(-s, s, s), x, s);
}

}  // namespace fast
}  // namespace evtc
