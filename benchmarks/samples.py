"""Real text and photographs, from what Python and scikit-image install."""

import itertools
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

CALIBRATION_PHOTOS = ("camera", "immunohistochemistry", "hubble_deep_field", "coffee")
TEST_PHOTOS = ("astronaut", "chelsea", "rocket", "retina", "coins")


def passages(model_name: str, tokens: int, count: int) -> list[torch.Tensor]:
    """Of the prose in Python's reference manual. No two overlap."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = dict.fromkeys(
        p.replace("\n", " ") for p in paragraphs if p.count(" ") > 30 > p.count("  ")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    words = " ".join(prose).split()
    texts = [" ".join(words[i * tokens : (i + 1) * tokens]) for i in range(count)]
    ids = tokenizer(texts, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    return list(ids.split(1))


def crops(photos: tuple[str, ...], count: int) -> list[torch.Tensor]:
    """Random squares, as an ImageNet classifier takes them."""
    import skimage.data

    generator, found = torch.Generator().manual_seed(0), []
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    for name in itertools.islice(itertools.cycle(photos), count):
        pixels = torch.atleast_3d(torch.from_numpy(getattr(skimage.data, name)()))
        photo = pixels.permute(2, 0, 1).expand(3, -1, -1) / 255
        side = int(min(photo.shape[1:]) * (1 + torch.rand((), generator=generator)) / 2)
        top, left = (
            int(torch.randint(n - side + 1, (), generator=generator)) for n in photo.shape[1:]
        )
        square = photo[None, :, top : top + side, left : left + side]
        small = F.interpolate(square, 224, mode="bilinear", antialias=True)
        found.append(((small - mean) / spread).contiguous())
    return found
