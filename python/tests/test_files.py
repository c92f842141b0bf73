"""The command reads files as other programs write them."""

import json
import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

X = np.arange(6, dtype=np.float32).reshape(2, 3)
MODEL = "anyshape 1\n%x: f32[n, 3] = input x\n%y = neg %x\noutput y = %y\n"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    text = "\ufeff" + MODEL.replace("\n", "\r\n").replace(" = ", "\t=\t")
    (folder / "un été.ANY").write_bytes(text.encode())
    return folder


def command(*args):
    return subprocess.run([sys.executable, "-m", "anyshape", *args], capture_output=True, text=True)


def run(folder, ending, write):
    path = folder / f"le x.{ending}"
    with open(path, "wb") as file:
        write(file)
    return command("run", folder / "un été.ANY", "--input", f"x={path}")


def safetensors(file):
    parts = {"other": ("U8", [4], [0, 4]), "x": ("F32", [2, 3], [4, 28])}
    keys = ["dtype", "shape", "data_offsets"]
    header = json.dumps({name: dict(zip(keys, it, strict=True)) for name, it in parts.items()})
    file.write(struct.pack("<Q", len(header)) + header.encode() + bytes(4) + X.tobytes())


def checkpoint(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02")


@pytest.mark.parametrize(
    ("ending", "write"),
    [
        ("npy", lambda file: np.save(file, np.asfortranarray(X))),
        ("NPY", lambda file: np.save(file, X.astype(">f4"))),
        ("npy", lambda file: np.lib.format.write_array(file, X, (2, 0))),
        ("npy", lambda file: np.lib.format.write_array(file, X, (3, 0))),
        ("npz", lambda file: np.savez(file, X)),
        ("npz", lambda file: np.savez_compressed(file, other=X > 1, x=X)),
        ("safetensors", safetensors),
    ],
)
def test_each_layout_gives_the_same_tensor(folder, ending, write):
    done = run(folder, ending, write)
    assert "y: f32[2, 3] [-0.0, -1.0, -2.0, -3.0, -4.0, -5.0]" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("ending", "write", "cause"),
    [
        ("npy", lambda file: np.save(file, X.astype(np.float64)), '.astype("float32")'),
        ("npy", lambda file: np.save(file, np.array(["a", 1], object)), "is not supported"),
        ("npz", lambda file: np.savez(file, a=X, b=X), "none of its 2 tensors is `x`"),
        ("npy", lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        ("npz", lambda file: file.write(b"<!DOCTYPE html><html>Not found"), "web page"),
        ("pt", checkpoint, "PyTorch checkpoint"),
        ("data", lambda file: np.save(file, X), "unless its name ends in .npy"),
    ],
)
def test_a_wrong_file_is_named_for_what_it_is(folder, ending, write, cause):
    done = run(folder, ending, write)
    assert done.returncode == 1 and cause in done.stderr, done.stderr


def test_an_archive_is_a_whole_call(folder):
    np.savez(folder / "call.npz", x=X)
    assert (
        "f32[2, 3]" in command("run", folder / "un été.ANY", "--inputs", folder / "call.npz").stdout
    )


def test_bash_accepts_the_completions():
    script = command("completions", "bash").stdout
    assert "--memory-limit" in script
    if not shutil.which("bash"):
        pytest.skip("NOT TESTED: there is no bash")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
