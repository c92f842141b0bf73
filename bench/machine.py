"""Describes the machine and the versions that the figures were measured on."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

from bench.options import Options


def field(file: str, name: str) -> str:
    lines = (line.partition(":") for line in Path(file).read_text().splitlines())
    return next(value.strip() for key, _, value in lines if key.strip() == name)


def has(*features: str) -> bool:
    return set(field("/proc/cpuinfo", "flags").split()).issuperset(features)


def has_avx512() -> bool:
    return has("avx512f", "avx512bw", "avx512dq", "avx512vl")


def describe(options: Options) -> str:
    vectors = "AVX-512" if has_avx512() else "AVX2" if has("avx2", "fma") else "SSE"
    gibibytes = int(field("/proc/meminfo", "MemTotal").split()[0]) / 2**20
    return (
        f"{field('/proc/cpuinfo', 'model name')}, {len(os.sched_getaffinity(0))} logical cores, "
        f"{vectors}, {gibibytes:.0f} GiB, Linux {platform.release().split('-')[0]}. "
        f"ONNX Runtime {version('onnxruntime')}, and OpenVINO {version('openvino')} held to f32. "
        f"Cargo profile: {options.profile}. Rounds: {options.rounds}, of which the best counts."
    )
