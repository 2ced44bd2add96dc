"""Asynchronous host-to-device copies."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a contiguous copy on `device`. The caller may reuse `array` immediately."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
