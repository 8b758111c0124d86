"""`plan` tells from configs alone whether each stage fits the card, and what would make it."""

import json
import re
import tomllib

import pytest

from cards import on_the_hub, plug_in, qwen3_config
from harness import GRPO, OPD, ROOT, SFT, invoke
from tuneproof.runtime.sizes import model_sizes, sizes_in, stored_parameters
from tuneproof.workflow.cautions import warn
from tuneproof.workflow.rounds import Rounds

GPU_QUICKSTART = ROOT / "pipelines" / "gpu-quickstart" / "pipeline.toml"
GIB = 2**30


@pytest.fixture
def large(project, tmp_path, monkeypatch):
    """Gives the pipeline a Qwen3 of that size, and the machine that many cards of 24 GB."""

    def choose(size, cards=1, **keys):
        plug_in(tmp_path, monkeypatch, ["24564 MiB"] * cards)
        project.config.update(model=on_the_hub(tmp_path, monkeypatch, size), device="auto", **keys)
        return project

    return choose


def fits_of(project):
    stages = json.loads(invoke("plan", project.file, "--results", project.results, "--json").stdout)["stages"]
    return {f"{stage['kind']} {stage['run']}": stage["fit"] for stage in stages if stage["kind"] != "data"}


def follow(project, run, remedy):
    """Writes a remedy's settings into the pipeline file, as a user would."""
    for key, value in tomllib.loads("\n".join(re.findall("`(.*?)`", remedy))).items():
        tables = {"max_new_tokens": project.task} | dict.fromkeys(
            ["backend", "gpus", "batch_size", "lora_rank"], project.runs[run]
        )
        tables.get(key, project.config)[key] = value


def test_sizes_from_a_config_agree_with_the_weights(model):
    config = json.loads((model / "config.json").read_text())
    assert model_sizes(config).parameters == pytest.approx(stored_parameters(model), rel=0.02)
    assert sizes_in(model).parameters == stored_parameters(model)
    sizes = model_sizes(qwen3_config("8B"))
    assert sizes.parameters == pytest.approx(8.19e9, rel=0.01)
    assert sizes.cache_bytes_per_token("bf16") == 144 * 1024
    assert 5.5 < sizes.weight_bytes("bf16", "nf4") / GIB < 6.5  # The embeddings and the head stay in bf16.
    assert model_sizes(config | {"quantization_config": {"quant_method": "mxfp4"}}, 7) == model_sizes(config)


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"hidden_size": "wide"}', '{"text_config": 3}'])
def test_a_config_that_is_not_understood_gives_no_sizes(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert sizes_in(tmp_path) is None


@pytest.mark.extended
@pytest.mark.parametrize(
    ("size", "keys", "run", "new_tokens", "expected"),
    [
        ("14B", {}, SFT, 3, '`quantization = "nf4"`'),
        ("8B", {"precision": "fp32"}, SFT, 3, '`precision = "bf16"`'),
        ("8B", {"sampler": "vllm"}, GRPO, 3, '`sampler = "transformers"`'),
        ("8B", {"sampler": "transformers"}, GRPO, 32000, "`max_new_tokens = "),
        ("14B", {"cards": 4}, SFT | {"backend": "verl"}, 3, "`gpus = 2`"),
    ],
    ids=["nf4", "bf16", "own sampler", "fewer tokens", "more cards"],
)
def test_each_remedy_makes_the_stage_fit(large, size, keys, run, new_tokens, expected):
    project = large(size, **keys)
    project.runs["run"] = {key: value for key, value in run.items() if key != "start_from"}
    project.task["max_new_tokens"] = new_tokens
    fit = fits_of(project)["train run"]
    assert fit["fits"] is False and fit["needed_mb"] > fit["card_mb"] == 24564
    assert any(remedy.startswith(expected) for remedy in fit["remedies"]), fit
    for number, remedy in enumerate(fit["remedies"]):
        follow(mended := project.copy(project.folder.with_name(str(number))), "run", remedy)
        assert fits_of(mended)["train run"]["fits"], remedy


def test_a_teacher_counts_unless_it_is_the_students_model_and_may_be_served(large, tmp_path, monkeypatch):
    project = large("8B", sampler="transformers")
    project.runs.update(sft=SFT, own=OPD, opd=OPD | {"teacher": on_the_hub(tmp_path, monkeypatch, "4B")})
    fits = fits_of(project)
    assert [name for name, fit in fits.items() if not fit["fits"]] == ["train opd"]
    assert "a teacher on a server" in fits["train opd"]["remedies"]


def test_a_target_counts_in_full_beside_4_bit_weights(large, tmp_path, monkeypatch):
    project = large("1.7B", quantization="nf4")
    project.task["under_test"] = {"model": on_the_hub(tmp_path, monkeypatch, "14B"), "scorer": "exact"}
    fit = fits_of(project)["eval base"]
    assert fit["needed_mb"] * 2**20 > model_sizes(qwen3_config("14B")).weight_bytes("bf16")
    assert fit["remedies"] == ["`under_test.model` on a server"]


def test_without_a_card_plan_gives_the_need_and_on_a_cpu_nothing(large, monkeypatch):
    project = large("8B", sampler="transformers")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert fits_of(project) == {"eval base": None}
    project.config["device"] = "cuda"
    fit = fits_of(project)["eval base"]
    assert (fit["fits"], fit["card_mb"]) == (None, None) and 15.3 < fit["needed_mb"] / 1024 < 18
    assert "needs a card of 1" in invoke("plan", project.file, "--results", project.results).stdout


def test_a_model_that_cannot_be_looked_up_is_passed_over_quietly(large, capsys):
    project = large("8B")
    project.config["model"] = "someone/something@" + "0" * 40
    assert fits_of(project) == {"eval base": None}
    warn(Rounds(project.file, project.results))
    assert capsys.readouterr().err == ""


@pytest.mark.extended
def test_a_run_warns_once_before_it_fetches_weights(large):
    project = large("14B", sampler="transformers")
    errors = project.command().stderr  # The hub is offline, so the fetching fails.
    assert errors.count("warning: by an estimate, eval colours/base does not fit the card's 24.0 GiB") == 1
    assert errors.index('It would with `quantization = "nf4"`') < errors.index("none could be had from the hub")


@pytest.mark.extended
@pytest.mark.parametrize("sampler", ["vllm", "transformers"])
def test_the_gpu_quickstart_fits_24_gb(large, sampler):
    project = large("1.7B")
    project.config = tomllib.loads(GPU_QUICKSTART.read_text()) | {"sampler": sampler, "container": "none"}
    fits = fits_of(project)
    assert len(fits) == 13 and all(fit["fits"] for fit in fits.values())
