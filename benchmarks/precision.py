"""Speed against error: `optimize(precision=...)` beside OpenVINO, NNCF and ONNX Runtime.

The models are pretrained, and all contenders calibrate on the same 16 inputs. Errors are against
eager float32 on 60 others: the mean cosine of the output's rows, after the mean is taken out of
logits, and how often the top class agrees. A time from cold includes the export.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peers
import samples
import torch
import torch.nn.functional as F
import transformers
from harness import Contender, describe_machine, fresh_store, interleaved, seconds_of
from models import after_a_pause

import megapick as mp

# With the tokens of a text, or none for a photograph.
MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", 32),
    "BERT-base": ("google-bert/bert-base-uncased", 128),
    "ResNet-50": ("microsoft/resnet-50", 0),
    "RoBERTa-base": ("FacebookAI/roberta-base", 128),
    "ViT-base": ("google/vit-base-patch16-224", 0),
}
CALIBRATED, TESTED = 16, 60


class Result(NamedTuple):
    seconds: float
    speedup: float  # over eager
    cosine: float
    agreed: int
    cold_seconds: float


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.inner = model

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.inner(input)[0]


def load(title: str) -> tuple[torch.nn.Module, list[torch.Tensor], list[torch.Tensor]]:
    name, tokens = MODELS[title]
    if tokens:
        model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
        inputs = samples.passages(name, tokens, CALIBRATED + TESTED)
        return FirstOutput(model).eval(), inputs[:CALIBRATED], inputs[CALIBRATED:]
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    calibration = samples.crops(samples.CALIBRATION_PHOTOS, CALIBRATED)
    return FirstOutput(model).eval(), calibration, samples.crops(samples.TEST_PHOTOS, TESTED)


def ours(
    model: torch.nn.Module, calibration: list[torch.Tensor], precision: str | None, strategy: str
) -> peers.Function:
    with fresh_store(strategy):
        if precision is None:
            return mp.optimize(model, calibration[0])
        return mp.optimize(model, precision=precision, calibration=calibration)


def race(title: str, args: argparse.Namespace, folder: Path) -> dict[str, Result]:
    model, calibration, tests = load(title)
    file, calls = folder / "model.onnx", [(one,) for one in calibration]
    exporting = seconds_of(partial(peers.export, model, calls[:1], file))
    is_transformer = "ResNet" not in type(model.inner).__name__
    # OpenVINO runs what NNCF leaves in floats in bfloat16, where the processor has it.
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    default = torch.bfloat16 if has_bfloat16 else torch.float32
    makers: dict[str, Callable[[], peers.Function]] = {
        "eager": lambda: model,
        **{
            f"megapick {one or 'float32'}": partial(ours, model, calibration, one, args.strategy)
            for one in (None, "bfloat16", "int8")
        },
        "OpenVINO default": partial(peers.openvino, file, default),
        "OpenVINO int8": lambda: peers.openvino(
            peers.quantized_by_nncf(file, calls, is_transformer), default
        ),
        "ONNX Runtime int8": lambda: peers.onnx_runtime(
            peers.quantized_by_onnx_runtime(file, calls, is_transformer)
        ),
    }
    functions, cold, outputs = {}, {}, {}
    for who, make in makers.items():
        start = time.perf_counter() - exporting * who.startswith(("OpenVINO", "ONNX"))
        functions[who] = make()
        functions[who](tests[0])
        cold[who] = time.perf_counter() - start
        output = torch.cat([functions[who](one).clone() for one in tests])
        outputs[who] = output - output.mean(-1, True) if output.dim() == 2 else output
    contenders = {
        who: Contender(partial(function, tests[0]), after_a_pause)
        for who, function in functions.items()
    }
    timings, exact = interleaved(contenders, args.rounds, turn_seconds=0.2), outputs["eager"]
    return {
        who: Result(
            *timings[who][:2],
            float(F.cosine_similarity(output, exact, dim=-1).mean()),
            int((output.argmax(-1) == exact.argmax(-1)).sum()) if output.dim() == 2 else 0,
            cold[who],
        )
        for who, output in outputs.items()
    }


def draw(results: dict[str, dict[str, Result]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "megapick", "font.size": 9}
    figure, _ = plt.subplots(ncols=len(results), figsize=(9, 3.3), layout="constrained")
    colours = {"megapick": "#0b6bcb", "OpenVINO": "#d9822b", "ONNX Runtime": "#7b8794"}
    for axes, (title, own) in zip(figure.axes, results.items(), strict=True):
        for maker, colour in colours.items():
            points = {who: one for who, one in own.items() if who.startswith(maker)}
            errors = [max(1 - one.cosine, 1e-6) for one in points.values()]
            speedups = [one.speedup for one in points.values()]
            axes.plot(errors, speedups, "o-", color=colour, linewidth=0.8, label=maker)
            for who, *point in zip(points, errors, speedups, strict=True):
                place = {
                    "xytext": (0, 5 if maker == "megapick" else -11),
                    "textcoords": "offset points",
                }
                axes.annotate(who.split()[-1], point, ha="center", size=7.5, color=colour, **place)
        axes.set(title=title, xscale="log", xlim=(2e-7, 1), xlabel="error: 1 - cosine")
        axes.set_ylim(0, 1.15 * max(one.speedup for one in own.values()))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("speed-up over eager float32")
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.suptitle(describe_machine(), fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS)[:3], choices=MODELS)
    parser.add_argument("--strategy", default="PROFILE", choices=("PROFILE", "HEURISTIC"))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="an .svg file to draw the results in")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    results = {}
    for title in args.models:
        with tempfile.TemporaryDirectory() as folder:
            results[title] = race(title, args, Path(folder))
    print(describe_machine())
    for title, own in results.items():
        print(title)
        for who, one in own.items():
            agreed = f", {one.agreed} of {TESTED} agree" if one.agreed else ""
            speed = f"{one.seconds * 1e3:7.2f} ms {one.speedup:5.2f}x"
            error = f"cosine {one.cosine:.5f}{agreed}"
            print(f"  {who:18} {speed}, {error}, {one.cold_seconds:.0f} s from cold")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
