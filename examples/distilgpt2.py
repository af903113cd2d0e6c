"""Run pretrained DistilGPT2 through the native backend. Needs transformers, and downloads 350 MB."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchtrace

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval()
optimized = torchtrace.optimize("native", nopython=True)(model)
inputs = tokenizer("The quick brown fox jumps over the lazy", return_tensors="pt")

with torch.no_grad():
    expected = model(**inputs).logits
    for call in ("first", "second"):
        start = time.perf_counter()
        logits = optimized(**inputs).logits
        print(f"{call} call: {(time.perf_counter() - start) * 1e3:.0f} ms")

torch.testing.assert_close(logits, expected)
print(f"logits match eager's; next word: {tokenizer.decode(logits[0, -1].argmax())!r}")
for stub in torchtrace.stubs(optimized):
    print(f"{stub.name}: {len(stub.graph.graph.nodes)} nodes of {stub.function}, {stub.calls} calls")
