"""As much of PyTorch as silero-vad uses around its ONNX model."""

import numpy as np


class Tensor(np.ndarray):
    def dim(self):
        return self.ndim

    def unsqueeze(self, axis):
        return np.expand_dims(self, axis)

    def float(self):
        return self.astype(np.float32)

    def numpy(self):
        return np.asarray(self)


def from_numpy(array):
    return array.view(Tensor)


def zeros(*shape):
    return from_numpy(np.zeros(np.hstack(shape), np.float32))


def cat(tensors, dim):
    return from_numpy(np.concatenate(tensors, dim))


def no_grad():
    return lambda function: function


device = set_num_threads = str
