"""`verify`, `calibrate`, `tune` and `profile`, which do what the commands do and return data."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._errors import InputError, OptionsError
from ._model import Source, open_source
from ._operators import with_installed
from ._options import Options, Path, normalised

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The values of one call by name, or those of many calls.
Calls = Mapping[str, Any] | Iterable[Mapping[str, Any]]


def _each(calls: Calls, what: str) -> list[list[tuple[str, Any]]]:
    every = [calls] if isinstance(calls, Mapping) else list(calls)
    if not all(isinstance(call, Mapping) for call in every):
        raise InputError(f"`{what}` is a dict of arrays by name, or a list of such dicts")
    return [[*call.items()] for call in every]


def _inputs_only(calls: Calls, what: str) -> list[_native._Call]:
    return [(call, None) for call in _each(calls, what)]


def verify(
    model: Source,
    inputs: Calls,
    *,
    against: Literal["onnxruntime", "interpreter"] | Source | None = None,
    expected: Calls | None = None,
    thresholds: Mapping[str, float] | None = None,
    logits: bool | str | Sequence[str] = False,
    max_error: float | None = None,
    reduce: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Compares a model or an artifact with a reference, and returns what `verify --json` prints.

    The reference is `expected`, or `against`, or else the model in f32 if the options lower the
    precision, or else the interpreter. A model that differs raises nothing: see `["passed"]`.

    `thresholds` are named as the flags are, as in `{"min_cosine": 0.999}`. With `reduce`,
    `["reduced"]` holds the smallest `model` that differs, with its `nodes`, `inputs` and `expected`.
    """
    chosen, calls = normalised(options), _inputs_only(inputs, "inputs")
    reference: Any = against or "automatic"
    if expected is not None:
        outputs = _each(expected, "expected")
        if against is not None:
            raise OptionsError("give `expected` or `against`, not both")
        if len(outputs) != len(calls):
            raise InputError(f"`expected` has {len(outputs)} calls, and `inputs` has {len(calls)}")
        calls = [(given, wanted) for (given, _), wanted in zip(calls, outputs, strict=True)]
        reference = "expected"
    elif against == "onnxruntime":
        # anyshape opens ONNX Runtime here, and the user has not asked for its telemetry.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    elif against is not None and against != "interpreter":
        name = os.fsdecode(against) if isinstance(against, str | os.PathLike) else "the other model"
        reference = (open_source(against, dict(chosen)), name)
    names = [] if isinstance(logits, bool) else [logits] if isinstance(logits, str) else [*logits]
    request = {
        "against": reference,
        "thresholds": dict(thresholds or {}),
        "logits": names if logits else None,
        "max_error": max_error,
        "reduce": reduce,
        "python": sys.executable or "python3",
    }
    return with_installed(
        partial(_native.verify, open_source(model, chosen), calls, request), chosen
    )


def calibrate(
    model: Source,
    samples: Calls,
    output: Path | None = None,
    *,
    method: Literal["min-max", "percentile", "entropy"] = "min-max",
    percentile: float | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Returns the range of each layer's input on `samples`, and writes `output` for `calibration=`."""
    chosen, calls = normalised(options), _inputs_only(samples, "samples")
    if not calls:
        raise InputError("there are no samples")
    work = partial(
        _native.calibrate, open_source(model, chosen), calls, (method, percentile), output
    )
    return with_installed(work, chosen)


def tune(
    model: Source,
    inputs: Calls = (),
    output: Path | None = None,
    *,
    seconds: float = 60,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Returns the schedules that beat the default, and writes `output` for `tuning=`.

    They are timed on `inputs`, or else at a few points of the sizes' ranges.
    """
    chosen, calls = normalised(options), _inputs_only(inputs, "inputs")
    work = partial(_native.tune, open_source(model, chosen), calls, seconds, output)
    return with_installed(work, chosen)


def profile(
    model: Source, inputs: Mapping[str, Any], **options: Unpack[Options]
) -> list[dict[str, Any]]:
    """Returns each kernel that runs in this call, with its source nodes and its median time."""
    chosen, calls = normalised(options), _inputs_only(inputs, "inputs")
    return with_installed(partial(_native.profile, open_source(model, chosen), calls), chosen)
