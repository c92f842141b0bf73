"""Times text generation in one engine: python -m bench.serving ENGINE MODEL THREADS.

It prints, as JSON, the milliseconds of a step of beam search, and for concurrent requests the tokens
a second and the mean and longest time to a first token.
"""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from bench import inputs

Ids = NDArray[np.int64]
BEAMS, POSITIONS, STEPS, CHUNK = 4, 512, 24, 128
# The tokens of each request's prompt, and of its answer.
REQUESTS = np.random.default_rng(0).integers([16, 16], [400, 128], (16, 2)).tolist()
PAST, PRESENT = "past_key_values", "present"


class Decoder(Protocol):
    def step(self, ids: Ids, mask: Ids, rows: Ids | None) -> Any:
        """The last logits, after continuing these rows of the cache, or else starting afresh."""


class Ours:
    def __init__(self, file: str, threads: int) -> None:
        bind = {f"{PRESENT}.*": f"{PAST}.*"}
        self.model = import_module("anyshape").load(
            file, bind=bind, backend="llvm", threads=threads
        )
        self.model.wait_until_optimized()
        self.state = self.model.new_state()

    def step(self, ids: Ids, mask: Ids, rows: Ids | None) -> Any:
        self.state.select([] if rows is None else rows)
        feed = {"input_ids": ids, "attention_mask": mask}
        return self.model.run(feed, state=self.state)["logits"][:, -1]


class OnnxRuntime:
    """With IOBinding, so that a cache is copied only to reorder it."""

    def __init__(self, file: str, threads: int) -> None:
        self.library = import_module("onnxruntime")
        options = self.library.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = self.library.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.ports = [port for port in self.session.get_inputs() if port.name.startswith(PAST)]
        self.cache: list[Any] = []

    def step(self, ids: Ids, mask: Ids, rows: Ids | None) -> Any:
        wrap, binding = self.library.OrtValue.ortvalue_from_numpy, self.session.io_binding()
        if rows is None:
            shapes = [(len(ids), port.shape[1], 0, port.shape[3]) for port in self.ports]
            self.cache = [wrap(np.zeros(shape, np.float32)) for shape in shapes]
        elif rows.tolist() != [*range(self.cache[0].shape()[0])]:
            self.cache = [wrap(value.numpy()[rows]) for value in self.cache]
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", mask)
        binding.bind_output("logits")
        for port, value in zip(self.ports, self.cache, strict=True):
            binding.bind_ortvalue_input(port.name, value)
            binding.bind_output(port.name.replace(PAST, PRESENT))
        self.session.run_with_iobinding(binding)
        logits, *self.cache = binding.get_outputs()
        return logits.numpy()[:, -1]


class OpenVino:
    """With its stateful cache, which it reorders by `beam_idx`."""

    def __init__(self, file: str, threads: int) -> None:
        library, ops = import_module("openvino"), import_module("openvino.opset13")
        core = library.Core()
        model, rows = core.read_model(file), ops.parameter([-1], np.int32, name="beam_idx")
        rows.output(0).get_tensor().add_names({"beam_idx"})
        model.add_parameters([rows])
        names = [name for port in model.inputs for name in port.names if name.startswith(PAST)]
        for name in names:
            past = model.input(name)
            readers, chosen = past.get_target_inputs(), ops.gather(past, rows, ops.constant(0))
            for reader in readers:
                reader.replace_source_output(chosen.output(0))
        transformations = import_module("openvino._offline_transformations")
        pairs = {name: name.replace(PAST, PRESENT) for name in names}
        transformations.apply_make_stateful_transformation(model, pairs)
        batch = ops.gather(
            ops.shape_of(model.input("input_ids")), ops.constant([0]), ops.constant(0)
        )
        for read in (op for op in model.get_ops() if op.get_type_name() == "ReadValue"):
            sizes = [size.min_length for size in read.get_output_partial_shape(0)][1:]
            shape = ops.concat([batch, ops.constant(np.array(sizes, np.int64))], 0)
            read.set_arguments([ops.broadcast(ops.constant(0.0, np.float32), shape)])
        model.validate_nodes_and_infer_types()
        config = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
        }
        self.request = core.compile_model(model, "CPU", config).create_infer_request()

    def step(self, ids: Ids, mask: Ids, rows: Ids | None) -> Any:
        if rows is None:
            self.request.reset_state()
        chosen = (np.arange(len(ids)) if rows is None else rows).astype(np.int32)
        feed = {"input_ids": ids, "attention_mask": mask, "beam_idx": chosen}
        return self.request.infer(feed, share_inputs=True, share_outputs=True)[0][:, -1]


def beam_search(decoder: Decoder) -> tuple[float, list[int]]:
    """The median milliseconds of a step, without choosing the beams, and the last tokens."""
    logits = decoder.step(inputs.ids(1, POSITIONS), np.ones((1, POSITIONS), np.int64), None)
    totals, times = np.zeros(1), []
    for length in range(POSITIONS + 1, POSITIONS + 1 + STEPS):
        logits = logits - logits.max(axis=1, keepdims=True)
        scores = totals[:, None] + logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        best = np.sort(np.argpartition(-scores.ravel(), BEAMS)[:BEAMS])
        (rows, tokens), totals = np.divmod(best, scores.shape[1]), scores.ravel()[best]
        start = perf_counter()
        logits = decoder.step(tokens[:, None], np.ones((BEAMS, length), np.int64), rows)
        times.append(perf_counter() - start)
    return 1e3 * statistics.median(times), tokens.tolist()


def padded_batch(decoder: Decoder) -> list[float]:
    """Serves the requests as one batch that is padded on the left, and that each leaves when it is
    done. Gives the seconds to each first token."""
    longest, start = max(prompt for prompt, _ in REQUESTS), perf_counter()
    ids = np.concatenate(
        [np.pad(inputs.ids(1, n), [(0, 0), (longest - n, 0)]) for n, _ in REQUESTS]
    )
    mask, left = (ids > 0).astype(np.int64), np.array([answer for _, answer in REQUESTS]) - 1
    tokens = decoder.step(ids, mask, None).argmax(axis=1)
    first = perf_counter() - start
    while len(rows := np.flatnonzero(left)):
        mask, left = np.pad(mask[rows], [(0, 0), (0, 1)], constant_values=1), left[rows] - 1
        tokens = decoder.step(tokens[rows, None], mask, rows).argmax(axis=1)
    return [first]


def continuous_batching(model: Any) -> list[float]:
    """Serves each request from a thread of its own. Gives the seconds to each first token."""
    batcher, start = model.new_batcher(chunk_tokens=CHUNK), perf_counter()

    def serve(request: list[int]) -> float:
        state, ids, times = model.new_state(), inputs.ids(1, request[0]), []
        for length in range(request[0], sum(request)):
            feed = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)}
            ids = batcher.run(feed, state=state)["logits"][:, -1:].argmax(axis=2)
            times.append(perf_counter() - start)
        return times[0]

    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return [*pool.map(serve, REQUESTS)]


def main() -> None:
    name, file, threads = sys.argv[1:]
    kinds: dict[str, Any] = {"anyshape": Ours, "ONNX Runtime": OnnxRuntime, "OpenVINO": OpenVino}
    decoder = kinds[name](file, int(threads))
    step, tokens = beam_search(decoder)
    # The first time only warms the engine's memory and caches.
    for _ in range(2):
        start = perf_counter()
        firsts = continuous_batching(decoder.model) if name == "anyshape" else padded_batch(decoder)
        rate = sum(answer for _, answer in REQUESTS) / (perf_counter() - start)
    print(
        json.dumps({"figures": [step, rate, statistics.mean(firsts), max(firsts)], "beams": tokens})
    )


if __name__ == "__main__":
    main()
