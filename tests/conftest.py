import os
import shutil
import signal
import threading
from http.server import HTTPServer

import pytest
from huggingface_hub import constants
from hypothesis import settings
from playwright.sync_api import sync_playwright
from support import Result

from cnnviz_cli.cli.app import make_app
from cnnviz_cli.running.parallel import workers_joined

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests also run ONNX Runtime by itself

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command line does


pytest_plugins = ["selection"]


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """One compiled cache for the whole run, and none of the developer's settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CNNVIZ_")]:
            patch.delenv(name)
        patch.setenv("CNNVIZ_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        yield


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process, which spares importing TensorFlow each time."""

    def run(*arguments):
        words = list(map(str, arguments))
        capfd.readouterr()
        # A real process takes its workers with it when it exits.
        with pytest.raises(SystemExit) as stop, workers_joined():
            make_app(next(iter(words), None))(words, prog_name="cnnviz")
        return Result(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def records(cli):
    """The records of a run that must succeed."""

    def run(*arguments):
        result = cli(*arguments, "--json")
        assert result.code == 0, result
        return result.records

    return run


@pytest.fixture
def own_hub(monkeypatch, tmp_path):
    """Starts a server with the handler given, and points the hub's client and cache at it."""
    servers = []

    def start(handler):
        servers.append(server := HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
        monkeypatch.setattr("huggingface_hub.utils._headers.is_torch_available", lambda: True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIZ_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def page():
    chromium = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, trouble = browser.new_page(offline=True), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
        yield page
        browser.close()
        assert trouble == []
