"""Fit the polynomials behind the maths functions, and write compiler/llvm/maths/coefficients.py.

    python scripts/fit_coefficients.py        # needs mpmath; takes a few seconds

Each fit minimises the largest relative error that the polynomial causes in the finished function.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 80
PRECISION = {"FLOAT32": 24, "FLOAT64": 53}
GRID_POINTS = 600
OUTPUT = Path(__file__).parent.parent / "compiler/llvm/maths/coefficients.py"


@dataclass(frozen=True)
class Approximation:
    """Approximate `function` from `low` to `high`, where an error at x costs `weight(x)` times its size."""

    function: Callable
    weight: Callable
    low: float
    high: float


# The margin covers a quotient x / log(2) that was rounded to the wrong side of a half.
HALF_LOG2 = mp.log(2) / 2 * 1.0001


def exp_approximation(precision):
    return Approximation(lambda r: mp.expm1(r) / r, lambda r: abs(r) / mp.exp(r), -HALF_LOG2, HALF_LOG2)


def expm1_approximation(precision):
    return Approximation(
        lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / abs(mp.expm1(r)), -HALF_LOG2, HALF_LOG2
    )


def log_approximation(precision):
    reach = (3 - mp.sqrt(8)) ** 2 * 1.0001
    return Approximation(lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z / 2, 0, reach)


# The margin covers a quotient x / (pi / 2) whose own rounding error has chosen the further quadrant.
QUARTER_PI = mp.pi / 4 * 1.02


def sin_approximation(precision):
    return Approximation(
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, lambda z: z / mp.sinc(mp.sqrt(z)), 0, QUARTER_PI**2
    )


def cos_approximation(precision):
    return Approximation(
        lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2,
        lambda z: z**2 / mp.cos(mp.sqrt(z)),
        0,
        QUARTER_PI**2,
    )


def atan_approximation(precision):
    def ratio(z):
        return mp.atan(mp.sqrt(z)) / mp.sqrt(z)

    return Approximation(lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), 0, 1)


def erf_reach(precision):
    """From here on, erf is 1 with two bits to spare."""
    return next(x / 8 for x in itertools.count(1) if mp.erfc(x / 8) < mp.ldexp(1, -precision - 2))


def erf_approximation(precision):
    return Approximation(
        lambda x: (mp.erfc(x) ** -0.25 - 1) / x,
        lambda x: 4 * x * mp.erfc(x) ** 1.25 / mp.erf(x),
        0,
        erf_reach(precision),
    )


# For each polynomial: its approximation, its meaning, and the number of coefficients for each dtype.
FITS = {
    "EXP": (exp_approximation, "exp(r) = 1 + r P(r), for |r| <= log(2) / 2.", (5, 11)),
    "EXPM1": (expm1_approximation, "exp(r) - 1 = r + r^2 P(r), for |r| <= log(2) / 2.", (5, 11)),
    "LOG": (log_approximation, "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2), for |s| <= 3 - sqrt(8).", (3, 7)),
    "SIN": (sin_approximation, "sin(r) = r + r^3 P(r^2), for |r| a little over pi / 4.", (3, 6)),
    "COS": (cos_approximation, "cos(r) = 1 - r^2 / 2 + r^4 P(r^2), for the same r.", (3, 6)),
    "ATAN": (atan_approximation, "atan(x) = x + x^3 P(x^2), for |x| <= 1.", (8, 20)),
    "ERF": (erf_approximation, "1 / (1 - erf(x)) = (1 + x P(x))^4, for 0 <= x <= ERF_REACH.", (11, 30)),
}


def remez(samples, reference):
    """The minimax polynomial over samples (x, wanted, weight), from a guess at where its error peaks."""
    powers = range(len(reference) - 1)
    for _ in range(40):
        chosen = [samples[position] for position in reference]
        rows = [
            [x**power for power in powers] + [(-1) ** row / weight]
            for row, (x, _, weight) in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [wanted for _, wanted, _ in chosen])
        errors = [(mp.polyval(coefficients[::-1], x) - wanted) * weight for x, wanted, weight in samples]
        sizes = [abs(error) for error in errors]
        if max(sizes) < abs(level) * 1.01:
            return coefficients
        runs = itertools.groupby(range(len(samples)), [error > 0 for error in errors].__getitem__)
        reference = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(reference) > len(powers) + 1:
            reference.pop(0 if sizes[reference[0]] < sizes[reference[-1]] else -1)
    raise ArithmeticError("the fit does not converge")


def fit(approximation, count, precision):
    """Coefficients from the constant term up, each exact in `precision` bits, and their weighted error."""
    middle, radius = (
        (approximation.high + approximation.low) / 2,
        (approximation.high - approximation.low) / 2,
    )
    grid = [middle - radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * GRID_POINTS)) for i in range(GRID_POINTS)]
    samples = [(x, approximation.function(x), approximation.weight(x)) for x in grid]
    spread = [(2 * i + 1) * GRID_POINTS // (2 * count + 2) for i in range(count + 1)]
    coefficients = remez(samples, spread)
    with mp.workprec(precision):
        rounded = [+coefficient for coefficient in coefficients]
    error = max(abs(mp.polyval(rounded[::-1], x) - wanted) * weight for x, wanted, weight in samples)
    return [float(coefficient) for coefficient in rounded], error


def main():
    lines = [
        '"""Polynomials, from the constant term up. Written by scripts/fit_coefficients.py: do not edit."""'
    ]
    lines += ["", "from ....runtime.dtypes import DType"]
    for name, (approximation, meaning, counts) in FITS.items():
        lines += ["", f"# {meaning}", f"{name} = {{"]
        for (dtype, precision), count in zip(PRECISION.items(), counts, strict=True):
            coefficients, error = fit(approximation(precision), count, precision)
            lines += [f"    DType.{dtype}: (  # relative error {float(error):.1e}"]
            lines += [*(f"        {coefficient!r}," for coefficient in coefficients), "    ),"]
        lines += ["}"]
    reaches = ", ".join(f"DType.{dtype}: {erf_reach(precision)}" for dtype, precision in PRECISION.items())
    OUTPUT.write_text("\n".join([*lines, f"ERF_REACH = {{{reaches}}}", ""]))


if __name__ == "__main__":
    main()
