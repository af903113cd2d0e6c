"""Real architectures are captured whole, and match eager in outputs and gradients."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import models
import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchtrace

pytestmark = pytest.mark.transformers

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MLP = {"intermediate_size": 64, **TINY}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, **MLP}
TWO_STACKS = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "pad_token_id": 1}
TWO_STACKS |= {
    f"{side}_{part}": size
    for side in ("encoder", "decoder")
    for part, size in [("attention_heads", 4), ("ffn_dim", 64)]
}
MASKED, SEQ2SEQ = "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"

OTHERS = {
    "roberta": lambda: models.text_model("roberta", MASKED, **MLP),
    "albert": lambda: models.text_model("albert", MASKED, **MLP),
    "deberta-v2": lambda: models.text_model("deberta-v2", MASKED, **MLP),
    "distilbert": lambda: models.text_model("distilbert", MASKED, hidden_dim=64, **TINY),
    "bart": lambda: models.text_model("bart", SEQ2SEQ, **TWO_STACKS),
    "pegasus": lambda: models.text_model("pegasus", SEQ2SEQ, **TWO_STACKS),
    "opt": lambda: models.text_model("opt", models.CAUSAL, ffn_dim=64, word_embed_proj_dim=32, **TINY),
    "gpt_neox": lambda: models.text_model("gpt_neox", models.CAUSAL, **MLP),
    "bloom": lambda: models.text_model("bloom", models.CAUSAL, **TINY),
    "mixtral": lambda: models.text_model("mixtral", models.CAUSAL, num_local_experts=4, **GROUPED),
    "gemma2": lambda: models.text_model("gemma2", models.CAUSAL, **GROUPED),
    "qwen3": lambda: models.text_model("qwen3", models.CAUSAL, **GROUPED),
    "swin": lambda: models.image_model(
        "swin", image_size=64, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    ),
    "dinov2": lambda: models.image_model("dinov2", image_size=64, patch_size=16, **TINY),
    "regnet": lambda: models.image_model("regnet", hidden_sizes=[16, 32], depths=[1, 2], groups_width=8),
}


def results_and_gradients(run, model, kwargs):
    results = [leaf for leaf in tree_leaves(run(**kwargs)) if isinstance(leaf, torch.Tensor)]
    loss = sum(result.square().mean() for result in results if result.requires_grad)
    return results, torch.autograd.grad(
        loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True
    )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    # Either would make two runs of eager differ by more than the tests allow.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


def build(name, device):
    model, _, kwargs = {**models.MODELS, **OTHERS}[name]()
    return model.to(device), {key: value.to(device) for key, value in kwargs.items()}


@pytest.mark.parametrize("name", [*models.MODELS, *OTHERS])
def test_one_graph_with_eagers_outputs_and_gradients(name, device):
    model, kwargs = build(name, device)
    optimized = torchtrace.optimize("native", nopython=True)(model)
    got = [results_and_gradients(optimized, model, kwargs) for _ in range(2)]
    expected = results_and_gradients(model, model, kwargs)
    assert [stub.calls for stub in torchtrace.stubs(optimized)] == [2]
    if name == "mobilenet":  # its untrained norms amplify rounding, so float64 has to judge
        torch.testing.assert_close(*got)
        check_typical_errors(optimized, model, kwargs)
    else:
        torch.testing.assert_close(got, [expected] * 2)


def check_typical_errors(optimized, model, kwargs):
    """On any one input, either side may be far luckier: few numbers come out, and a ReLU may tip over."""
    exact_model, errors = copy.deepcopy(model).double(), []
    for _ in range(15):
        inputs = {key: torch.randn_like(value) for key, value in kwargs.items()}
        exact = results_and_gradients(exact_model, exact_model, widened(inputs))
        sides = [results_and_gradients(run, model, inputs) for run in (optimized, model)]
        errors.append([[error.item() for error in map(error_of, side, exact)] for side in sides])
    ours, eagers = torch.tensor(errors).median(0).values
    assert (ours <= 4 * eagers).all(), (ours, eagers)


def results_of(run, kwargs):
    return [leaf for leaf in tree_leaves(run(**kwargs)) if isinstance(leaf, torch.Tensor)]


def widened(inputs):
    return {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}


def error_of(results, exact):
    return torch.cat([(result - want).flatten() for result, want in zip(results, exact, strict=True)]).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*models.MODELS, *OTHERS])
@torch.no_grad()
def test_fused_at_any_size_and_as_accurate_as_eager(name, dtype, device):
    if (name, dtype, device) == ("mixtral", torch.bfloat16, "cpu") and torch.__version__ < (2, 11):
        pytest.skip("with this torch the model branches on its tensors' addresses, which is a break")
    model, kwargs = build(name, device)
    exact_model = copy.deepcopy(model.to(dtype)).double()
    exact_model.set_experts_implementation("eager")  # the grouped product takes no float64
    optimized = torchtrace.optimize(nopython=True)(model)
    for batch, length in [(2, 16), (3, 11), (5, 7)]:
        inputs = {
            key: torch.randn(batch, *value.shape[1:], dtype=dtype, device=device)
            if value.is_floating_point()
            else torch.randint(3, 1000, (batch, length), device=device)
            for key, value in kwargs.items()
        }
        actual, expected = results_of(optimized, inputs), results_of(model, inputs)
        assert [(t.dtype, t.shape, t.stride()) for t in actual] == [
            (t.dtype, t.shape, t.stride()) for t in expected
        ]
        exact = results_of(exact_model, widened(inputs))
        assert error_of(actual, exact) <= 4 * error_of(expected, exact)
    assert [(stub.calls, stub.fallbacks) for stub in torchtrace.stubs(optimized)] == [(1, {}), (2, {})]
    assert all(stub.kernels_run > 0 for stub in torchtrace.stubs(optimized))


def test_generation_needs_four_graphs_for_any_prompt(device):
    model, _, _ = models.text_model("llama", models.CAUSAL, **GROUPED)
    model.to(device)
    prompts = [torch.randint(3, 1000, (1, length), device=device) for length in (5, 9, 3, 14)]

    def generate():
        return [model.generate(ids, max_new_tokens=6, min_new_tokens=6, do_sample=False) for ids in prompts]

    expected = generate()
    model.forward = torchtrace.optimize("native", nopython=True)(model.forward)
    torch.testing.assert_close(generate(), expected)
    assert len(torchtrace.stubs()) <= 4
    assert sum(stub.calls for stub in torchtrace.stubs()) == 24
    assert all(stub.kernels_run > 0 and not stub.fallbacks for stub in torchtrace.stubs())


@pytest.mark.slow
def test_pretrained_example():
    example = Path(__file__).parents[2] / "examples" / "distilgpt2.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "logits match" in done.stdout and "__compiled_fn_1" in done.stdout


@pytest.mark.slow
def test_fine_tuning_follows_eagers_loss():
    example = Path(__file__).parents[2] / "examples" / "trainer.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert "50 losses follow eager's" in done.stdout


@pytest.mark.slow
def test_sentences_of_mixed_lengths_share_their_graphs():
    example = Path(__file__).parents[2] / "examples" / "sentences.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert re.search("200 embeddings match eager's, from [123] graphs", done.stdout)


# In training these draw a number in Python to pick the layers that run, or the spans that are masked.
BRANCH_AT_RANDOM = """
    data2vec-audio hubert lasr_ctc lasr_encoder m2m_100 nemotron3_5_asr nemotron_asr_streaming
    nemotron_asr_streaming_encoder nllb-moe omniasr_audio omniasr_ctc parakeet_ctc parakeet_encoder
    parakeet_rnnt parakeet_tdt sew sew-d unispeech unispeech-sat vits wav2vec2 wav2vec2-bert
    wav2vec2-conformer wavlm
"""


@pytest.mark.slow
def test_every_architecture_is_right_and_nearly_all_are_one_graph():
    script = Path(__file__).with_name("architectures.py")
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [row for row in rows if "exit" in row] == []
    verdicts = {
        (row["name"], mode): row[mode] for row in rows for mode in ("evaluation", "training") if row[mode]
    }
    assert {key: text for key, text in verdicts.items() if text.startswith("wrong")} == {}
    for name in BRANCH_AT_RANDOM.split():
        verdicts.pop((name, "training"), None)
    broken = {key: text for key, text in verdicts.items() if text != "whole"}
    assert len(verdicts) > 600 and len(broken) <= 0.03 * len(verdicts), broken
