"""A hub model stays at the commit that was first planned, online and offline. The hub is a stand-in on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from tuneproof.data.formats.hub import pinned_commit
from tuneproof.data.sources import Dataset
from tuneproof.errors import InputError
from tuneproof.runtime.models import fetch, resolve_model
from tuneproof.stages.recipes import HubModel

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = SimpleNamespace(commit=OLD, cache=tmp_path / "models--owner--model", status=200, code="")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"id": "owner/model", "sha": state.commit}).encode()
            self.send_response(state.status)
            self.send_header("X-Error-Code", state.code)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub, "dataset_info", api.dataset_info)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", api.snapshot_download)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield state
        server.shutdown()


def commit_of(name, weights=True):
    return resolve_model(name, Path(), weights)[0].commit


def cache(hub, commit, is_main=False):
    (hub.cache / "snapshots" / commit).mkdir(parents=True)
    (hub.cache / "snapshots" / commit / "config.json").write_text("{}")
    if is_main:
        (hub.cache / "refs").mkdir(exist_ok=True)
        (hub.cache / "refs" / "main").write_text(commit)


@pytest.mark.parametrize("name", ["owner/model", "owner/model@refs/pr/1"])
def test_the_first_commit_holds_when_the_hub_moves_on_and_offline(hub, monkeypatch, name):
    assert commit_of(name) == OLD
    hub.commit = NEW
    assert commit_of(name) == commit_of(name, weights=False) == OLD
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert commit_of(name) == OLD


def test_another_programs_download_moves_nothing_until_the_user_does(hub):
    cache(hub, OLD, is_main=True)
    hub.commit = NEW
    assert commit_of("owner/model") == OLD
    cache(hub, NEW, is_main=True)
    assert (commit_of("owner/model"), commit_of(f"owner/model@{NEW}")) == (OLD, NEW)
    assert not huggingface_hub.scan_cache_dir(hub.cache.parent).warnings
    (hub.cache / "refs" / "tuneproof" / "main").unlink()
    assert commit_of("owner/model") == NEW


def test_offline_a_download_without_a_note_is_offered_by_its_commit(hub, monkeypatch):
    cache(hub, OLD)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"name a commit that is cached, such as owner/model@{OLD}"):
        commit_of("owner/model")


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (403, "GatedRepo", "Accept its licence at huggingface.co/(datasets/)?owner/model, .*whoami"),
        (401, "GatedRepo", "Accept its licence .*hf auth login"),
        (403, "", "Let the token read"),
        (429, "", "too many requests. Run again"),
        (401, "RepoNotFound", "unknown .*Correct the name"),
        (404, "RevisionNotFound", "unknown .*the revision"),
        (500, "", "Check the name, the network"),
    ],
)
def test_each_refusal_of_the_hub_gets_its_own_advice(hub, monkeypatch, status, code, advice):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The library waits between its retries.
    hub.status, hub.code = status, code
    for ask in (
        lambda: commit_of("owner/model"),
        lambda: fetch(HubModel(id="owner/model", commit=OLD)),
        lambda: pinned_commit(Dataset(dataset="owner/model")),
    ):
        with pytest.raises(InputError, match=advice):
            ask()
