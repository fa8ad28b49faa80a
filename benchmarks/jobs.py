"""Whole jobs as users write them, with one line added, against the same job without it.

Each contender is a process with an empty store. The first pass counts everything from that line on:
tracing, tuning and the job itself. The later passes take turns.
"""

import argparse
import json
import pydoc_data.topics
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from harness import describe_machine, fresh_store, seconds_of

import megapick as mp

Job = Callable[[], np.ndarray]

WHO = ("eager", "megapick")
TOLERANCE = 1e-3


def paragraphs(count: int) -> list[str]:
    """From Python's own manual, which every installation has."""
    texts = (p for topic in pydoc_data.topics.topics.values() for p in topic.split("\n\n"))
    distinct = sorted({" ".join(text.split()) for text in texts if len(text.split()) >= 12})
    return random.Random(0).sample(distinct, count)


def embeddings() -> tuple[Callable[[], None], Job]:
    from sentence_transformers import SentenceTransformer

    models = [SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").eval()]
    texts = paragraphs(1000)
    return lambda: models.append(mp.optimize(models[0])), lambda: models[-1].encode(texts)


def reranking() -> tuple[Callable[[], None], Job]:
    from sentence_transformers import CrossEncoder

    models = [CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").eval()]
    pairs = [("How are exceptions handled?", text) for text in paragraphs(300)]
    return lambda: models.append(mp.optimize(models[0])), lambda: models[-1].predict(pairs)


def classification() -> tuple[Callable[[], None], Job]:
    from transformers import pipeline

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify, texts = pipeline("text-classification", model=name, device="cpu"), paragraphs(400)

    def optimize() -> None:
        classify.model = mp.optimize(classify.model)

    return optimize, lambda: np.array([row["score"] for row in classify(texts, truncation=True)])


JOBS = {
    "sentence-transformers, 1,000 paragraphs": embeddings,
    "CrossEncoder, 300 pairs": reranking,
    "DistilBERT in a pipeline, 400 texts": classification,
}


def serve(name: str, who: str) -> None:
    """Prints the first pass's time and result, and then times a pass for each line it is given."""
    optimize, job = JOBS[name]()
    with fresh_store():
        start = time.perf_counter()
        if who == "megapick":
            optimize()
        result = job()
        print(json.dumps([time.perf_counter() - start, result.tolist()]), flush=True)
        for _ in sys.stdin:
            print(seconds_of(job), flush=True)


def compare(name: str, rounds: int) -> None:
    workers, firsts, results = [], [], []
    for who in WHO:
        command = [sys.executable, __file__, "--jobs", name, "--serve", who]
        workers.append(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
        seconds, result = json.loads(workers[-1].stdout.readline())
        firsts.append(seconds)
        results.append(np.array(result))
    error = np.abs(results[0] - results[1]).max() / np.abs(results[0]).max()
    if not error < TOLERANCE:
        raise SystemExit(f"{name}: the results differ by {error:.1e}")

    def turn(worker: subprocess.Popen[str]) -> float:
        time.sleep(0.15)  # the other's threads spin for a while
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    gain = statistics.median(turn(workers[0]) / turn(workers[1]) for _ in range(rounds))
    for worker in workers:
        worker.communicate()
    cold = f"from cold {firsts[1]:.1f} s, {firsts[1] / firsts[0]:.2f} of eager's {firsts[0]:.1f} s"
    print(f"{name}: {cold}; later passes {gain:.2f}x; error {error:.0e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", choices=WHO, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve(*args.jobs, args.serve)
    else:
        print(describe_machine())
        for name in args.jobs:
            compare(name, args.rounds)
