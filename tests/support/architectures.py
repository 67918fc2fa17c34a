"""Small copies of transformers' architectures, with random weights and example inputs."""

import sys
from pathlib import Path
from unittest import mock

from .pytorch import require, torch

# transformers imports a package named `kernels`, and would find the benchmark of that name.
with mock.patch.object(sys, "path", [each for each in sys.path if Path(each).name != "benchmarks"]):
    transformers = require("transformers")
    require("kernels")

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
_TEXT = {**_ENCODER, "vocab_size": 50}
_IMAGE = {"image_size": 16, "patch_size": 4}
_SEQUENCES = {"d_model": 32, "vocab_size": 50, "pad_token_id": 0, "use_cache": False}
_SEQUENCES |= {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in
               {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()}  # fmt: skip


def _text():
    mask = torch.ones(2, 10, dtype=torch.int64)
    mask[1, 7:] = 0
    return {"input_ids": torch.randint(3, 50, (2, 10)), "attention_mask": mask}


def _reply():
    return {"decoder_input_ids": torch.randint(3, 50, (2, 4))}


def _image():
    return {"pixel_values": torch.randn(2, 3, 16, 16)}


#: For each, its configuration and the functions that make its inputs.
ARCHITECTURES = {
    "Bert": (_TEXT, _text),
    "DebertaV2": ({**_TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, _text),
    "GPT2": ({"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50, "use_cache": False}, _text),
    "Llama": ({**_TEXT, "num_key_value_heads": 1, "use_cache": False}, _text),
    "Bloom": ({"hidden_size": 32, "n_layer": 1, "n_head": 2, "vocab_size": 50, "use_cache": False}, _text),
    "ViT": ({**_ENCODER, **_IMAGE}, _image),
    "Swin": (
        {**_IMAGE, "patch_size": 2, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
        _image,
    ),
    "ConvNext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, _image),
    "Wav2Vec2": (
        {
            **_ENCODER,
            "conv_dim": [8, 8],
            "conv_stride": [5, 2],
            "conv_kernel": [10, 3],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
        },
        lambda: {"input_values": torch.randn(2, 200)},
    ),
    "Whisper": (
        {**_SEQUENCES, "num_mel_bins": 8, "max_source_positions": 12},
        lambda: {"input_features": torch.randn(2, 8, 24)},
        _reply,
    ),
    "T5": (
        {
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 2,
            "vocab_size": 50,
            "use_cache": False,
        },
        _text,
        _reply,
    ),
    "Bart": (_SEQUENCES, _text, _reply),
}


def example(name):
    """A model and its inputs by name."""
    torch.manual_seed(0)
    options, *makers = ARCHITECTURES[name]
    net = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options)).eval()
    with torch.no_grad():
        # Biases start at 0 and scales at 1, which would hide a fault in their use.
        for parameter in net.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return net, {key: value for make in makers for key, value in make().items()}
