"""Adam's update as the epilogue of the GEMM that makes the gradient: one kernel, and the gradient is never stored.

On a GPU it is checked and timed beside eager PyTorch. Without one it is checked on the CPU, and compiled for Hopper.
"""

import statistics

import torch

import evtc


@evtc.epilogue
def adam(accum, beta1, beta2, eps, exp_avg, exp_avg2):
    D = beta1 * exp_avg + (1 - beta1) * accum
    E = beta2 * exp_avg2 + (1 - beta2) * accum * accum
    return D, E, D / (torch.sqrt(E) + eps)


def microseconds(call, repeats=20):
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / repeats)
    return statistics.median(times)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows, cols, depth = (4096, 4096, 2048) if device == "cuda" else (4096, 128, 64)
    torch.manual_seed(0)
    a = torch.randn(rows, depth, device=device, dtype=torch.bfloat16)
    b = torch.randn(depth, cols, device=device, dtype=torch.bfloat16) / depth**0.5
    m, v = torch.randn(rows, cols, device=device), torch.rand(rows, cols, device=device)
    args = (0.9, 0.999, 1e-8, m, v)

    fused = evtc.gemm(a, b, adam, *args)

    eager = adam(a @ b, *args)  # the function is still plain PyTorch
    exact = adam(a.double() @ b.double(), 0.9, 0.999, 1e-8, m.double(), v.double())
    print(f"Adam after a {rows}×{cols}×{depth} GEMM, on {device}. Relative error against float64:")
    for name, ours, theirs, want in zip(["exp_avg", "exp_avg2", "step"], fused, eager, exact, strict=True):
        error, eager_error = ((x - want).norm() / want.norm() for x in (ours, theirs))
        print(f"  {name:9} evtc {error:.1e}   eager {eager_error:.1e}")
        if not error <= eager_error:
            raise SystemExit(f"{name} is wrong")

    if device == "cuda":
        ours, theirs = microseconds(lambda: evtc.gemm(a, b, adam, *args)), microseconds(lambda: adam(a @ b, *args))
        print(f"\nevtc {ours:.0f} µs, eager {theirs:.0f} µs: {theirs / ours:.1f} times as fast\n")
    else:
        print("\nThere is no GPU here, so that was the CPU path. The same call, compiled for Hopper:\n")
    print(evtc.Gemm(adam, arch=None if device == "cuda" else "sm_90a").compile(a, b, *args))


if __name__ == "__main__":
    main()
