"""What the recipes mean, spelled out in float64."""

import numpy as np
import scipy.linalg


def rotated(rows):
    return rows @ np.kron(np.eye(rows.shape[1] // 64), scipy.linalg.hadamard(64) / 8)


def as_floats(tensor):
    """For w8a8, still rotated."""
    scales = tensor.scales.astype(np.float64).reshape(len(tensor.values), -1)
    return tensor.values * np.repeat(scales, tensor.values.shape[1] // scales.shape[1], axis=1)
