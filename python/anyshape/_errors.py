"""The exceptions. Each names the file, node or input at fault."""


class Error(Exception):
    """Any failure in anyshape."""


class FileError(Error, OSError):
    """A file cannot be read or written, or is not what it should be."""


class ModelError(Error):
    """The model is invalid."""


class UnsupportedError(ModelError):
    """The model is valid, but uses a feature that anyshape does not support."""


class OptionsError(Error, ValueError):
    """The options do not fit the model or the machine."""


class DeviceError(OptionsError):
    """No suitable GPU was found, or the GPU failed."""


class InputError(Error, ValueError):
    """The inputs of a call do not fit the model. It can still be called with others."""


class OutOfMemoryError(Error, MemoryError):
    """The system refused memory."""


class CancelledError(Error):
    """`RunOptions.terminate` stopped the call."""


for _class in [Error, DeviceError, UnsupportedError, *Error.__subclasses__()]:
    _class.__module__ = "anyshape"
