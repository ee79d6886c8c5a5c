"""Named models' weights, from a hub of the test's own. Nothing here reaches a real host."""

import hashlib
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import h5py
import pytest

from cnnviz_cli.models.catalogue import CATALOGUE, Pin
from cnnviz_cli.models.source import keras_weights_path, weights_on_disk
from cnnviz_cli.runtime import opening
from cnnviz_cli.support.errors import CnnvizError

WEIGHTS, PINNED, LATEST = b"the pinned weights", "a" * 40, "b" * 40
ENTRY = replace(
    CATALOGUE["resnet18"], pin=Pin(PINNED, hashlib.sha256(WEIGHTS).hexdigest(), len(WEIGHTS))
)


@pytest.fixture
def hub(monkeypatch, own_hub):
    state = SimpleNamespace(files={}, agents=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.agents.append(self.headers["User-Agent"])
            revision = self.path.split("/")[-2].replace("main", LATEST)
            content = state.files.get(revision, b"")
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", len(content))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", revision)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    own_hub(Handler)
    monkeypatch.setattr(opening, "find_entry", lambda name: ENTRY)
    return state


def located(name="resnet18", offline=False):
    return opening.locate(name, None, offline, lambda message: None)[1]


@pytest.mark.parametrize("files", [{PINNED: WEIGHTS, LATEST: b"retrained"}, {LATEST: WEIGHTS}])
def test_the_pinned_weights_come_from_any_hub_that_has_them(hub, files):
    hub.files = files
    assert located().read_bytes() == located(offline=True).read_bytes() == WEIGHTS
    assert hub.agents
    assert not any("torch" in agent for agent in hub.agents), "telemetry tells what is installed"


def test_other_weights_are_never_taken_for_the_pinned_ones(hub):
    hub.files = {LATEST: WEIGHTS.upper()}
    with pytest.raises(CnnvizError, match=r"another file.*--weights FILE"):
        located()
    assert weights_on_disk(ENTRY) is None


def test_a_short_file_in_the_hub_s_cache_is_fetched_again(hub):
    hub.files = {PINNED: WEIGHTS}
    short = located().resolve()
    short.chmod(0o644)
    short.write_bytes(WEIGHTS[:5])
    assert weights_on_disk(ENTRY) is None
    assert located().read_bytes() == WEIGHTS


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("kept", [0, 30, -1])
def test_a_keras_download_cut_short_is_fetched_again(records, monkeypatch, libver, kept):
    monkeypatch.setenv("KERAS_HOME", "home")
    with h5py.File("whole.h5", "w", libver=libver) as file:
        file["weights"] = range(1000)
    whole, path = Path("whole.h5").read_bytes(), keras_weights_path(CATALOGUE["mobilenet"])
    path.parent.mkdir(parents=True)
    path.write_bytes(whole[:kept])

    def download(entry):  # as Keras does for a file that has no checksum
        if not path.exists():
            path.write_bytes(whole)
        return path

    def listed():
        return next(one for one in records("models") if one["name"] == "mobilenet")["downloaded"]

    monkeypatch.setattr("cnnviz_cli.runtime.keras.applications.download_weights", download)
    assert not listed()
    assert located("mobilenet").read_bytes() == whole
    assert listed()
