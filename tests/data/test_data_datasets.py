"""Hugging Face datasets, from a folder and from a small stand-in for the hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from test_data_stages import frozen, named, planned, png

from harness import ROOT, Heard
from tuneproof.data.example import read_examples
from tuneproof.errors import InputError
from tuneproof.workers.runner import run_stage

OLD, NEW, CSV = "a" * 40, "b" * 40, "c" * 40
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train.parquet}
  - {split: test, path: main/test.parquet}
- config_name: small
  data_files:
  - {split: train, path: main/test.parquet}
---
"""
PLAN = """
import pathlib, sys
from test_data_stages import planned, survey
from tuneproof.stages.job import Job
plan = planned(pathlib.Path(), **eval(sys.argv[1]))
for folder in plan.data:
    survey.Surveys(plan.data)[folder]
Job(stages=list(plan.data.values())).write(pathlib.Path("job.json"))
"""


def labelled(texts):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    return datasets.Dataset.from_dict({"text": list(texts), "label": [1, 0]}, datasets.Features(features))


def repository(folder, train="ab"):
    labelled(train).to_parquet(folder / "main" / "train.parquet")
    labelled("cd").to_parquet(folder / "main" / "test.parquet")
    (folder / "README.md").write_text(CARD)
    return folder


def plain_csv(folder):
    folder.mkdir()
    (folder / "train.csv").write_text("text,label\nNA,007\nz,1\n")
    return folder


def pairs(examples):
    return {example.prompt: example.answer for example in examples}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def hub(tmp_path):
    """Serves owner/set at three commits, of which NEW is main."""
    commits = {OLD: repository(tmp_path / OLD, "xy"), NEW: repository(tmp_path / NEW), CSV: plain_csv(tmp_path / CSV)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, headers = self.answer(unquote(urlsplit(self.path).path).strip("/").split("/"))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

        def answer(self, parts):
            if "owner" not in parts or "set" not in parts:
                return 404, b"", {"X-Error-Code": "RepoNotFound"}
            action, revision, *path = parts[parts.index("set") + 1 :] or ["revision", "main"]
            folder = commits[commit := NEW if revision == "main" else revision]
            if action == "revision":
                return 200, json.dumps({"id": "owner/set", "sha": commit}).encode(), {}
            if not (target := folder.joinpath(*path)).exists():
                return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            if action == "resolve":
                body = target.read_bytes()
                return 200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
            listing = [
                {
                    "type": "file" if entry.is_file() else "directory",
                    "path": str(entry.relative_to(folder)),
                    "oid": "0",
                    "size": entry.stat().st_size,
                }
                for entry in (target.iterdir() if "recursive=false" in self.path.lower() else target.rglob("*"))
            ]
            return 200, json.dumps(listing).encode(), {}

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_folder_gives_its_splits_with_class_names_and_is_fingerprinted_by_content(tmp_path):
    repository(tmp_path / "set")
    task = {split: {"dataset": "set", "config": "main"} for split in ("train", "test")}
    splits = frozen(tmp_path, **task)
    assert (pairs(splits["train"]), pairs(splits["test"])) == ({"a": "yes", "b": "no"}, {"c": "yes", "d": "no"})
    repository(tmp_path / "set", "ef")
    stale = planned(tmp_path, **task)
    assert all(str(tmp_path) not in stage.recipe.model_dump_json() for stage in stale.data.values())
    repository(tmp_path / "set", "gh")
    with pytest.raises(InputError, match="changed after this run was planned"):
        run_stage(list(stale.data.values())[-1], Heard())
    assert pairs(frozen(tmp_path, **task)["train"]) == {"g": "yes", "h": "no"}


def test_a_datasets_csv_stays_as_typed(tmp_path):
    splits = frozen(tmp_path, train={"dataset": plain_csv(tmp_path / "set").name})
    assert pairs(splits["train"] + splits["test"]) == {"NA": "007", "z": "1"}


def test_a_saved_dataset_brings_its_images(tmp_path):
    pictures = [{"bytes": png(colour), "path": None} for colour in ("red", "blue")]
    dataset = labelled("ab").add_column("image", pictures).cast_column("image", datasets.Image())
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "set")
    splits = frozen(tmp_path, train={"dataset": "set"}, images=True)
    images_by_answer = {example.answer: example.messages[0].images for example in splits["train"] + splits["test"]}
    assert images_by_answer == {"yes": (named(png("red")),), "no": (named(png("blue")),)}


def test_moving_a_folder_of_images_changes_no_fingerprint(tmp_path):
    (folder := tmp_path / "set" / "train").mkdir(parents=True)
    for colour in ("red", "blue"):
        (folder / colour).mkdir()
        (folder / colour / "a.png").write_bytes(png(colour))
    keys = {"images": True, "template": "Which colour?"}
    before = planned(tmp_path, train={"dataset": "set"}, **keys).data.keys()
    (tmp_path / "set").rename(tmp_path / "moved")
    assert planned(tmp_path, train={"dataset": "moved"}, **keys).data.keys() == before
    splits = frozen(tmp_path, train={"dataset": "moved"}, **keys)
    images_by_answer = {example.answer: example.messages[0].images for example in splits["train"] + splits["test"]}
    assert images_by_answer == {colour: (named(png(colour)),) for colour in ("red", "blue")}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"dataset": "set"}, r"\['main', 'small'\]. Set `config`"),
        ({"dataset": "set", "config": "main", "split": "tests"}, "no split 'tests'.*Did you mean 'test'"),
        ({"dataset": "set", "revision": "v1"}, "has no revisions"),
        ({"dataset": "script"}, "those are never run"),
        ({"dataset": "json"}, "not a folder or a hub id"),
        ({"dataset": "owner/not-cached"}, r"tasks\.t\.train: dataset 'owner/not-cached' is unresolved"),
    ],
)
def test_bad_datasets(tmp_path, source, message):
    repository(tmp_path / "set")
    (repository(tmp_path / "script") / "script.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(InputError, match=message):
        frozen(tmp_path, train=source)


@pytest.mark.extended
def test_workers_find_offline_the_very_commit_that_planning_fetched(tmp_path, hub):
    paths = os.pathsep.join(str(ROOT / name) for name in ("src", "tests", "tests/data"))
    overrides = {
        "HF_HOME": str(tmp_path / "home"),
        "HF_ENDPOINT": hub,
        "PYTHONPATH": paths,
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | overrides

    def python(*arguments, **more):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment | more, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    source = {"dataset": "owner/set", "config": "main"}
    task = {
        "test": source | {"revision": OLD, "split": "train"},
        "validation": {"dataset": "owner/set", "revision": CSV, "split": "train"},
        "train": source,
    }
    python("-c", PLAN, repr(task))
    python("-c", PLAN, repr(task), HF_HUB_OFFLINE="1")
    python("-m", "tuneproof.workers", "job.json")
    jobs = json.loads((tmp_path / "job.json").read_text())["stages"]
    assert [job["recipe"]["source"]["revision"] for job in jobs] == [OLD, CSV, NEW]
    stored = [pairs(read_examples(tmp_path / job["folder"])) for job in jobs]
    assert stored == [{"x": "yes", "y": "no"}, {"NA": "007", "z": "1"}, {"a": "yes", "b": "no"}]
