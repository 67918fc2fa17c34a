"""The example that generates text, on a small Llama with random weights."""

import runpy
from pathlib import Path

import kernelfarm as kf
import pytest
from support.architectures import transformers
from support.pytorch import require, torch

require("onnxscript")
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
def test_one_module_reads_the_prompt_and_then_chooses_pytorch_s_greedy_tokens(tmp_path):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    # With the usual small weights, attention is nearly uniform, and a wrong position would not show.
    widths = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.3}
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**heads, **widths, eos_token_id=None)).eval()
    net.save_pretrained(tmp_path)
    runpy.run_path(str(EXAMPLES / "export_decoder.py"))["export"](tmp_path / "decoder.onnx", tmp_path)

    example = runpy.run_path(str(EXAMPLES / "generate.py"))
    model = example["load_decoder"](tmp_path / "decoder.onnx", layers=2, most=64)
    module = kf.compile(model, threads=2)
    assert module.plan.weight_bytes < 1.1 * sum(each.nbytes for each in net.parameters())
    step = module.with_state()
    for length in (21, 1):
        prompt = torch.randint(200, (1, length))
        expected = net.generate(prompt, max_new_tokens=30, do_sample=False)[0, length:].tolist()
        assert len(set(expected)) > 10
        assert example["generate"](step, prompt[0].tolist(), 30) == expected
