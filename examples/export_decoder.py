"""Export a language model from Hugging Face as one ONNX file that takes any number of new and cached tokens.

pip install torch transformers onnxscript
python examples/export_decoder.py smollm2.onnx [REPOSITORY]
"""

import sys

import torch
import transformers

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Decoder(torch.nn.Module):
    """(new tokens, the cache so far) -> (the logits of the next token, the cache with the new tokens)."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, *past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


@torch.no_grad()
def export(path, repository=REPOSITORY):
    """The file's symbolic dimensions are `length` and `past`. Output present_X replaces input past_X."""
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    tokens = torch.arange(12)[None]
    layers = model(tokens[:, :7]).past_key_values.layers
    cache = [part.contiguous() for layer in layers for part in (layer.keys, layer.values)]
    names = [f"{layer}_{part}" for layer in range(len(layers)) for part in ("key", "value")]
    length, past = torch.export.Dim("length", max=500), torch.export.Dim("past", max=500)
    torch.onnx.export(
        Decoder(model).eval(),
        (tokens[:, 7:], *cache),
        path,
        input_names=["input_ids", *(f"past_{name}" for name in names)],
        output_names=["logits", *(f"present_{name}" for name in names)],
        dynamic_shapes=({1: length}, ({2: past},) * len(cache)),
        dynamo=True,
        external_data=False,
        verbose=False,
    )


if __name__ == "__main__":
    export(*sys.argv[1:])
