"""Real vLLM as a sampler: it must give what our own gives, within the memory that it was given."""

import json
import logging
import weakref
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tiny
from tuneproof.errors import InputError
from tuneproof.runtime.sizes import sizes_in
from tuneproof.runtime.vllm_memory import HEADROOM, TOKENS_PER_PASS, Workload, vllm_memory
from tuneproof.stages.recipes import Decoding, Prompting
from tuneproof.tasks.constraints import Constraint
from tuneproof.tasks.contract import Environment
from tuneproof.workers.models.log_probs import plain_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.rollouts.collector import RolloutCollector
from tuneproof.workers.rollouts.engine import LocalEngine
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling import vllm_sampler
from tuneproof.workers.sampling.completions import Completion, DecodingRules
from vllm_tier import everywhere, import_architecture, open_sampler, runtime_of

pytestmark = pytest.mark.vllm

PROMPTS = [TokenRow([1, 4, *range(7, 9 + count), 2, 5]) for count in range(8)]


@pytest.fixture(scope="module", autouse=True)
def _llama():
    import_architecture("LlamaForCausalLM")


def complete(sampler, rules, temperature=0.0, prompts=PROMPTS):
    completions, finished = [Completion(rules, temperature, seed) for seed in range(len(prompts))], []
    sampler.complete(prompts, completions, lambda: finished.append(True))
    assert len(finished) == len(prompts)
    return completions


def tokens_of(completions):
    return [completion.ids for completion in completions]


def rules_for(engine, tokens, **decoding):
    builder = PromptBuilder(engine.renderer, Prompting(), Environment(), Path())
    return RolloutCollector(engine.sampler, engine.config, builder, Decoding(**decoding), tokens).rules


@everywhere
@pytest.mark.parametrize("temperature", [0.0, 0.6])
def test_its_log_probs_are_those_of_transformers_at_that_temperature(model, place, temperature):
    completions = complete(open_sampler(model, place=place), DecodingRules(12), temperature)
    rows = [TokenRow.ending(prompt.ids + done.ids, 12) for prompt, done in zip(PROMPTS, completions, strict=True)]
    expected = plain_log_probs(tiny.load(model), rows, temperature or 1.0).detach()
    gaps = torch.tensor([value for completion in completions for value in completion.log_probs]) - expected
    assert gaps.abs().mean() < (1e-5 if place[1] == "fp32" else 0.03)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model):
    sampler, rules = open_sampler(model), DecodingRules(10)
    together = tokens_of(complete(sampler, rules, 1.0, [PROMPTS[0]] * 4))
    assert len(set(map(tuple, together))) == 4
    assert tokens_of(complete(sampler, rules, 1.0, PROMPTS))[0] == together[0]


def test_only_the_tasks_stop_tokens_end_a_reply(tmp_path, model):
    own = LocalEngine(model, runtime_of(), None).sampler
    first, second = complete(own, DecodingRules(2))[0].ids
    folder = tiny.make_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first]}))
    rules = DecodingRules(12, stop_ids=[second])
    completions = complete(open_sampler(folder), rules)
    assert completions[0].ids == [first, second]
    assert tokens_of(completions) == tokens_of(complete(own, rules))


def test_a_stop_string_ends_the_request_at_once(model, monkeypatch):
    engine, sampler = LocalEngine(model, runtime_of(), None), open_sampler(model)
    unstopped = complete(engine.sampler, DecodingRules(100))
    stop = [engine.renderer.text(completion.ids[2:4]).strip() for completion in unstopped]
    rules = replace(rules_for(engine, 100, stop=tuple(filter(None, stop))), stop_ids=())
    steps, step = [], sampler._engine.step
    monkeypatch.setattr(sampler._engine, "step", lambda: steps.append(None) or step())
    completions = complete(sampler, rules)
    assert tokens_of(completions) == tokens_of(complete(engine.sampler, rules))
    assert all(completion.has_stopped for completion in completions)
    assert len(steps) == max(map(len, tokens_of(completions))) < 100


CONSTRAINTS = [
    Constraint(choice=["red", 'a "b"/é', "redder"]),
    Constraint(regex="#[0-9]{1,3}%(km|é+)"),
    Constraint(json_schema=json.dumps({"type": "array", "items": {"type": "boolean"}, "maxItems": 3})),
]


def test_a_constrained_reply_is_our_own_samplers(tmp_path):
    """There are so many prompts that vLLM reads one in two parts, and samples a token in between."""
    model = tiny.make_byte_model(tmp_path / "model")
    engine, sampler = LocalEngine(model, runtime_of(), None), open_sampler(model, has_constraint=True)
    generator = torch.Generator().manual_seed(0)
    for constraint, temperature in product(CONSTRAINTS, (0.0, 0.7)):
        prompts = [TokenRow(torch.randint(3, 250, (300,), generator=generator).tolist()) for _ in range(16)]
        assert sum(len(prompt.ids) for prompt in prompts) > TOKENS_PER_PASS
        rules = rules_for(engine, 16, constraint=constraint)
        ours, theirs = (complete(side, rules, temperature, prompts) for side in (engine.sampler, sampler))
        for own, other in zip(ours, theirs, strict=True):
            assert (other.ids, other.is_free, other.has_stopped) == (own.ids, own.is_free, own.has_stopped)
            assert other.log_probs == pytest.approx(own.log_probs, abs=1e-4)
        assert {is_free for completion in theirs for is_free in completion.is_free} == {True, False}


def test_a_probe_may_fill_the_whole_context(model):
    sampler = open_sampler(model)
    rows = [TokenRow.ending([3 + position % 17 for position in range(length)], 1 + length // 4) for length in (2, 128)]
    assert sampler.context == 128
    assert sampler.probe(rows) == pytest.approx(plain_log_probs(tiny.load(model), rows).tolist(), abs=1e-4)


def held_by(sampler):
    runner = sampler._engine.model_executor.driver_worker.model_runner
    return [weakref.ref(tensor) for tensor in (*runner.get_model().parameters(), *runner.kv_caches)]


@everywhere
@pytest.mark.parametrize("ending", ["closed", "followed by another"])
def test_an_engine_gives_its_weights_and_its_cache_back(model, place, ending, request):
    # pytest keeps log records, and one with an ImportError's traceback would hold the model.
    logging.disable(logging.ERROR)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    sampler = open_sampler(model, place=place)
    complete(sampler, DecodingRules(2))
    tensors = held_by(sampler)
    if ending == "closed":
        sampler.close()
    else:
        assert complete(open_sampler(model, place=place), DecodingRules(2)) and not sampler.is_open
    assert tensors and not any(tensor() is not None for tensor in tensors)


@everywhere
def test_a_sleeping_engine_wakes_before_it_is_closed(model, place, monkeypatch):
    monkeypatch.setattr(vllm_sampler, "vllm_memory", lambda *given: vllm_memory(*given)._replace(sleeps=True))
    sampler = open_sampler(model, place=place)
    with sampler.awake():
        complete(sampler, DecodingRules(2))
    core = sampler._engine.engine_core
    was_asleep, shutdown = [core.is_sleeping()], core.shutdown
    core.shutdown = lambda: was_asleep.append(core.is_sleeping()) or shutdown()
    sampler.close()
    del core.shutdown
    assert was_asleep == [True, False]


def test_linear_attention_needs_no_flashinfer_on_an_h100(model, monkeypatch):
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer

    config = open_sampler(model)._engine.vllm_config
    h100 = SimpleNamespace(is_cuda=lambda: True, is_device_capability=lambda capability: capability == 90)
    monkeypatch.setattr(layer, "current_platform", h100)
    assert layer._resolve_gdn_prefill_backend(config)[1] == "triton"


def with_cache_for(monkeypatch, model, tokens):
    """Pretend to a device that has room for vLLM with a cache of about this many tokens, and for no more."""
    sizes = sizes_in(model)
    plenty = vllm_memory(sizes, "fp32", Workload(), 2**40, 0)
    needed = plenty.total_bytes - plenty.cache_bytes + tokens * sizes.cache_bytes_per_token("fp32")
    monkeypatch.setattr(vllm_sampler, "device_memory", lambda _: (int(needed / (1 - HEADROOM)),) * 2)


def test_the_context_is_what_fits_the_cache(tmp_path, monkeypatch):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=2**17)
    with_cache_for(monkeypatch, model, 1000)
    sampler = open_sampler(model)
    assert 900 <= sampler.context <= 1000
    longest = TokenRow([7] * (sampler.context - 5))
    assert [len(done.ids) for done in complete(sampler, DecodingRules(5), 1.0, [longest, *PROMPTS])] == [5] * 9
    with pytest.raises(InputError, match=r'sampler: vLLM does not fit .* `sampler = "transformers"`'):
        open_sampler(model, work=Workload(tokens=2000))


def test_a_context_that_is_shorter_than_a_trainings_rows_is_an_error(tmp_path, monkeypatch):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=2**17)
    monkeypatch.setattr(vllm_sampler, "CACHE_ON_A_CPU", 512 * sizes_in(model).cache_bytes_per_token("fp32"))
    with pytest.raises(InputError, match=r"sampler: vLLM has room for \d{3} tokens, not for 600"):
        open_sampler(model, work=Workload(tokens=600))


def test_an_engine_inherits_no_graph_pool_and_no_addresses_and_only_a_trainings_splits_loras_sums(model):
    from vllm.lora.ops.triton_ops import utils
    from vllm.platforms import current_platform

    def parts_of_a_sum():
        return utils.get_lora_op_configs("shrink", 1, 8, 64, 16, 1)["split_k"]

    open_sampler(model, work=Workload(trains=True))
    assert parts_of_a_sum() > 1
    # What an engine on a card would leave behind.
    type(current_platform)._global_graph_pool, matrices = (0, 1), [torch.zeros(1, 1, 8, 16)]
    assert utils._get_lora_a_ptr(matrices, "cpu") and utils._get_lora_b_ptr(matrices, 0, "cpu")
    open_sampler(model)
    assert parts_of_a_sum() == 1
    assert not (current_platform._global_graph_pool or utils._LORA_A_PTR_DICT or utils._LORA_B_PTR_DICT)
