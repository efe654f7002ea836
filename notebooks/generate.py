"""Answer prompts with a language model, on cukern and CuPy.

python notebooks/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --to nf4
python notebooks/generate.py smol.gguf "Why?" --original HuggingFaceTB/SmolLM2-135M-Instruct
python notebooks/generate.py Qwen/Qwen2.5-VL-3B-Instruct "What is this?" --image photo.jpg
"""

import argparse
from collections.abc import Iterator

import numpy as np
from models.chat import Chat
from models.command import errors_in_one_line, parser_for
from models.device import progress


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__, "a name on the Hugging Face Hub, a folder or a GGUF file")
    add = parser.add_argument
    add("prompts", nargs="+", metavar="prompt", help="several run as one batch")
    add("--then", action="append", default=[], metavar="PROMPT", help="a further turn; may repeat")
    add("--image", action="append", default=[], help="a picture for Qwen2.5-VL; may repeat")
    add("--adapter", help="a PEFT LoRA adapter, on the Hub or in a folder")
    add("--original", help="the model whose config and tokenizer to use")
    add("--tokens", type=int, default=200, help="the most to generate in a turn")
    add("--slots", type=int, default=2048, help="the size of a sequence's KV cache")
    add("--temperature", type=float, help="0 (greedy), or with any of the next three, 1")
    add("--top-k", type=int, default=0, help="how many of the likeliest tokens to keep")
    add("--top-p", type=float, default=1, help="the share of probability to keep")
    add("--min-p", type=float, default=0, help="the least probability to keep, of the largest")
    add("--seed", type=int, default=0, help="another gives another answer")
    return parser.parse_args()


def show(answers: Iterator[list[str]], batch: int) -> None:
    """Prints one answer as it grows, or several when they are whole."""
    texts = [""] * batch
    for longer in progress(answers, "answering", batch > 1):
        if batch == 1:
            print(longer[0][len(texts[0]) :], end="", flush=True)
        texts = longer
    print("\n".join(f"[{n}] {text}" for n, text in enumerate(texts, 1)) if batch > 1 else "")


def main() -> None:
    given = parse()
    from transformers.image_utils import load_image  # takes seconds, which --help need not wait

    filters = {"top_k": given.top_k, "top_p": given.top_p, "min_p": given.min_p}
    samples = given.top_k > 0 or given.top_p < 1 or given.min_p > 0
    temperature = float(samples) if given.temperature is None else given.temperature
    options = {"most": given.tokens, "temperature": temperature, **filters}
    batch = len(given.prompts)
    with errors_in_one_line(given.model):
        images = [np.asarray(load_image(each)) for each in given.image]
        files = {"original": given.original, "adapter": given.adapter}
        chat = Chat(given.model, given.slots, given.to, batch=batch, images=images, **files)
        for turn, prompts in enumerate([given.prompts, *([each] * batch for each in given.then)]):
            show(chat.stream(*prompts, seed=given.seed + turn, **options), batch)


if __name__ == "__main__":
    main()
