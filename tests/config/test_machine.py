from types import SimpleNamespace

import pynvml
import pytest

from hpsearch.config.machine import detect_machine


@pytest.mark.parametrize(
    ("visible", "names"),
    [(None, ("a", "b", "c")), ("", ()), ("-1", ()), ("2,0", ("c", "a")), ("1,7,0", ("b",)), ("GPU-cc", ("c",))],
)
def test_only_the_gpus_that_cuda_would_see_count(monkeypatch, visible, names):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", "abc".__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda gpu: f"GPU-{gpu * 8}")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda gpu: SimpleNamespace(total=2**34))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert detect_machine().gpu_names == names
