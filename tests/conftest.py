import gc
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # which means loopback, on any system

import datasets
import pytest
import transformers
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")
datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the test processes end together."""
    items.sort(key=lambda item: item.path.stem not in ("test_cli", "test_engines", "test_ray", "test_trainer"))
    gc.freeze()  # Or every collection would walk through torch and transformers.


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
