"""Leave-one-set-out selection of the parts and the threshold of `novelty`.

python -m benchmarks.quality.selection

A candidate is the shipped detector with at most one part removed, at one fixed threshold.
Each set is scored with the candidate that is best on the other five.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarks.quality.datasets import TARGETS, THRESHOLD_FACTORS, LabelledSet, Trace
from midwatch.detectors.novelty import Novelty, parameters
from midwatch.detectors.novelty.parameters import Parameters
from midwatch.detectors.protocol import Floats
from midwatch.engine.telemetry.regrid import GriddedTelemetry

_ROWS_PER_CALL = 20_000
_SIGNALS = {
    "point distance": [parameters.POINT],
    "roughness": [parameters.ROUGHNESS],
    "window distances": range(parameters.WINDOW, parameters.NOISE),
    "noise": [parameters.NOISE],
    "stillness": [parameters.STILLNESS],
    "period": [parameters.PERIOD],
}
_PARTS = {
    "routine levels": ("routine_step", "glitch_step"),
    "channel divisor": ("channel_factor",),
    "agreement": ("agreement_weight",),
}


def score_novelty(telemetry: GriddedTelemetry, constants: Parameters) -> Trace:
    model, rows, state = Novelty(telemetry.layout, constants), telemetry.rows, {}
    starts = range(0, len(rows), _ROWS_PER_CALL)
    totals = [model.score(rows[start : start + _ROWS_PER_CALL], state).total for start in starts]
    return rows.time, np.concatenate(totals)


def select_held_out(f05_by_set: Mapping[str, Floats], name: str) -> tuple[int, ...]:
    """Return the index of the candidate with the best mean on the `TARGETS` other than `name`."""
    mean = np.mean([f05_by_set[other] for other in TARGETS if other != name], axis=0)
    return tuple(map(int, np.unravel_index(mean.argmax(), mean.shape)))


def print_row(title: str, cells: Sequence[object]) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"{title:<28}", *(f"{text:>12}" for text in texts), flush=True)


def iterate_variants() -> Iterator[tuple[str, Parameters]]:
    shipped = Parameters()
    yield "shipped", shipped
    for title, indices in _SIGNALS.items():
        weights = (weight * (index not in indices) for index, weight in enumerate(shipped.weights))
        yield f"no {title}", shipped._replace(weights=tuple(weights))
    for title, names in _PARTS.items():
        yield f"no {title}", shipped._replace(**dict.fromkeys(names, 0.0))


def main() -> None:
    variants, f05_by_set = dict(iterate_variants()), {}
    for name in TARGETS:
        labelled = LabelledSet(name)
        sources = list(labelled.grid_sources())
        sweeps = (
            labelled.sweep_threshold([score_novelty(source, variant) for source in sources])
            for variant in variants.values()
        )
        f05_by_set[name] = np.array([[counts.f05 for counts in sweep] for sweep in sweeps])
    print_row("F0.5, threshold held out", [*TARGETS, "mean"])
    for index, title in enumerate(variants):
        own = {name: f05[index] for name, f05 in f05_by_set.items()}
        cells = [own[name][select_held_out(own, name)] for name in TARGETS]
        print_row(title, [*cells, np.mean(cells)])
    selected = {name: select_held_out(f05_by_set, name) for name in TARGETS}
    cells = [f05_by_set[name][index] for name, index in selected.items()]
    print_row("variant held out too", [*cells, np.mean(cells)])
    for name, (variant, factor) in selected.items():
        print(f"  for {name}: {list(variants)[variant]}, at {THRESHOLD_FACTORS[factor]:.2f}")


if __name__ == "__main__":
    main()
