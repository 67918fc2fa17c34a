"""Generate text with a small language model, and compare the tokens with those that PyTorch chooses.

    pip install torch transformers onnxscript
    python examples/generate.py smollm2.onnx "Why is the sky blue?"

If the file is missing, it is first exported from Hugging Face, which takes a few minutes.
"""

import sys
import time
from pathlib import Path

import kernelfarm as kf
import numpy as np


def load_decoder(path, layers=30, most=1024):
    """One model for the prompt and for every later token, with room for `most` tokens of each."""
    names = [f"{layer}_{part}" for layer in range(layers) for part in ("key", "value")]
    return kf.Model.from_onnx(
        path,
        sizes={"length": kf.size(least=1, most=most, usual=1), "past": kf.size(most=most, usual=most // 4)},
        state={f"past_{name}": f"present_{name}" for name in names},
    )


def generate(step, prompt, count, end=None):
    """The most likely token, again and again. `step` keeps the cache, so it is given only what is new."""
    step.reset()
    tokens, new = [], list(prompt)
    while len(tokens) < count and new != [end]:
        new = [int(step(np.array([new], np.int64))[0, -1].argmax())]
        tokens += new
    return tokens


def main(path, question="Why is the sky blue?", count=60):
    import torch
    import transformers
    from export_decoder import REPOSITORY, export

    if not Path(path).exists():
        export(path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text)["input_ids"]

    step = kf.compile(load_decoder(path)).with_state()
    started = time.perf_counter()
    tokens = generate(step, prompt, int(count), tokenizer.eos_token_id)
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"{len(tokens)} tokens after a prompt of {len(prompt)}, in {time.perf_counter() - started:.1f} s")

    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=int(count), do_sample=False)
    if tokens != expected[0, len(prompt) :].tolist():
        sys.exit(f"PyTorch chooses other tokens: {tokenizer.decode(expected[0, len(prompt) :])}")
    print("PyTorch chooses the same tokens.")


if __name__ == "__main__":
    main(*sys.argv[1:])
