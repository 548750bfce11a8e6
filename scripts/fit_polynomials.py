"""Derives the constants of the elementwise functions, and prints graph/src/math/constants.rs.

    python scripts/fit_polynomials.py | rustfmt --edition 2024 > graph/src/math/constants.rs

A change to any of them changes the bits of jobs.
"""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from mpmath import mp  # type: ignore[import-untyped]

mp.prec = 256
Real = Any
Function = Callable[[Real], Real]
PRECISIONS = (24, 53)
GRID = 1200


def minimax(f: Function, weight: Function, low: Real, high: Real, degree: int) -> list[Real]:
    """By the Remez exchange on a grid: the least largest weighted error. Highest power first."""
    xs = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / GRID / 2) ** 2 for i in range(GRID)]
    ys, ws = [f(x) for x in xs], [weight(x) for x in xs]
    picks = [(2 * i + 1) * GRID // (2 * degree + 4) for i in range(degree + 2)]
    while True:
        rows = [
            [xs[i] ** power for power in range(degree, -1, -1)] + [(-1) ** at / ws[i]]
            for at, i in enumerate(picks)
        ]
        *coefficients, _ = mp.lu_solve(mp.matrix(rows), mp.matrix([ys[i] for i in picks]))
        errors = [(mp.polyval(coefficients, xs[i]) - ys[i]) * ws[i] for i in range(GRID)]
        runs = groupby(enumerate(errors), key=lambda pair: pair[1] > 0)
        peaks = [max(run, key=lambda pair: abs(pair[1]))[0] for _, run in runs]
        while len(peaks) > degree + 2:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == picks:
            return list(coefficients)
        picks = peaks


def rounded(x: Real, precision: int) -> Real:
    with mp.workprec(precision):
        return +x


def parts(x: Real, precisions: list[int]) -> list[Real]:
    """Numbers with so many bits each, whose sum is nearest to x."""
    found: list[Real] = []
    for precision in precisions:
        found.append(rounded(x - sum(found), precision))
    return found


def digits_of_two_over_pi(precision: int, count: int) -> list[Real]:
    with mp.workprec(precision * (count + 2)):
        unit = mp.mpf(2) ** precision
        return [mp.floor(mp.frac(2 / mp.pi * unit**i) * unit) / unit for i in range(count)]


def show(name: str, meaning: str, single: list[Real], double: list[Real]) -> None:
    lists = [
        "&[" + ", ".join(repr(float(rounded(x, precision))) for x in values) + "]"
        for values, precision in zip((single, double), PRECISIONS, strict=True)
    ]
    print(f"\n/// {meaning}\npub const {name}: Table = [{', '.join(lists)}];")


def exp_tail(degree: int) -> list[Real]:
    return minimax(lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r) + 0.01, -0.35, 0.35, degree)


def log_tail(skipped: int, degree: int) -> list[Real]:
    def tail(z: Real) -> Real:
        head = sum(2 * z**n / (2 * n + 1) for n in range(skipped))
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - head) / z**skipped

    return minimax(tail, lambda z: z**skipped, 0, 0.02944, degree)


def odd_tail(f: Function, high: Real, degree: int) -> list[Real]:
    return minimax(lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z, 0, high, degree)


def cos_tail(degree: int) -> list[Real]:
    return minimax(
        lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, lambda z: z**2, 0, 0.64, degree
    )


def scaled_erfc(centre: int, high: Real, degree: int) -> list[Real]:
    def scaled(q: Real) -> Real:
        x = centre * (1 + q) / (1 - q)
        return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1

    return minimax(scaled, lambda _: 1, -1, mp.mpf(high - centre) / (high + centre), degree)


def main() -> None:
    print("//! Written by `scripts/fit_polynomials.py`. A polynomial's highest power comes first.")
    print("\n#![allow(clippy::approx_constant)]")
    print("\n/// The values for float32, and those for float64.")
    print("pub type Table = [&'static [f64]; 2];")
    show(
        "LN_2",
        "In two parts. The first times any exponent is exact.",
        parts(mp.ln2, [16, 24]),
        parts(mp.ln2, [42, 53]),
    )
    show("HALF_PI", "In three parts.", *(parts(mp.pi / 2, [p] * 3) for p in PRECISIONS))
    show("TWO_THIRDS", "In two parts.", *(parts(mp.mpf(2) / 3, [p] * 2) for p in PRECISIONS))
    show(
        "TWO_OVER_PI",
        "Its bits, a significand at a time, each as a fraction.",
        digits_of_two_over_pi(24, 8),
        digits_of_two_over_pi(53, 22),
    )
    taylor = [1 / mp.factorial(n) for n in range(7, 1, -1)]
    show("EXP", "`exp(r) = 1 + r + r² P(r)`, for `|r| < 0.35`.", taylor, exp_tail(10))
    show("SHORT_EXP", "The same, with a term less.", exp_tail(4), exp_tail(9))
    show(
        "LOG",
        "`2 atanh(s) = 2s + s³ P(s²)`, for `|s| < 0.1716`.",
        [mp.mpf(2) / n for n in (9, 7, 5, 3)],
        log_tail(1, 6),
    )
    show("LONG_LOG", "`2 atanh(s) = 2s + 2s³/3 + s⁵ P(s²)`.", log_tail(2, 2), log_tail(2, 7))
    show(
        "RECIPROCAL",
        "`1 / (2 - u) = P(u)` to 9 bits, for `u` from 0 to 1. float64 divides.",
        minimax(lambda u: 1 / (2 - u), lambda u: 2 - u, 0, 1, 3),
        [],
    )
    show(
        "SIN",
        "`sin(r) = r + r³ P(r²)`, for `|r| < 0.8`.",
        *(odd_tail(mp.sin, 0.64, degree) for degree in (2, 5)),
    )
    show("COS", "`cos(r) = 1 - r²/2 + r⁴ P(r²)`.", cos_tail(2), cos_tail(5))
    show(
        "ATAN",
        "`atan(t) = t + t³ P(t²)`, for `t` from 0 to 1.",
        *(odd_tail(mp.atan, 1, degree) for degree in (8, 19)),
    )
    show(
        "ERF",
        "float32: `erfc(x) = exp(-x - x P(x))`, up to 4. float64: `erf(x) = x + x P(x²)`, up to 1.",
        minimax(
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            lambda x: x * (mp.erfc(x) + 1e-6) / mp.erf(x),
            0,
            4,
            8,
        ),
        minimax(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda _: 1, 0, 1, 11),
    )
    show(
        "ERFC",
        "`(1 + 2x) exp(x²) erfc(x) = 1 + P((x - c) / (x + c))`, where `c` is 2, or 4 in float64.",
        scaled_erfc(2, 10.5, 10),
        scaled_erfc(4, 27.5, 22),
    )


if __name__ == "__main__":
    main()
