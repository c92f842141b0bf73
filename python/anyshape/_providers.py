"""Maps ONNX Runtime's execution providers to targets. The first that works runs the whole model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ._errors import DeviceError, OptionsError
from ._foreign import CPU
from ._settings import CUDA, get_available_providers

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None

T = TypeVar("T")


@dataclass
class Choice:
    """An execution provider, as options of `anyshape.load`. The CPU's options are empty."""

    options: dict[str, Any]

    def described(self) -> dict[str, dict[str, str]]:
        if not self.options:
            return {CPU: {}}
        device, tf32 = self.options["device"], int(self.options["tf32"])
        return {CUDA: {"device_id": str(device), "use_tf32": str(tf32)}, CPU: {}}


def _cuda(given: Mapping[str, Any]) -> Choice:
    device = str(given.get("device_id", 0))
    if not device.isdecimal():
        raise OptionsError(f"`device_id` is a number from 0 up, not {device!r}")
    tf32 = str(given.get("use_tf32")) in ("1", "True")
    return Choice({"target": "cuda", "device": int(device), "tf32": tf32})


def choose(providers: Providers, options: ProviderOptions) -> list[Choice]:
    """The providers to try, ending with the CPU. Like ONNX Runtime, it warns of unknown ones."""
    choices = []
    for position, provider in enumerate(providers or []):
        apart = options[position] if options and position < len(options) else {}
        name, given = (provider, apart) if isinstance(provider, str) else provider
        if name == CPU:
            break
        if name in (available := get_available_providers()):
            choices.append(_cuda(given or {}))
        else:
            warnings.warn(f"{name} is not available; anyshape has {available}", stacklevel=3)
    return [*choices, Choice({})]


def first_that_works(choices: list[Choice], load: Callable[[Choice], T]) -> tuple[Choice, T]:
    for choice in choices[:-1]:
        try:
            return choice, load(choice)
        except DeviceError as error:
            warnings.warn(f"going on to the provider after {CUDA}: {error}", stacklevel=3)
    return choices[-1], load(choices[-1])
