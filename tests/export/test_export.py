import csv
import json
import os
import shutil

import pytest
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tiny
from handover import SYSTEM, run_snippet, scored_replies
from harness import GRPO, SFT, Project, flip_a_byte, invoke, run_export_worker, snapshot
from judges import serve_a_rule
from tuneproof.errors import InputError
from tuneproof.export.card import model_card
from tuneproof.export.stored_run import find_run
from tuneproof.records.finding import Wanted
from tuneproof.stages.handover import GgufScore
from tuneproof.stages.scores import Scores
from tuneproof.storage import digest
from tuneproof.workers.stages import evaluate


def export_run(project, run, *flags):
    return invoke("export", run, project.folder / "out", "--results", project.results, *flags)


@pytest.mark.parametrize("merge", [False, True], ids=["adapter", "merged"])
@pytest.mark.extended
def test_plain_transformers_and_peft_reproduce_the_recorded_score(trained, model, merge, monkeypatch):
    monkeypatch.chdir(model.parent)
    assert export_run(trained, "grpo", *["--merge"] * merge).exit_code == 0
    folder = trained.folder / "out"
    model = (AutoModelForCausalLM if merge else AutoPeftModelForCausalLM).from_pretrained(folder, dtype="float32")
    tokenizer, right = AutoTokenizer.from_pretrained(folder), []
    with (trained.folder / "test.csv").open() as file:
        for row in csv.DictReader(file):
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": row["text"]}], add_generation_prompt=True, return_tensors="pt"
            )
            ids = model.generate(**prompt, generation_config=GenerationConfig.from_pretrained(folder))
            right.append(
                tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True) == row["category"]
            )
    rows = {row.run: row for row in trained.run().rows}
    assert sum(right) / len(right) == pytest.approx(rows["grpo"].score, abs=1e-6)
    assert rows["grpo"].score > rows["base"].score
    assert (folder / "adapter_config.json").exists() != merge

    card = (folder / "README.md").read_text()
    assert "grpo" in yaml.safe_load(card.split("---")[1])["tags"]
    assert all(
        text in card for text in (rows["grpo"].fingerprint, f"{rows['grpo'].score:.1%}", "14 of 14 modules moved")
    )
    assert json.loads(card.split("```json")[1].split("```")[0])["train"]["settings"]["group_size"] == 8


def test_a_merged_model_that_is_the_base_is_refused(trained, monkeypatch, capsys):
    monkeypatch.setattr("peft.LoraModel.merge_and_unload", lambda self: self.unload())
    assert run_export_worker(trained, "sft", trained.folder / "out", "merged") == 3
    assert "the export is not the trained model, so it was discarded. probe_mismatch" in capsys.readouterr().err


def test_rejected_blocked_and_altered_runs_are_refused(trained):
    trained.runs.update(bad=GRPO | {"reward": trained.function("return 1")}, child=SFT | {"start_from": "bad"})
    trained.run()
    flip_a_byte(trained.stage("train", "opd").folder / "adapter" / "adapter_model.safetensors")
    stage = trained.stage("train", "bad").folder
    for run, why in {
        "bad": "no_reward_variance",
        stage: "no_reward_variance",
        "child": "builds on",
        "opd": "files_altered",
    }.items():
        result = export_run(trained, run)
        assert (result.exit_code, why in result.stderr) == (3, True)
    assert not (trained.folder / "out").exists()


def test_what_cannot_be_exported_says_what_to_do(warm):
    with pytest.raises(InputError, match="Did you mean 'sft'"):
        export_run(warm, "sftt")
    with pytest.raises(InputError, match="Name it with --base"):
        export_run(warm, "sft", "--base", warm.folder)
    warm.config["seeds"] = [0, 1]
    warm.run()
    shutil.rmtree(warm.stage("train", "sft", seed=1).folder)
    with pytest.raises(InputError, match="not on this machine"):
        export_run(warm, "sft", "--seed", 1)
    shutil.copytree(warm.published, warm.folder / "out")
    with pytest.raises(InputError, match="not an empty folder"):
        export_run(warm, "sft")  # Without --seed, it is the first.


def test_a_short_run_in_bf16_can_be_merged(warm):
    warm.config["precision"], warm.runs["slight"] = "bf16", GRPO | {"learning_rate": 5e-5, "fast_path": False}
    assert warm.codes("slight") == set()
    assert run_export_worker(warm, "slight", warm.folder / "out", "merged") == 0


@pytest.mark.parametrize("merge", [False, True], ids=["adapter", "merged"])
def test_the_card_s_snippet_gives_the_scored_replies_with_no_system_message(instructed, workers_here, merge):
    usual = os.umask(0o027)
    try:
        assert export_run(instructed, "sft", *["--merge"] * merge).exit_code == 0
    finally:
        os.umask(usual)
    folder, scored = instructed.folder / "out", scored_replies(instructed, "sft")
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    names = run_snippet(folder, instructed.config["model"])
    assert {prompt: names["reply"](prompt) for prompt in scored} == scored
    render, question = names["tokenizer"].apply_chat_template, {"role": "user", "content": "see"}
    assert render([question], tokenize=False) == f"<s> system {SYSTEM} <end> user see <end> "
    assert SYSTEM not in render([{"role": "system", "content": "hat"}, question], tokenize=False)

    card = (folder / "README.md").read_text()
    assert f"````text\n{SYSTEM}\n````" in card and "```text\nfind {text}\n```" in card
    assert 'print(reply("find <text>"))' in card
    conclusion = card.split("## Conclusion")[1].split("##")[0]
    assert "This run, sft, has rank 1" in conclusion and "one seed" in conclusion


@pytest.mark.parametrize("merge", [False, True], ids=["adapter", "merged"])
def test_no_file_of_an_export_holds_a_path_a_key_or_a_plain_hash(project, workers_here, monkeypatch, merge):
    model = shutil.copytree(project.config["model"], project.folder / "base")
    saved = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(saved | {"cache_dir": "/home/ada/cache"}))
    project.config["model"], project.runs["sft"] = str(model), SFT | {"steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr("tuneproof.records.publishing.concealed", lambda record: record)
        project.run()
    path = find_run(project.results, Wanted("sft")).result.record_path
    body = json.loads(path.read_text())
    del body["digest"]
    body["label"]["variant"] = 'reward = "command:sh check.sh --key sk-123"'  # As version 0.1 wrote it.
    path.unlink()
    path.with_name(f"{path.name[:16]}-{digest(body)[:16]}.json").write_text(json.dumps(body | {"digest": digest(body)}))

    assert export_run(project, "sft", *["--merge"] * merge).exit_code == 0
    private = [str(project.folder), "/home/ada", "sk-123", *body["scores"]["items"], body["recipes"]["train"]["data"]]
    files = {file.name: file.read_bytes() for file in (project.folder / "out").iterdir()}
    assert [(name, text) for name, data in files.items() for text in private if text.encode() in data] == []
    record = json.loads(files["tuneproof-record.json"])
    assert record.pop("digest") == digest(record) and record["format"] == 2


@pytest.mark.extended
def test_stop_strings_end_an_export_s_replies_too(tmp_path, workers_here):
    project = Project(tmp_path / "demo", tiny.make_byte_model(tmp_path / "model"))
    project.task.update(stop=["a", "e"], max_new_tokens=8)
    project.runs["sft"] = SFT | {"steps": 2, "learning_rate": 1e-3}
    project.run()
    assert export_run(project, "sft", "--merge").exit_code == 0
    names, scored = run_snippet(project.folder / "out"), scored_replies(project, "sft")
    assert {prompt: names["reply"](prompt) for prompt in scored} == scored
    assert names["decoding"].stop_strings == ["a", "e"]
    assert Scores.read(project.stage("eval", "sft").folder / "scores.json").truncated < 1


def test_a_system_message_that_stands_in_the_data_is_the_default_only_if_all_items_have_it(project):
    for systems, default in {("hat", "hat"): "hat", ("hat", "cup"): None}.items():
        for name, rows in {"train": tiny.ROWS[2:20], "test": tiny.ROWS[:2]}.items():
            lines = [
                {"system": systems[index % 2], "instruction": text, "output": colour}
                for index, (text, colour) in enumerate(rows)
            ]
            (project.folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
            project.task[name] = f"{name}.jsonl"
        project.run()
        usage = find_run(project.results, Wanted("base"), may_be_untrained=True).usage()
        assert (usage.system, usage.system_varies) == (default, default is None)


def test_a_missing_part_of_llama_cpp_is_named_with_the_way_to_get_it(warm, monkeypatch):
    monkeypatch.setenv("PATH", str(warm.folder))
    monkeypatch.delenv("TUNEPROOF_LLAMA_CPP", raising=False)
    with pytest.raises(InputError, match=r"convert_hf_to_gguf.py was not found.*llama-cpp-python.*conda-forge"):
        export_run(warm, "sft", "--gguf", "Q8_0")
    (warm.folder / "convert_hf_to_gguf.py").touch()
    with pytest.raises(InputError, match=r"^--gguf: llama.cpp's llama-server was not found"):
        export_run(warm, "sft", "--gguf", "Q8_0")
    shutil.rmtree(warm.stage("data", "test").folder)
    with pytest.raises(InputError, match=r"the test items of .* are not on this machine"):
        export_run(warm, "sft", "--gguf", "Q8_0")
    assert not list(warm.folder.glob("*out*")) and not list(warm.folder.glob(".export-*"))


def test_the_card_pairs_a_gguf_file_s_score_with_the_run_s_by_item(warm):
    record = find_run(warm.results, Wanted("sft")).record
    items = list(record.scores.items)
    before = record.scores.model_copy(update={"items": {item: float(index < 12) for index, item in enumerate(items)}})
    after = before.model_copy(update={"items": before.items | dict.fromkeys(items[:9], 0.0) | {items[-1]: 1.0}})
    facts = {"file": "model-Q2_K.gguf", "type": "Q2_K", "size": 10**8, "sha256": "", "llama_cpp": "b1"}
    gguf = GgufScore(**facts, scores=after, prompts=18, prompts_alike=17)
    card = model_card(record.model_copy(update={"scores": before}), None, True, gguf=gguf)
    assert all(text in card for text in ("| 66.7% |", "| 22.2% |", "| -44.4 [-", "| 1, 9 |", "makes other tokens"))


@pytest.mark.extended
def test_scoring_a_run_again_finds_its_judge_and_leaves_its_stages_as_they_are(warm, tmp_path):
    with serve_a_rule(tmp_path / "tokenizer") as server:
        warm.task["grader"] = server.table()
        warm.run()
        stage = warm.stage("eval", "sft").folder
        before, scratch = snapshot(stage), tmp_path / "scratch"
        job = find_run(warm.results, Wanted("sft")).evaluation(None, scratch, is_graded=True)
        evaluate.run(job, warm.heard)
    assert Scores.read(scratch / "scores.json").items == Scores.read(stage / "scores.json").items
    assert snapshot(stage) == before
