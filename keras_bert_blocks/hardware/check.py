"""Runs the trials on this machine's devices, and judges each against the CPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras

from keras_bert_blocks.hardware import remedies
from keras_bert_blocks.hardware.devices import Devices, attached_accelerator
from keras_bert_blocks.hardware.trials import (
    TIMED_PRESET,
    Outcome,
    Setup,
    Trials,
    relative_difference,
)

#: The largest relative differences that pass. Faults give about 1. In "float32", GPUs multiply
#: with 10 bits of precision and TPUs with 7, as bfloat16 does everywhere.
_LIMITS = {"CPU": 0.001, "GPU": 0.03, "TPU": 0.15, "bfloat16": 0.15}
_LONGEST_ERROR = 200

#: What a check found, and the remedy if it failed.
_Verdict = tuple[str, str | None]


class Finding(NamedTuple):
    """One row of the table."""

    check: str
    passed: bool
    detail: str
    remedy: str | None


class HardwareCheck:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._trials = Trials(devices.how_many if devices.on_all else 1)
        self._outcome = functools.cache(self._trials.train)

    def run(self) -> Iterator[Finding]:
        """Yields each finding as it is made. One check's error does not stop the others."""
        devices, is_tensorflow = self._devices, keras.backend.backend() == "tensorflow"
        yield _attempt("devices", self._sees_accelerator)
        places = {}
        if not (is_tensorflow and devices.kind == "TPU"):  # It reaches a TPU only as a whole.
            places["one device"] = Setup()
        if devices.on_all:
            places[f"{devices.how_many} devices"] = Setup(devices.on_all)
        for place, setup in places.items():
            setups = {"float32": setup, "bfloat16": setup._replace(dtype="mixed_bfloat16")}
            if is_tensorflow and devices.kind != "TPU":  # The others have no choice about XLA.
                setups["float32 with XLA"] = setup._replace(jit_compile=True)
            for name, each in setups.items():
                yield _attempt(f"{name}, {place}", functools.partial(self._matches_cpu, each))
        *_, (place, widest) = places.items()
        yield _attempt(f"save and resume, {place}", lambda: self._resumes(widest))
        yield _attempt(f"speed, {place}", lambda: self._speed(widest._replace(dtype="auto")))

    def _sees_accelerator(self) -> _Verdict:
        devices = self._devices
        found = f"{devices.how_many} x {devices.name}"
        if devices.kind == "CPU" and (attached := attached_accelerator()):
            detail = f"{found}. The machine has a {attached}, which the backend does not see"
            return detail, remedies.for_unseen(attached)
        if devices.how_many > 1 and not devices.on_all:
            found += ", of which this backend trains on one. For all, use JAX or TensorFlow"
        return found, None

    def _reference(self) -> Outcome:
        return self._outcome(Setup(_on_cpu))

    def _matches_cpu(self, setup: Setup) -> _Verdict:
        forward, training = self._outcome(setup).differences(self._reference())
        limit = _LIMITS[self._devices.kind if setup.dtype == "float32" else "bfloat16"]
        detail = f"off the CPU by {forward:.0e} forward, {training:.0e} in training (limit {limit})"
        if forward <= limit and training <= limit:
            return detail, None
        uses_all = setup.scope == self._devices.on_all
        return detail, remedies.for_wrong_numbers(setup.dtype, uses_all, setup.jit_compile is True)

    def _resumes(self, setup: Setup) -> _Verdict:
        before, after = self._outcome(setup)
        difference = relative_difference(self._trials.resume(setup) - before, after - before)
        is_near = difference <= _LIMITS[self._devices.kind]
        detail = f"off an unbroken run by {difference:.0e}"
        return detail, None if is_near else remedies.for_inexact_resume()

    def _speed(self, setup: Setup) -> _Verdict:
        seconds, tokens = self._trials.time_a_step(setup)
        return f"{seconds * 1000:,.0f} ms a step of {TIMED_PRESET} on {tokens:,} tokens", None


def _on_cpu() -> contextlib.AbstractContextManager[object]:
    if keras.backend.backend() != "jax":
        return keras.device("cpu:0")
    import jax

    return jax.default_device(jax.local_devices(backend="cpu")[0])  # In a pod, 0 is the chief's.


def _attempt(check: str, action: Callable[[], _Verdict]) -> Finding:
    try:
        with warnings.catch_warnings(action="ignore"):  # Random targets look like a failed fit.
            detail, remedy = action()
    except Exception as error:  # Drivers and compilers raise errors of every class.
        message = " ".join(str(error).split())[:_LONGEST_ERROR]
        detail, remedy = f"{type(error).__name__}: {message}", remedies.for_error(error)
    return Finding(check, remedy is None, detail, remedy)
