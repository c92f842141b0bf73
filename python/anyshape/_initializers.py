"""Refuses ONNX Runtime session options that would replace the model's own weights."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _native
from ._errors import UnsupportedError
from ._settings import REPLACED, SessionOptions

# The entry of a session's configuration that makes external data come from another folder.
_FOLDER = "session.model_external_initializers_file_folder_path"

# The value of each initializer in a model's outline, and the name of its data file.
_BYTE, _DATA = 0xA5, "anyshape.outline.data"


def refuse_replacements(options: Any, source: _native.Source) -> None:
    folder = None
    # Both kinds of options raise if there is no such entry.
    with suppress(Exception):
        folder = options.get_session_config_entry(_FOLDER)
    if folder and source.has_external_data():
        raise UnsupportedError(f"`{_FOLDER}` is not supported: the data must lie beside the model")
    # This module is loaded if anyone has made ONNX Runtime's own options.
    state = sys.modules.get("onnxruntime.capi._pybind_state")
    if state and not isinstance(options, SessionOptions):
        if isinstance(options, state.SessionOptions):
            _probe(options, source)


def _probe(options: Any, source: _native.Source) -> None:
    """Finds out whether `options` replace an initializer.

    ONNX Runtime's options cannot be read back. So they are tried on an outline of the model, which
    takes a millisecond, and any initializer that they replace shows in its outputs.
    """
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    # With these, the trial would write files or print.
    quiet = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
    before = {name: getattr(options, name) for name in quiet}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _DATA).write_bytes(bytes([_BYTE]))
        Path(folder, "outline.onnx").write_bytes(source.outline(_BYTE, _DATA))
        try:
            for name, value in quiet.items():
                setattr(options, name, value)
            session = InferenceSession(f"{folder}/outline.onnx", options, ["CPUExecutionProvider"])
            values = zip(session.get_outputs(), session.run(None, {}), strict=True)
        except Exception as error:
            raise UnsupportedError(
                f"{REPLACED}. ONNX Runtime says of the options: {error}"
            ) from error
        finally:
            for name, value in before.items():
                setattr(options, name, value)
    for output, array in values:
        if (array.dtype.name, array.tolist()) != ("uint8", [_BYTE]):
            raise UnsupportedError(f"the options replace `{output.name}`, but {REPLACED}")
