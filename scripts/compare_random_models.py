"""Compares ONNX Runtime with the interpreter on random models, which checks the importer too.

Usage: compare_random_models.py target/debug/random-models 0..1000 FOLDER
"""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime


def answer(model: Path) -> None:
    """Writes the outputs of each call that ONNX Runtime can make, and why it cannot make others."""
    options = onnxruntime.SessionOptions()
    # Its rewrites of quantised operators change results by more than rounding.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model / "model.onnx", options)
    except Exception as error:
        (model / "refusal.txt").write_text(f"{error}\n")
        return
    # The first call has the empty tensors, on which it may crash.
    for call in sorted((path for path in model.iterdir() if path.is_dir()), reverse=True):
        inputs = {
            port.name: onnx.numpy_helper.to_array(onnx.load_tensor(call / f"input_{position}.pb"))
            for position, port in enumerate(session.get_inputs())
        }
        try:
            outputs = session.run(None, inputs)
        except Exception as error:
            (call / "refusal.txt").write_text(f"{error}\n")
            continue
        for position, output in enumerate(outputs):
            onnx.save_tensor(onnx.numpy_helper.from_array(output), call / f"output_{position}.pb")


def main(program: str, seeds: str, folder: str) -> int:
    subprocess.run([program, "export", seeds, folder], check=True)
    for seed in range(*map(int, seeds.split(".."))):
        model = Path(folder, str(seed))
        process = multiprocessing.get_context("fork").Process(target=answer, args=(model,))
        process.start()
        process.join()
    return subprocess.run([program, "judge", seeds, folder]).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
