"""Qwen2.5-VL from pixels to tokens, against transformers."""

import json

import numpy as np
import pytest
from models.chat import Chat

from cukern.cli import main
from tests.support.images import noise
from tests.support.models import (
    SMALL,
    command,
    config_of,
    distances,
    randomized,
    round_to_nf4,
    save_tokenizer,
    with_adapter,
)

torch = pytest.importorskip("torch")

START, IMAGE, END = 290, 291, 292
IMAGES = [noise(150, 270, 3), noise(40, 200, 3, seed=1)]  # the windows at their edges are short


@pytest.fixture
def theirs(tmp_path):
    """The model and its image processor, which are saved in `tmp_path`."""
    from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 13, 13]}
    text = SMALL | {"model_type": "qwen2_5_vl_text", "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 320, "intermediate_size": 212, "num_heads": 4}
    vision |= {"out_hidden_size": 256, "fullatt_block_indexes": [1]}
    settings = {"model_type": "qwen2_5_vl", "text_config": text, "vision_config": vision}
    settings |= {
        "vision_start_token_id": START,
        "image_token_id": IMAGE,
        "vision_end_token_id": END,
    }
    model = randomized(AutoModelForImageTextToText.from_config(config_of(settings)))
    processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 200**2})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    return model, processor


def their_logits(theirs, ids):
    model, processor = theirs
    ids, pixels = torch.tensor([ids]), processor(IMAGES, return_tensors="pt")
    return model(ids, mm_token_type_ids=(ids == IMAGE).int(), **pixels).logits[0].numpy()


def chat_about_the_images(folder, device, **options):
    (chat := Chat(str(folder), 128, device=device, **options)).start(images=IMAGES)
    return chat


def errors(chat, theirs):
    ids = chat.generator.expand([5, START, IMAGE, END, 6, START, IMAGE, END, 7, 8])
    logits = chat.decoder.logits(chat.generator.read([ids])[0])
    return distances(logits, their_logits(theirs, ids))


def test_logits_in_float32(tmp_path, device, theirs):
    assert errors(chat_about_the_images(tmp_path, device), theirs).max() < 1e-4


def test_settings_in_the_form_that_qwen_published(tmp_path, theirs):
    config = json.loads((tmp_path / "config.json").read_bytes())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": rope["rope_theta"]}))
    preprocessor = {"min_pixels": 56**2, "max_pixels": 200**2, "patch_size": 14, "merge_size": 2}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    assert errors(chat_about_the_images(tmp_path, "cpu"), theirs).max() < 1e-4


@pytest.mark.interop
def test_an_adapter_of_the_tower_and_the_decoder(tmp_path, device, theirs):
    adapted = with_adapter(theirs[0], tmp_path / "adapter", ["qkv", "up_proj", "q_proj"])
    chat = chat_about_the_images(tmp_path, device, adapter=str(tmp_path / "adapter"))
    assert errors(chat, (adapted.get_base_model(), theirs[1])).max() < 1e-4


def test_two_turns(tmp_path, device, theirs):
    chat, chosen = chat_about_the_images(tmp_path, device), []
    for prompt in ("5 6 ", " 7 "):
        chat.answer(prompt, most=5)
        (ids,) = chat.generator.cached
        chosen += range(len(ids) - 4, len(ids))
    assert ids.count(IMAGE) == 5 * 10 + 1 * 7
    likeliest = their_logits(theirs, ids).argmax(axis=1)
    assert [ids[at] for at in chosen] == [likeliest[at - 1] for at in chosen]


def test_in_nf4_and_bfloat16(tmp_path, device, theirs):
    theirs[0].bfloat16().save_pretrained(tmp_path)
    assert main(["convert", str(tmp_path), str(nf4 := tmp_path / "nf4"), "-q", "--to", "nf4"]) == 0
    for name, each in theirs[0].float().named_parameters():
        if each.ndim == 2 and "embed" not in name and "lm_head" not in name:
            round_to_nf4(each)
    assert errors(chat_about_the_images(nf4, device), theirs).max() < 0.06


def test_the_command(tmp_path, theirs):
    from PIL import Image

    flags = []
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(path := tmp_path / f"{number}.png")
        flags += ["--image", path]
    (chat := Chat(str(tmp_path))).start(images=IMAGES)
    done = command("generate.py", tmp_path, "5 6", "--tokens", "4", *flags)
    assert done.stdout == chat.answer("5 6", most=4)[0] + "\n", done.stderr


def test_a_prompt_with_a_placeholder_too_many(tmp_path, theirs):
    with pytest.raises(ValueError, match="expected 2 image tokens, got 3"):
        chat_about_the_images(tmp_path, "cpu").answer(f"5 <{IMAGE}>")


def test_images_that_outgrow_the_cache(tmp_path, theirs):
    (chat := Chat(str(tmp_path), 20, device="cpu")).start(images=[np.zeros((224, 224, 3), "u1")])
    with pytest.raises(ValueError, match="expected 1 to 20 ids"):
        chat.answer("5")
