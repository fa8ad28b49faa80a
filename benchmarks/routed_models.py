"""Pretrained transformers, unedited, under `routing` and `enable`, against eager and `convert`.

Under HEURISTIC torch keeps every call, which shows what routing costs where nothing beats torch.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from harness import (
    Contender,
    describe_machine,
    enabled,
    fresh_store,
    frozen,
    geomean,
    interleaved,
    require_close,
)

import megapick as mp

TOKENS = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False}


Program = tuple[torch.nn.Module, Callable[[Any], torch.Tensor]]  # a model, and what is done with it


def decoder(name: str, dtype: torch.dtype = torch.float32) -> Program:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The fastest way to multiply two large matrices is", return_tensors="pt")
    return model, lambda one: one.generate(**prompt, **TOKENS, pad_token_id=tokenizer.eos_token_id)


def whisper_tiny() -> Program:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny").eval()
    spectrogram = torch.randn(1, 80, 3000)
    return model, lambda one: one.generate(spectrogram, **TOKENS, language="en")


def bert() -> Program:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    tokens = torch.randint(1000, 20_000, (1, 128))
    return model, lambda one: one(tokens).last_hidden_state


PROGRAMS: dict[str, Callable[[], Program]] = {
    "distilgpt2": partial(decoder, "distilbert/distilgpt2"),
    "SmolLM2": partial(decoder, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "SmolLM2, bfloat16": partial(decoder, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
    "whisper-tiny": whisper_tiny,
    "BERT-base": bert,
}


@contextlib.contextmanager
def routed_and_frozen() -> Iterator[None]:
    with frozen(), mp.routing():
        yield


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="PROFILE_REPRODUCIBLE")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(describe_machine())
    speedups: dict[str, list[float]] = {"frozen": [], "default": [], "enable": [], "convert": []}
    for title in options.models:
        model, use = PROGRAMS[title]()
        # Loaded again: a copy's weights are read quicker than those mapped from a file.
        converted = mp.convert(PROGRAMS[title]()[0])
        models = dict.fromkeys(speedups, model) | {"convert": converted}
        call = partial(use, model)
        contenders = {
            "eager": Contender(call),
            "frozen": Contender(call, routed_and_frozen),
            "default": Contender(call, mp.routing),
            "enable": Contender(call, enabled),
            "convert": Contender(partial(use, models["convert"])),
        }
        with fresh_store(options.strategy):
            timings, expected = interleaved(contenders, options.rounds), call()
            # In bfloat16 a near tie can fall either way, so the scores of one text are compared.
            scores = model(expected).logits if model.dtype == torch.bfloat16 else None
            for name, found in speedups.items():
                with contenders[name].scope():
                    if scores is None:
                        tolerance = 1e-4 if expected.is_floating_point() else 0
                        require_close(contenders[name].call(), expected, tolerance)
                    else:
                        require_close(models[name](expected).logits, scores, 0.1)
                found.append(timings[name].speedup)
        gains = ", ".join(f"{name} {found[-1]:.2f}x" for name, found in speedups.items())
        print(f"{title}: eager {timings['eager'].seconds * 1e3:.0f} ms, {gains}", flush=True)
    print(
        "geomean:", ", ".join(f"{name} {geomean(found):.2f}x" for name, found in speedups.items())
    )


if __name__ == "__main__":
    main()
