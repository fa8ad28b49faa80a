"""Whole jobs as users write them. Each gives the line that optimizes it, and the job itself."""

import pydoc_data.topics
import random
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

SpeedUp = Callable[[nn.Module], nn.Module]
Job = tuple[Callable[[SpeedUp], None] | None, Callable[[], np.ndarray]]


def paragraphs(count: int) -> list[str]:
    """From Python's own manual, which every installation has."""
    texts = (p for topic in pydoc_data.topics.topics.values() for p in topic.split("\n\n"))
    distinct = sorted({" ".join(text.split()) for text in texts if len(text.split()) >= 12})
    return random.Random(0).sample(distinct, count)


def on_model(model: nn.Module, run: Callable[[nn.Module], np.ndarray]) -> Job:
    models = [model.eval()]
    return lambda speed_up: models.append(speed_up(model)), torch.no_grad()(lambda: run(models[-1]))


def in_pipeline(task: str, name: str, run: Callable[[Callable], list[float]]) -> Job:
    from transformers import pipeline

    answer = pipeline(task, model=name, device="cpu")

    def optimize(speed_up: SpeedUp) -> None:
        answer.model = speed_up(answer.model)

    return optimize, lambda: np.array(run(answer))


def embeddings() -> Job:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = paragraphs(1000)
    return on_model(model, lambda model: model.encode(texts))


def reranking() -> Job:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("How are exceptions handled?", text) for text in paragraphs(300)]
    return on_model(model, lambda model: model.predict(pairs))


def classification() -> Job:
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", paragraphs(400)
    return in_pipeline(
        "text-classification",
        name,
        lambda run: [row["score"] for row in run(texts, truncation=True)],
    )


def transcription() -> Job:
    seconds = np.arange(5 * 16000) / 16000
    clips = [np.sin(2e3 * (1 + n) * seconds**1.5).astype(np.float32) for n in range(4)]
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "language": "en", "num_beams": 1}

    def transcribe(run: Callable) -> list[float]:
        return [len(run(clip, generate_kwargs=options)["text"]) for clip in clips]

    return in_pipeline("automatic-speech-recognition", "openai/whisper-tiny", transcribe)


def translation() -> Job:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    texts = [f"translate English to German: {text[:150]}" for text in paragraphs(4)]
    requests = [AutoTokenizer.from_pretrained(name)(text, return_tensors="pt") for text in texts]

    def translate(model: nn.Module) -> np.ndarray:
        outputs = [model.generate(**one, num_beams=4, max_new_tokens=40)[0] for one in requests]
        return torch.cat(outputs).numpy()

    return on_model(AutoModelForSeq2SeqLM.from_pretrained(name), translate)


def detection() -> Job:
    import skimage.data
    from PIL import Image

    names = ("astronaut", "chelsea", "coffee", "rocket")
    photos = [Image.fromarray(getattr(skimage.data, name)()) for name in names]

    def detect(run: Callable) -> list[float]:
        return [max(box["score"] for box in run(photo, threshold=0.0)) for photo in photos]

    return in_pipeline("object-detection", "facebook/detr-resnet-50", detect)


def fine_tuning() -> Job:
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [
        {**tokenizer(text, truncation=True, max_length=64), "labels": len(text) % 2}
        for text in paragraphs(240)
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def train() -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            options = {
                "save_strategy": "no",
                "disable_tqdm": True,
                "report_to": [],
                "use_cpu": True,
            }
            arguments = transformers.TrainingArguments(folder, max_steps=30, **options)
            trainer = transformers.Trainer(
                model, arguments, train_dataset=rows, processing_class=tokenizer
            )
            trainer.remove_callback(transformers.PrinterCallback)
            return np.array([trainer.train().training_loss])

    return None, train


def denoising() -> Job:
    import zoo

    model, _ = zoo.load("U-Net")
    noise = torch.randn(1, 3, 192, 192, generator=torch.Generator().manual_seed(0))

    def denoise(model: nn.Module) -> np.ndarray:
        image = noise
        for _ in range(20):
            image = image - 0.05 * model(image)[:, :1]
        return image.numpy()

    return on_model(model, denoise)


def recurrence() -> Job:
    torch.manual_seed(0)
    model, batches = nn.GRU(256, 512, 2), torch.randn(8, 100, 32, 256)
    return on_model(model, lambda model: torch.cat([model(x)[1] for x in batches]).numpy())


JOBS = {
    "SentenceTransformer": embeddings,
    "CrossEncoder": reranking,
    "DistilBERT": classification,
    "Whisper": transcription,
    "T5": translation,
    "DETR": detection,
    "Trainer": fine_tuning,
    "U-Net": denoising,
    "GRU": recurrence,
}
