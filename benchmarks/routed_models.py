"""Pretrained transformers, unedited, under `routing` and `enable`, against eager.

Under HEURISTIC torch keeps every call, which shows what routing costs where nothing beats torch.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator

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


def distilgpt2() -> Callable[[], torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    prompt = tokenizer("The fastest way to multiply two large matrices is", return_tensors="pt")
    return lambda: model.generate(**prompt, **TOKENS, pad_token_id=tokenizer.eos_token_id)


def whisper_tiny() -> Callable[[], torch.Tensor]:
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny").eval()
    spectrogram = torch.randn(1, 80, 3000)
    return lambda: model.generate(spectrogram, **TOKENS, language="en")


def bert() -> Callable[[], torch.Tensor]:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()
    tokens = torch.randint(1000, 20_000, (1, 128))
    return lambda: model(tokens).last_hidden_state


@contextlib.contextmanager
def routed_and_frozen() -> Iterator[None]:
    with frozen(), mp.routing():
        yield


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="PROFILE_REPRODUCIBLE")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(describe_machine())
    speedups: dict[str, list[float]] = {"frozen": [], "default": [], "enable": []}
    for load in (distilgpt2, whisper_tiny, bert):
        call = load()
        contenders = {
            "eager": Contender(call),
            "frozen": Contender(call, routed_and_frozen),
            "default": Contender(call, mp.routing),
            "enable": Contender(call, enabled),
        }
        with fresh_store(options.strategy):
            timings, expected = interleaved(contenders, options.rounds), call()
            for name, found in speedups.items():
                with contenders[name].scope():
                    require_close(call(), expected, 1e-4 if expected.is_floating_point() else 0)
                found.append(timings[name].speedup)
        gains = ", ".join(f"{name} {found[-1]:.2f}x" for name, found in speedups.items())
        print(
            f"{load.__name__}: eager {timings['eager'].seconds * 1e3:.0f} ms, {gains}", flush=True
        )
    print(
        "geomean:", ", ".join(f"{name} {geomean(found):.2f}x" for name, found in speedups.items())
    )


if __name__ == "__main__":
    main()
