"""Export pretrained DistilGPT2 with its cache to ONNX, and run it on ONNX Runtime at other sizes.

Needs transformers, onnxscript and onnxruntime, and downloads 350 MB.
"""

import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, DynamicLayer

import torchtrace

NAME = "distilbert/distilgpt2"


def layers_of(cache: DynamicCache) -> list[list[torch.Tensor]]:
    return [[layer.keys, layer.values] for layer in cache.layers]


def cache_of(layers: list[list[torch.Tensor]], _: None) -> DynamicCache:
    """It computes nothing, since PyTorch's own passes call it too."""
    cache = DynamicCache()
    for keys, values in layers:
        cache.layers.append(layer := DynamicLayer())
        layer.keys, layer.values, layer.is_initialized = keys, values, True
    return cache


# A graph takes tensors, so say which of them a cache is made of.
pytree.register_pytree_node(
    DynamicCache,
    lambda cache: (layers_of(cache), None),
    cache_of,
    serialized_type_name="DynamicCache",
    flatten_with_keys_fn=lambda cache: (
        [(pytree.SequenceKey(at), each) for at, each in enumerate(layers_of(cache))],
        None,
    ),
)
model = AutoModelForCausalLM.from_pretrained(NAME).eval().requires_grad_(False)
prompt = AutoTokenizer.from_pretrained(NAME)(
    "The quick brown fox jumps over the lazy dog, and", return_tensors="pt"
)


def arguments(rows: int, cached: int, new: int) -> dict[str, object]:
    ids = prompt.input_ids.repeat(rows, 1)
    return {
        "input_ids": ids[:, cached : cached + new].clone(),
        "past_key_values": model(ids[:, :cached]).past_key_values,
    }


rows, past = Dim("rows"), Dim("past", max=512)
sizes = {
    "input_ids": {0: rows, 1: Dim("new", max=512)},
    "past_key_values": [[{0: rows, 2: past}] * 2] * model.config.n_layer,
}
example = arguments(rows=2, cached=4, new=3)
start = time.perf_counter()
program = torchtrace.export_program(model, (), example, dynamic_shapes=sizes)
print(f"exported in {time.perf_counter() - start:.2f} s")

with tempfile.TemporaryDirectory() as folder:
    torch.onnx.export(program, f=Path(folder, "model.onnx"), verbose=False)
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

for shape in [(1, 9, 1), (3, 2, 6), (4, 5, 2)]:
    given = arguments(*shape)
    feed = {
        each.name: tensor.numpy()
        for each, tensor in zip(session.get_inputs(), pytree.tree_leaves(given), strict=True)
    }
    results = [torch.from_numpy(each) for each in session.run(None, feed)]
    torch.testing.assert_close(results, pytree.tree_leaves(model(**given)), rtol=1e-4, atol=1e-4)
    print("rows {}, cached {}, new {}: the logits and the cache match eager's".format(*shape))
