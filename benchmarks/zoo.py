"""The models that whole-model tuning is measured on, each with its requests."""

import random
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from torch import nn

Inputs = tuple[torch.Tensor, ...]
Workload = tuple[nn.Module, list[Inputs]]


class UNet(nn.Module):
    """Four levels of two 3x3 convolutions, with transposed convolutions on the way up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._pair, (3, *widths), widths))
        wide, narrow = widths[:0:-1], widths[-2::-1]
        self.widen = nn.ModuleList(
            map(partial(nn.ConvTranspose2d, kernel_size=2, stride=2), wide, narrow)
        )
        self.up = nn.ModuleList(map(self._pair, wide, narrow))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _pair(channels: int, filters: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width in (channels, filters):
            conv = nn.Conv2d(width, filters, 3, padding=1, bias=False)
            layers += [conv, nn.BatchNorm2d(filters), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for pair in self.down[:-1]:
            skips.append(pair(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, pair in zip(self.widen, self.up, strict=True):
            x = pair(torch.cat([skips.pop(), widen(x)], dim=1))
        return self.head(x)


class Bert(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig())

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(tokens, mask).last_hidden_state


class Pretrained(nn.Module):
    """One output of a model from the Hugging Face hub."""

    def __init__(self, name: str, kind: str = "AutoModel", output: str = "last_hidden_state"):
        import transformers

        super().__init__()
        self.model, self.output = getattr(transformers, kind).from_pretrained(name), output

    def forward(self, input: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(input, mask)[self.output]


def _vision(make: Callable[[], nn.Module], batch: int = 1, size: int = 224) -> Workload:
    model = make()
    # Untrained statistics let activations fade into subnormals, and untrained layer scales
    # would hide the blocks behind them from the comparison of outputs.
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):
            nn.init.uniform_(parameter, 0.1, 0.5)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
        nn.init.uniform_(norm.weight, 0.5, 1.0)
        nn.init.uniform_(norm.bias, 0.0, 0.5)
    if norms:
        with torch.no_grad():
            model.train()(torch.randn(2, 3, size, size))
    return model, [(torch.randn(batch, 3, size, size),)]


def _sentences(count: int, length: int) -> Inputs:
    """All but the first are padded."""
    lengths = torch.randint(length // 2, length + 1, (count, 1))
    lengths[0] = length
    return torch.randint(1000, 30000, (count, length)), (torch.arange(length) < lengths).long()


def _minilm(*shapes: tuple[int, int]) -> Workload:
    model = Pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return model, [_sentences(*shape) for shape in shapes]


def _pretrained(shape: tuple[int, ...], *how: str) -> Workload:
    return Pretrained(*how), [(torch.randn(shape),)]


def _pairs(count: int, first: range, second: range) -> list[tuple[int, int]]:
    return random.Random(0).sample([(one, other) for one in first for other in second], count)


def _resnet_on_many_sizes() -> Workload:
    sizes = _pairs(30, range(160, 353), range(160, 353))
    return _vision(torchvision.models.resnet18)[0], [(torch.randn(1, 3, *size),) for size in sizes]


Suite = dict[str, Callable[[], Workload]]

DOWNLOADED: Suite = {
    "EfficientNet-B0": partial(_vision, torchvision.models.efficientnet_b0),
    "MiniLM": partial(_minilm, (1, 32)),
    "DINOv2-S": partial(_pretrained, (1, 3, 224, 224), "facebook/dinov2-small"),
    "wav2vec2": partial(_pretrained, (1, 48000), "facebook/wav2vec2-base-960h"),
    "DETR": partial(
        _pretrained, (1, 3, 480, 640), "facebook/detr-resnet-50", "DetrForObjectDetection", "logits"
    ),
}
CHANGING: Suite = {
    "ResNet-18, 30 sizes": _resnet_on_many_sizes,
    "MiniLM, 40 batches": partial(_minilm, *_pairs(40, range(2, 5), range(6, 91))),
}
CLASSIC: Suite = {
    "ResNet-18": partial(_vision, torchvision.models.resnet18),
    "ResNet-50": partial(_vision, torchvision.models.resnet50),
    "ResNet-50, batch 8": partial(_vision, torchvision.models.resnet50, batch=8),
    "VGG-16": partial(_vision, torchvision.models.vgg16),
    "MobileNetV2": partial(_vision, torchvision.models.mobilenet_v2),
    "ConvNeXt-T": partial(_vision, torchvision.models.convnext_tiny),
    "U-Net": partial(_vision, UNet, size=256),
    "BERT-base": lambda: (Bert(), [_sentences(1, 128)]),
}
SUITES = {"downloaded": DOWNLOADED, "changing shapes": CHANGING, "classic": CLASSIC}
MODELS = DOWNLOADED | CHANGING | CLASSIC


def load(name: str) -> Workload:
    """One of `MODELS`, or any classifier of torchvision's by its name there."""
    torch.manual_seed(0)
    make = MODELS.get(name) or partial(_vision, partial(torchvision.models.get_model, name))
    model, requests = make()
    return model.eval(), requests
