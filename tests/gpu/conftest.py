"""These tests run on `HFPAD_TEST_DEVICE`: by default a GPU, or if there is none, as a rehearsal on the CPU."""

import pytest
import torch

from tests.gpu.stand_ins import kernel_on_cpu
from tests.gpu.support import DEVICE


@pytest.fixture(autouse=True, scope="module")
def device():
    if DEVICE.type == "cpu":
        with kernel_on_cpu():
            yield
    elif torch.cuda.is_available():
        yield
    else:
        pytest.exit(f"torch {torch.__version__} finds no GPU. To rehearse, set HFPAD_TEST_DEVICE=cpu.", 1)
