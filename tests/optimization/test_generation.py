"""`generate` on an optimized model, against the model's own, for tiny random architectures."""

import copy
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import assert_near

import megapick as mp
from megapick.core import state
from megapick.graph.execution import schedule
from megapick.graph.execution.memory import KEPT_WEIGHTS
from megapick.graph.execution.scheduler import Scheduler
from megapick.optimization.method_calls import users_code_in
from megapick.optimization.watching import WeightWatch

transformers = pytest.importorskip("transformers")

TOKENS = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PLAIN = TOKENS | {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
PLAIN |= {"initializer_range": 0.2}
GROUPED = PLAIN | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
TWO_STACKS = TOKENS | {"d_model": 64, "decoder_start_token_id": 1, "init_std": 0.2}
TWO_STACKS |= {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 96}.items()
}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
ARCHITECTURES = {
    "llama": GROUPED,
    "phi3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8, "num_hidden_layers": 1},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "gpt2": PLAIN,
    "gpt_neox": PLAIN | {"intermediate_size": 96},
    "gptj": PLAIN | {"rotary_dim": 8},
    "opt": PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "bloom": PLAIN,
    "bart": TWO_STACKS,
    "t5": TOKENS | T5 | {"decoder_start_token_id": 0},
}


def model_of(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name] | changes)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_config(config).eval().requires_grad_(False)


def prompt(batch=1, length=5, tokens=12):
    """The second sample is padded."""
    ids = torch.randint(3, 97, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:2, :2] = 0
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "min_new_tokens": tokens,
        "max_new_tokens": tokens,
    }


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a[0]) or function(*a, **k))
    return calls


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_padded_batch_gets_eagers_tokens_and_no_length_is_a_new_shape(name, monkeypatch):
    model, request = model_of(name), prompt(batch=3, tokens=14)
    fast, options = mp.optimize(model), {"return_dict_in_generate": True, "output_logits": True}
    fast.generate(**request)
    scheduled = count_calls(monkeypatch, Scheduler, "run")
    request |= {"min_new_tokens": 80, "max_new_tokens": 80}  # past the cache's first room
    actual, expected = (one.generate(**request, **options) for one in (fast, model))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=1e-4)
    assert not scheduled
    assert {trace.chosen for trace in fast.report.traces} == {"optimized"}


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=["beams", "sampling", "static", "cropping"],
)
def test_each_way_of_decoding_gives_eagers_tokens(options):
    model, request = model_of("llama"), prompt(tokens=30)
    request["input_ids"][0, 3:] = request["input_ids"][0, :2]  # for the lookup to find

    def tokens_of(one):
        torch.manual_seed(1)
        return one.generate(**request, **options)

    assert torch.equal(tokens_of(mp.optimize(model)), tokens_of(model))


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_a_step_is_one_chain_that_appends_in_place(name, monkeypatch):
    fast, request = mp.optimize(model_of(name)), prompt()
    cache = fast.generate(**request, return_dict_in_generate=True).cache
    assert "still torch's: nothing" in str(fast.report)
    chains = count_calls(monkeypatch, schedule.Chain, "__call__")
    fast.generate(**request)
    assert len(chains) == 12
    fast(torch.tensor([[5]]), cache=cache)
    address = cache.layers[0].keys.data_ptr()
    fast(torch.tensor([[6]]), cache=cache)
    assert cache.layers[0].keys.data_ptr() == address


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_what_the_caller_keeps_of_a_cache_stays_valid(name, mode):
    model, ids = model_of(name), torch.randint(3, 97, (2, 10))

    def story(one):
        def step(cache, token):
            return one(torch.full((2, 1), token), cache=cache).logits

        def sharing_tensors(cache):
            twin = copy.copy(cache)
            twin.layers = list(map(copy.copy, cache.layers))
            return twin

        cache = one(ids).cache
        seen = [step(cache, token) for token in (4, 5, 6)]
        kept, fork, deep = cache.layers[0].keys, sharing_tensors(cache), copy.deepcopy(cache)
        seen += [step(cache, 7), step(fork, 8), step(deep, 9), step(cache, 10), step(fork, 11)]
        cache.layers[0].keys.mul_(2)
        seen += [kept, step(cache, 12), step(fork, 13)]
        cache.reorder_cache(torch.tensor([1, 0]))
        seen.append(step(cache, 14))
        if name == "llama":
            longer = cache.layers[0].values
            cache.crop(-2)
            seen += [step(cache, 15), longer]
        return seen

    with mode():
        for actual, expected in zip(story(mp.optimize(model)), story(model), strict=True):
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_concurrent_requests_share_only_the_weights():
    model, requests = model_of("gpt2"), [prompt(length=4 + i, tokens=30) for i in range(6)]
    fast = mp.optimize(model)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda request: fast.generate(**request), requests))
    assert all(map(torch.equal, answers, (model.generate(**request) for request in requests)))


def test_shared_weights_are_hashed_once_for_each_graph_of_a_generate(monkeypatch):
    model, request = model_of("llama"), prompt()
    fast = mp.optimize(model, copy=False)
    fast.generate(**request)
    hashes = count_calls(monkeypatch, WeightWatch, "_hash")
    fast.generate(**request, streamer=None, logits_processor=transformers.LogitsProcessorList())
    assert len(hashes) == 2
    model.lm_head.weight.data.neg_()
    assert torch.equal(fast.generate(**request), model.generate(**request))


def test_a_callback_that_writes_to_the_weights_is_followed():
    model, request = model_of("llama"), prompt()

    def tokens_of(one):
        def flip(ids, scores):
            if ids.shape[1] in (8, 12):
                model.lm_head.weight.data.neg_()
            return scores

        return one.generate(**request, logits_processor=[flip])

    with pytest.warns(mp.MegapickWarning, match="hashes the weights in each step.*flip"):
        assert torch.equal(tokens_of(mp.optimize(model, copy=False)), tokens_of(model))


def test_the_prompt_and_the_steps_share_their_packed_weights():
    gc.collect()
    model = model_of("llama")
    fast = mp.optimize(model)
    fast.generate(**prompt())
    fast.generate(**prompt(batch=3))
    layers = [one for one in model.modules() if isinstance(one, torch.nn.Linear)]
    packed = sum(weight.nbytes for weight in state.process[KEPT_WEIGHTS].values())
    assert 1 <= packed / sum(layer.weight.nbytes for layer in layers) < 1.05


def test_a_token_out_of_range_raises_as_in_eager():
    model = model_of("gpt2")
    fast, ids = mp.optimize(model), torch.randint(97, (2, 6))
    for _ in range(2):
        assert_near(fast(ids).logits, model(ids).logits)
    for bad in (97, -1):
        ids[1, 3] = bad
        with pytest.raises(IndexError):
            fast(ids)


def test_whispers_encoder_and_decoder_both_run_programs():
    torch.manual_seed(0)
    sizes = {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(**TWO_STACKS, **sizes)
    model, features = (
        transformers.WhisperForConditionalGeneration(config).eval(),
        torch.randn(2, 8, 40),
    )
    fast = mp.optimize(model)
    assert torch.equal(*(one.generate(features, max_new_tokens=12) for one in (fast, model)))
    assert any("2x8x40" in trace.title and trace.calls for trace in fast.report.traces)


def test_the_users_code_is_found_wherever_an_argument_holds_it():
    def callback():
        pass

    class Streamer:
        pass

    method, cycle = transformers.GenerationMixin.generate, []
    cycle.append(cycle)
    holders = [
        {callback},
        (x for x in "ab"),
        SimpleNamespace(streamer=Streamer()),
        partial(callback),
    ]
    holders.append(transformers.PrefixConstrainedLogitsProcessor(callback, 1))
    assert all(users_code_in({"argument": [holder]}, method) for holder in holders)
    harmless = [cycle, torch.ones(2), transformers.GenerationConfig(), transformers.DynamicCache()]
    assert users_code_in(harmless, method) is None


@pytest.mark.filterwarnings("ignore::megapick.MegapickWarning")
def test_a_childs_hook_that_writes_to_the_weights_is_followed():
    model, request = model_of("llama", num_hidden_layers=1), prompt()
    weights = model.model.layers[0].mlp.down_proj.weight.numpy()
    steps = itertools.count()

    @torch.compiler.disable
    def flip(*_):
        if next(steps) % 12 in (5, 9):  # after some steps with no change
            weights[:] *= -1

    model.model.norm.register_forward_hook(flip)
    actual = mp.optimize(model, copy=False).generate(**request)
    assert torch.equal(actual, model.generate(**request))
