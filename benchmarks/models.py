"""The benchmarks' workloads: name -> builder of (callable, args, kwargs). Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Workload = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def text_model(kind: str, head: str = "AutoModel", tokens: int = 16, **config: Any) -> Workload:
    import transformers

    settings = transformers.AutoConfig.for_model(kind, vocab_size=1000, **config)
    model = getattr(transformers, head).from_config(settings).eval()
    ids = torch.randint(3, 1000, (1, tokens))
    decoder = {"decoder_input_ids": ids} if settings.is_encoder_decoder else {}
    return model, (), {"input_ids": ids, **decoder}


def image_model(kind: str, **config: Any) -> Workload:
    import transformers

    settings = transformers.AutoConfig.for_model(kind, **config)
    model = transformers.AutoModelForImageClassification.from_config(settings).eval()
    return model, (), {"pixel_values": torch.randn(1, 3, 64, 64)}


def branch(signal: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    level = signal * torch.rsqrt(signal * signal + 1)
    if gain.mean() < 0:
        gain = -gain
    return level * gain


def lstm_loop(xs: torch.Tensor, w: torch.Tensor, u: torch.Tensor) -> torch.Tensor:
    h = c = xs.new_zeros(xs.shape[1], u.shape[0])
    for x in xs:
        i, f, g, o = (x @ w + h @ u).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


def springs(x: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    for _ in range(20):
        v = v + 0.01 * (-torch.sin(x) - 0.1 * v)
        x = x + 0.01 * v
    return x, v


def gated_norm(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    h = x + F.silu(gate) * x
    return weight * h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


def masked_softmax(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (scores * 0.125).masked_fill(mask, -1e9).softmax(-1)


def mlp() -> nn.Module:
    return nn.Sequential(*[m for _ in range(8) for m in (nn.Linear(32, 32), nn.ReLU())]).eval()


SMALL = {"hidden_size": 128, "num_hidden_layers": 12, "num_attention_heads": 4}
CAUSAL = "AutoModelForCausalLM"

FUNCTIONS: dict[str, Callable[[], Workload]] = {
    "branch": lambda: (branch, (torch.randn(10), torch.rand(10)), {}),
    "mlp": lambda: (mlp(), (torch.randn(1, 32),), {}),
    "lstm_loop": lambda: (lstm_loop, (torch.randn(16, 4, 32), *torch.randn(2, 32, 128) / 8), {}),
    "springs": lambda: (springs, (torch.randn(256), torch.randn(256)), {}),
    "gated_norm": lambda: (gated_norm, (*torch.randn(2, 1024, 1024), torch.randn(1024)), {}),
    "masked_softmax": lambda: (masked_softmax, (torch.randn(16, 256, 256), torch.rand(256, 256) > 0.5), {}),
}

MODELS: dict[str, Callable[[], Workload]] = {
    "bert": lambda: text_model("bert", intermediate_size=512, **SMALL),
    "gpt2": lambda: text_model("gpt2", CAUSAL, bos_token_id=1, eos_token_id=2, **SMALL),
    "llama": lambda: text_model("llama", CAUSAL, intermediate_size=384, **SMALL),
    "t5": lambda: text_model("t5", d_model=128, d_ff=512, d_kv=32, num_heads=4, num_layers=6),
    "resnet": lambda: image_model(
        "resnet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "mobilenet": lambda: image_model("mobilenet_v2", initializer_range=0.2),
    "vit": lambda: image_model("vit", image_size=64, intermediate_size=512, **SMALL),
    "convnext": lambda: image_model("convnext", depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320]),
}

WORKLOADS = {**FUNCTIONS, **MODELS}
