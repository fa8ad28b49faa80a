"""Whole calls of `generate`, greedy and under default settings, beside eager and CTranslate2.

A step's time is that of a long call less that of a call for one token, which is the prompt's. The
share is the bytes of a step's weights and cache over its time, against the bandwidth at which a
loop in C reads in the same round. llama.cpp runs if `llama-bench` and GGUF files are given; it
is timed by that program, which does no sampling. With `--precision`, the model calibrates on its
first calls, and the perplexity is that of other text.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import samples
import torch
import torch.nn.functional as F
import transformers
from harness import describe_machine, seconds_of

import megapick as mp
from megapick.algorithms.compiled import library, targets
from megapick.runtime import c_compiler, torch_internals
from megapick.runtime.devices import host_memory

MODELS = {
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "GPT-2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "t5-small": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    "whisper-tiny": ("openai/whisper-tiny", transformers.WhisperForConditionalGeneration),
}
TEXT = "translate English to German: The old lighthouse keeper climbed the stairs every night. "
STEPS, RARE_TOKEN = 48, 7  # which takes the place of the one that would end the text
BYTES_OF_A_WEIGHT = {"bfloat16": 2, "int8_weights": 1 + 4 / 64, "int8": 1}  # with its scale
READ_BYTES = 512 << 20
READING = """
static const vec *memory;
static long count;  // for each thread
static void read_share(int64_t thread, int64_t end, void *unused) {
    vec sums[4] = {0};
    for (const vec *v = memory + thread * count; v < memory + end * count; v += 4)
        UNROLLED for (int i = 0; i < 4; i++) __builtin_prefetch(v + i + 64, 0, 2), sums[i] += v[i];
    UNROLLED for (int i = 0; i < 4; i++) __asm__ volatile("" : : VECTOR_REGISTER(sums[i]));
}
void read_all(const vec *start, long bytes, long threads) {
    memory = start, count = bytes / threads / sizeof(vec) / 4 * 4;
    megapick_parallel_for(0, threads, 1, read_share, 0);
}
"""

Generate = Callable[[int], list[int]]  # from a number of new tokens to the first sample's


def bandwidth_meter() -> Callable[[], float]:
    flags = [*targets.FLAGS, *library.known_target().flags]
    built = c_compiler.load(targets.source(()) + READING, flags)
    pointer = ctypes.c_void_p.in_dll(built, "megapick_parallel_for")
    pointer.value = torch_internals.address_of("torch_parallel_for")
    block = host_memory.allocate(READ_BYTES).view(torch.float32).normal_()

    def read() -> None:
        built.read_all(*map(ctypes.c_long, (block.data_ptr(), READ_BYTES, torch.get_num_threads())))

    return lambda: READ_BYTES / statistics.median(seconds_of(read) for _ in range(7))


def request_for(model: Any, tokenizer: Any, batch: int, context: int) -> dict[str, Any]:
    if model.main_input_name == "input_features":
        features = torch.randn(batch, 80, 3000, generator=torch.Generator().manual_seed(0))
        return {"input_features": features.to(model.dtype), "language": "en"}
    ids = tokenizer([TEXT * context] * batch, return_tensors="pt").input_ids[:, :context]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def by_transformers(model: Any, request: dict[str, Any], beams: int, count: int) -> list[int]:
    options = {"max_new_tokens": count, "eos_token_id": RARE_TOKEN, "num_beams": beams}
    tokens = model.generate(**request, **options, do_sample=False)[0, -count:].tolist()
    if len(tokens) != count or RARE_TOKEN in tokens:
        raise SystemExit("the text ended early")
    return tokens


def by_ctranslate2(name: str, tokenizer: Any, request: dict[str, Any], folder: str) -> Generate:
    ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
    threads = {"compute_type": "float32", "intra_threads": torch.get_num_threads()}
    if "input_features" in request:
        whisper = ctranslate2.models.Whisper(folder, **threads)
        features = ctranslate2.StorageView.from_array(request["input_features"].numpy())
        start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        hidden = [-1, tokenizer.eos_token_id]

        def transcribe(count: int) -> list[int]:
            # It gives the new tokens half of `max_length`, and counts the prompt in that.
            options = {"max_length": max(2 * count, len(start) + count), "suppress_tokens": hidden}
            return whisper.generate(features, [start], beam_size=1, **options)[0].sequences_ids[0]

        return transcribe
    words = [tokenizer.convert_ids_to_tokens(request["input_ids"][0])]
    never = tokenizer.convert_ids_to_tokens(RARE_TOKEN)
    if transformers.AutoConfig.from_pretrained(name).is_encoder_decoder:
        translate = partial(
            ctranslate2.Translator(folder, **threads).translate_batch,
            words,
            beam_size=1,
            end_token=never,
        )
        return lambda n: tokenizer.convert_tokens_to_ids(
            translate(max_decoding_length=n)[0].hypotheses[0]
        )
    complete = partial(
        ctranslate2.Generator(folder, **threads).generate_batch, words, end_token=never
    )
    return lambda n: complete(max_length=n, include_prompt_in_result=False)[0].sequences_ids[0]


def by_llama_cpp(program: Path, file: Path) -> float:
    """A step's seconds."""
    options = ["-p", "0", "-n", str(STEPS), "-r", "1", "-t", str(torch.get_num_threads())]
    output = subprocess.check_output(
        [program, "-m", file, *options, "-o", "json"], stderr=subprocess.DEVNULL
    )
    return 1 / json.loads(output)[0]["avg_ts"]


def perplexity(model: Any, name: str) -> float:
    with torch.no_grad():
        texts = samples.passages(name, 128, 24)
        losses = [F.cross_entropy(model(ids).logits[0, :-1].float(), ids[0, 1:]) for ids in texts]
    return float(torch.stack(losses).mean().exp())


def bytes_of_a_step(model: Any, request: dict[str, Any], precision: str | None) -> int:
    """The weights of the products that a step runs, and the cache in the middle of the call."""
    weights: dict[Any, float] = {}

    def note(module: torch.nn.Module, *_: Any) -> None:
        weights[module] = module.weight.numel() * BYTES_OF_A_WEIGHT.get(
            precision, model.dtype.itemsize
        )

    kinds = torch.nn.Linear, transformers.Conv1D
    hooks = [one.register_forward_hook(note) for one in model.modules() if isinstance(one, kinds)]
    hooks.append(model.register_forward_pre_hook(lambda *_: weights.clear()))
    by_transformers(model, request, 1, 2)
    for hook in hooks:
        hook.remove()
    if model.config.is_encoder_decoder:
        return int(sum(weights.values()))
    config, (batch, context) = model.config, request["input_ids"].shape
    shared = (
        getattr(config, "num_key_value_heads", config.num_attention_heads)
        / config.num_attention_heads
    )
    row = 2 * config.num_hidden_layers * config.hidden_size * shared * model.dtype.itemsize
    return int(sum(weights.values()) + batch * (context + STEPS / 2) * row)


def prompt_and_step(generate: Generate) -> tuple[float, float]:
    time.sleep(0.15)  # the last contender's threads spin for a while
    generate(1)
    prompt = seconds_of(partial(generate, 1))
    return prompt, (seconds_of(partial(generate, 1 + STEPS)) - prompt) / STEPS


def race(title: str, args: argparse.Namespace, bandwidth: Callable[[], float], folder: str) -> None:
    name, kind = MODELS[title]
    model = kind.from_pretrained(name, dtype=getattr(torch, args.dtype)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    request = request_for(model, tokenizer, args.batch, args.context)
    fast, kind_of_run = mp.optimize(model, precision=args.precision), args.precision or args.dtype
    contenders: dict[str, Generate] = {
        who: partial(by_transformers, one, request, args.beams)
        for who, one in {"megapick": fast, "eager": model}.items()
    }
    cold = seconds_of(partial(contenders["megapick"], 1 + STEPS))
    if kind_of_run == "float32" and args.batch == args.beams == 1 and not args.alone:
        contenders["CTranslate2"] = by_ctranslate2(name, tokenizer, request, folder)
    texts = {who: generate(1 + STEPS) for who, generate in contenders.items()}
    if kind_of_run == "float32" and texts["megapick"] != texts["eager"]:
        raise SystemExit("the tokens differ from eager's")
    if len(texts.get("CTranslate2", texts["eager"])) != 1 + STEPS:
        raise SystemExit("CTranslate2 gave another number of tokens")
    turns = {who: partial(prompt_and_step, generate) for who, generate in contenders.items()}
    if args.alone:
        del turns["eager"]
    if (
        args.llama_bench
        and not args.alone
        and (file := args.gguf / f"{title}-{kind_of_run}.gguf").exists()
    ):
        turns["llama.cpp"] = lambda: (float("nan"), by_llama_cpp(args.llama_bench, file))
    size, rounds = bytes_of_a_step(model, request, args.precision), []
    for _ in range(args.rounds):
        rounds.append({who: (*turn(), bandwidth()) for who, turn in turns.items()})
    print(f"{title}, {kind_of_run}: {size / 1e6:.0f} MB a step, {cold:.0f} s from cold")
    if args.precision:
        print(fast.report.precision)
        if not model.config.is_encoder_decoder:
            print(f"perplexity: {perplexity(fast, name) / perplexity(model, name):.4f} of eager's")
    for who in turns:
        prompt, step, speed = map(
            statistics.median, zip(*(one[who] for one in rounds), strict=True)
        )
        share = statistics.median(size / one[who][1] / one[who][2] for one in rounds)
        lead = statistics.median(one[who][1] / one["megapick"][1] for one in rounds)
        other = "; other tokens than eager's" * (texts.get(who, texts["eager"]) != texts["eager"])
        rate = f"{1 / step:4.0f} steps/s, {share:.0%} of {speed / 1e9:.0f} GB/s"
        print(f"  {who:12} {rate}, {lead:.2f} of our time; prompt {prompt * 1e3:.0f} ms{other}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--precision", choices=BYTES_OF_A_WEIGHT)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--context", type=int, default=16, help="the tokens of the prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--alone", action="store_true", help="time no peer")
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--gguf", type=Path, help="a folder with files such as GPT-2-float32.gguf")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(describe_machine())
    meter = bandwidth_meter()
    for model_title in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            race(model_title, arguments, meter, scratch)
