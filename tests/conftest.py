import gc
import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # which means loopback, on any system

import datasets
import huggingface_hub
import pytest
import transformers
from hypothesis import HealthCheck, settings

SLOWEST = ("test_check", "test_cli", "test_docs", "test_engines", "test_ray", "test_recipes", "test_trainer")

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")
datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def ask_the_hub_once():
    """Each `from_pretrained` asks the hub about a dozen files that are on disk already. Remember what it answered."""
    transport, answers = type(huggingface_hub.get_session()._transport), {}
    ask = transport.handle_request

    def remembering(self, request):
        if request.method != "HEAD" and not request.url.path.startswith("/api/"):
            return ask(self, request)
        if (key := (request.method, str(request.url))) not in answers or answers[key].status_code >= 429:
            (answer := ask(self, request)).read()
            answers[key] = answer
        headers = {name: value for name, value in answers[key].headers.items() if name != "content-encoding"}
        return type(answers[key])(answers[key].status_code, headers=headers, content=answers[key].content)

    transport.handle_request = remembering


ask_the_hub_once()


def pytest_collection_modifyitems(items):
    """The slowest files first, so that the test processes end together."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST)
    gc.freeze()  # Or every collection would walk through torch and transformers.


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")


@pytest.fixture(autouse=True, scope="module")
def survivors_frozen():
    """What earlier files left in caches stays, so no later collection need walk through it."""
    gc.collect()
    gc.freeze()
