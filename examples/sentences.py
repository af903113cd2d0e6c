"""Embed sentences of mixed lengths with pretrained MiniLM. Needs transformers, and downloads 90 MB."""

import random
import time

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import torchtrace

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "a compiler follows each line of the program and turns its tensors into one graph".split()  # noqa: SIM905

choose = random.Random(0)
sentences = [" ".join(choose.choices(WORDS, k=choose.randint(3, 60))) for _ in range(200)]
sentences.sort(key=len)  # so that a batch needs little padding
tokenizer = AutoTokenizer.from_pretrained(NAME)
batches = [tokenizer(sentences[i : i + 16], padding=True, return_tensors="pt") for i in range(0, 200, 16)]
model = AutoModel.from_pretrained(NAME).eval()


def embed(batch):
    mask = batch["attention_mask"].unsqueeze(-1)
    return F.normalize((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))


@torch.inference_mode()
def embed_all(name, function):
    start = time.perf_counter()
    embeddings = torch.cat([function(dict(batch)) for batch in batches])
    print(f"{name}: {time.perf_counter() - start:.2f} s")
    return embeddings


# Ours goes first, so that its time includes all capturing and whatever else a first call costs.
embeddings = embed_all("torchtrace", torchtrace.optimize(nopython=True)(embed))
torch.testing.assert_close(embeddings, embed_all("eager", embed))
print(f"{len(embeddings)} embeddings match eager's, from {len(torchtrace.stubs(embed))} graphs")
