"""An optimized model inside transformers and sentence-transformers, with one line added."""

import numpy as np
import pytest
import torch
from support import assert_near, program_of, traces

import megapick as mp
from megapick.graph import ir

transformers = pytest.importorskip("transformers")

TEXTS = ["A cat.", "The kernel was slow, and then it was not.", "Nobody reads the manual. " * 9]
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 99}


@pytest.mark.model
def test_a_sentence_transformer():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    fast = mp.optimize(model.eval())
    for texts in TEXTS, TEXTS[:2]:
        np.testing.assert_allclose(fast.encode(texts), model.encode(texts), atol=1e-5)
    assert (fast.report.calls, traces(fast)) == (2, 1)


@pytest.mark.model
def test_a_cross_encoder():
    library = pytest.importorskip("sentence_transformers")
    model = library.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").eval()
    fast, pairs = mp.optimize(model), [("Is it fast?", text) for text in TEXTS]
    np.testing.assert_allclose(fast.predict(pairs), model.predict(pairs), atol=1e-4)
    assert fast.report.calls == 1


@pytest.mark.model
def test_a_pipeline():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    plain = transformers.pipeline(
        "text-classification", name, device="cpu", function_to_apply="none"
    )
    fast = mp.optimize(plain.model)
    ours = transformers.pipeline(
        "text-classification", fast, tokenizer=plain.tokenizer, function_to_apply="none"
    )
    scores = ([row["score"] for row in classify(TEXTS)] for classify in (ours, plain))
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert (fast.report.calls, traces(fast)) == (3, 1)


def bert():
    config = transformers.BertConfig(**SMALL, num_attention_heads=2)
    return transformers.BertForSequenceClassification(config).eval()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_trainers_predictions(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": torch.randint(99, (7,)), "label": n % 2, "note": "x"} for n in range(8)]
    arguments = transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=4, use_cpu=True)
    fast = mp.optimize(model := bert())
    ours, theirs = (transformers.Trainer(one, arguments).predict(rows) for one in (fast, model))
    np.testing.assert_allclose(ours.predictions, theirs.predictions, atol=1e-5)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"])
    assert fast.report.calls == 2


def test_save_pretrained_keeps_every_weight_of_an_optimized_model_or_part(tmp_path):
    model, tokens = bert(), torch.randint(99, (2, 7))
    expected, whole = model(tokens).logits, mp.optimize(model)
    model.bert.encoder = mp.optimize(model.bert.encoder)
    for number, one in enumerate([whole, model]):
        one.save_pretrained(tmp_path / str(number))
        again = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / str(number)
        )
        assert torch.equal(again(tokens).logits, expected)


def test_a_loaded_program_answers_like_a_model_output(tmp_path):
    model, tokens = bert(), torch.randint(99, (3, 11))
    mp.save(mp.optimize(model, {"input_ids": tokens[:2, :7]}), tmp_path / "bert")
    result = mp.load(tmp_path / "bert")(tokens)
    for logits in result.logits, result["logits"], result[0]:
        assert_near(logits, model(tokens).logits)


def llama():
    config = transformers.LlamaConfig(**SMALL, num_attention_heads=2, use_cache=False)
    return transformers.LlamaModel(config).eval()


@pytest.mark.parametrize(("make", "is_padded"), [(llama, False), (bert, False), (bert, True)])
def test_no_mask_is_as_large_as_the_length_squared(make, is_padded):
    model, call = make(), {"input_ids": torch.randint(99, (2, 101))}
    if is_padded:
        call["attention_mask"] = torch.arange(101) < torch.tensor([[101], [60]])
    fast = mp.optimize(model, call)
    assert_near(fast(**call)[0], model(**call)[0])
    values = filter(None, map(ir.value_of, program_of(fast).graph.nodes))
    assert max(value.spec.span for value in values) < 2 * 101 * 101
