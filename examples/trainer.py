"""Fine-tune pretrained DistilGPT2 with transformers' Trainer, in eager and with torchtrace.

Needs transformers and accelerate, and downloads 350 MB.
"""

import pydoc_data.topics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import torchtrace

NAME, STEPS, BATCH, LENGTH = "distilbert/distilgpt2", 50, 2, 64

text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())  # Python's own manual
tokens = AutoTokenizer.from_pretrained(NAME)(text, truncation=True, max_length=STEPS * BATCH * LENGTH)
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens.input_ids).view(-1, LENGTH)]


def fine_tune(is_optimized: bool) -> tuple[list[float], float]:
    model = AutoModelForCausalLM.from_pretrained(NAME)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            torch_compile=is_optimized,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = Trainer(model, settings, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, time.perf_counter() - start


torchtrace.install()
expected, eager_seconds = fine_tune(is_optimized=False)
losses, seconds = fine_tune(is_optimized=True)
torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
print(f"{len(losses)} losses follow eager's, from {losses[0]:.3f} to {losses[-1]:.3f}")
print(f"eager {eager_seconds:.1f} s, torchtrace {seconds:.1f} s with capture")
