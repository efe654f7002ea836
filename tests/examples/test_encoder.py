"""The sentence encoder, against transformers: a small random BERT, and all-MiniLM-L6-v2."""

import json
import shutil

import numpy as np
import pytest
from models.encoder import Encoder, SentenceEncoder
from models.settings import folder_of, read_config

import cukern
from tests.support import get
from tests.support.models import SMALL, command, config_of, distances, randomized, round_to_nf4

torch = pytest.importorskip("torch")

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "", "Taxes are due in April.", "Ünïcode, and 猫"]


def their_means(model, sentences):
    return np.array([model(torch.tensor([ids]))[0][0].mean(0).numpy() for ids in sentences])


@pytest.mark.parametrize(
    ("to", "dtype", "most"),
    [(None, "float32", 1e-4), ("nf4", "float32", 1e-4), ("nf4", "float16", 0.003)],
)
def test_a_packed_batch_gives_what_each_sentence_would(tmp_path, device, to, dtype, most):
    from transformers import AutoModel

    theirs = randomized(AutoModel.from_config(config_of(SMALL | {"model_type": "bert"})))
    theirs.save_pretrained(tmp_path)
    for each in theirs.encoder.parameters():
        if to and each.ndim == 2:
            round_to_nf4(each)
    tensors = cukern.load_checkpoint(tmp_path, device=device)
    ours = Encoder(read_config(tmp_path), tensors, device, to, dtype)
    sentences = [list(range(n, 3 * n, 2)) for n in (40, 1, 90, 7)]
    assert distances(ours(*ours.pack(sentences)), their_means(theirs, sentences)).max() < most


@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("float16", 0.005)])
def test_the_real_model(device, dtype, most):
    from transformers import AutoModel

    ours = SentenceEncoder(MODEL, device, dtype=dtype)
    theirs = AutoModel.from_pretrained(folder_of(MODEL)).requires_grad_(False)
    means = their_means(theirs, ours.tokenizer(SENTENCES)["input_ids"])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert distances(ours(SENTENCES, batch=3), expected).max() < most


@pytest.mark.interop
def test_the_real_model_against_sentence_transformers(tmp_path, device):
    from sentence_transformers import SentenceTransformer

    theirs, sentences = (
        SentenceTransformer(str(folder_of(MODEL)), device="cpu"),
        [*SENTENCES, "far too long " * 99],
    )
    theirs.save(str(tmp_path))
    for name in (MODEL, str(tmp_path)):
        ours = SentenceEncoder(name, device, dtype="float32")
        assert distances(ours(sentences), theirs.encode(sentences)).max() < 1e-4


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pooling_mode_cls_token"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pooling_mode"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"model_type": "roberta"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, file, change, name):
    path = shutil.copytree(folder_of(MODEL), tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(NotImplementedError, match=f"^{name}.* is not implemented"):
        SentenceEncoder(str(tmp_path / "model"), "cpu")


def test_the_command():
    done = command("encode.py", MODEL, "A cat", "A tax form", "A kitten")
    query, *others = get(SentenceEncoder(MODEL)(["A cat", "A kitten", "A tax form"]))
    lines = [line.split(maxsplit=1) for line in done.stdout.splitlines()]
    assert [sentence for _, sentence in lines] == ["A kitten", "A tax form"], done.stderr
    assert [float(cosine) for cosine, _ in lines] == pytest.approx(others @ query, abs=0.002)
