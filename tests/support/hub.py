"""The published models that the tests use. Run this file to download them into the hub client's cache."""

import os

import pytest
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

MINILM = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
RESNET18 = ("timm/resnet18.a1_in1k", "model.safetensors")


def published(repository, file):
    """The file's path. If it is neither cached nor reachable, the test is skipped, or in CI fails."""
    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return cached
    try:
        # A download would retry for half a minute where there is no network. This asks once.
        get_hf_file_metadata(hf_hub_url(repository, file), timeout=10)
    except Exception as error:
        give_up = pytest.fail if os.environ.get("KERNELFARM_REQUIRE_TOOLS") else pytest.skip
        give_up(f"cannot download {file} of {repository}: {error}")
    return hf_hub_download(repository, file)


if __name__ == "__main__":
    for model in (MINILM, RESNET18):
        hf_hub_download(*model)
