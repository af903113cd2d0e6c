"""The recipes of docs/migrating.md on the real libraries, warm, beside eager. Some download a small model.

    python recipes.py [--threads 2] [NAME ...]

A recipe takes whether to compile, and returns a function that does some work and returns tensors to check.
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measure import check, medians
from torch import nn

import torchtrace

Run = Callable[[], Any]
SENTENCES = [" ".join(["The cat sat on the mat."] * (1 + i % 4)) + f" It was {i}." for i in range(24)]


def wrapped(model: Any, is_compiled: bool) -> Any:
    return torchtrace.compile(model, disable=not is_compiled)


def small_gpt() -> Any:
    torch.manual_seed(0)
    settings = {
        "n_embd": 128,
        "n_layer": 4,
        "n_head": 4,
        "vocab_size": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))


def train(model: Any, is_compiled: bool, folder: str, steps: int, resumes: bool = False) -> torch.Tensor:
    rows = torch.randint(1024, (64, 48), generator=torch.Generator().manual_seed(0))
    settings = transformers.TrainingArguments(
        folder,
        torch_compile=is_compiled,
        max_steps=steps,
        per_device_train_batch_size=4,
        lr_scheduler_type="constant",
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=True,
    )
    vars(model).pop("_is_accelerate_prepared", None)  # or only a model's first Trainer would compile it
    with torchtrace.install():
        trainer = transformers.Trainer(
            model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=resumes)
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def trainer(is_compiled: bool, has_lora: bool = False, resumes: bool = False) -> Run:
    model = small_gpt()
    if has_lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    def run() -> torch.Tensor:
        with tempfile.TemporaryDirectory() as folder:
            if resumes:
                train(model, is_compiled, folder, 6)
            return train(model, is_compiled, folder, 12, resumes)

    return run


def lightning(is_compiled: bool) -> Run:
    import lightning as pl

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True)
            self.head = nn.Linear(64, 10)

        def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
            loss = F.cross_entropy(self.head(self.encoder(batch[0]).mean(1)), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.05)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model = wrapped(Classifier(), is_compiled)
    batches = [(torch.randn(16, 32, 64), torch.randint(10, (16,))) for _ in range(40)]

    def run() -> Any:
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        fitter = pl.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        fitter.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))
        return fitter.callback_metrics["loss"], model.head.weight.detach().clone()

    return run


def generate(is_compiled: bool, cache: str) -> Run:
    name = "distilbert/distilgpt2"
    model = wrapped(transformers.AutoModelForCausalLM.from_pretrained(name), is_compiled)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES[0], return_tensors="pt")
    return lambda: model.generate(**prompt, max_new_tokens=16, min_new_tokens=16, cache_implementation=cache)


def pipeline(is_compiled: bool) -> Run:
    write = transformers.pipeline("text-generation", "distilbert/distilgpt2", device="cpu")
    write.model = wrapped(write.model, is_compiled)
    settings = {"max_new_tokens": 8, "do_sample": False, "return_tensors": True}
    return lambda: [torch.tensor(each[0]["generated_token_ids"]) for each in write(SENTENCES[:3], **settings)]


def encode(is_compiled: bool) -> Run:
    from sentence_transformers import SentenceTransformer

    model = wrapped(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), is_compiled)
    return lambda: model.encode(SENTENCES, batch_size=5, convert_to_tensor=True)


def whisper(is_compiled: bool) -> Run:
    name = "openai/whisper-tiny"
    model = wrapped(transformers.WhisperForConditionalGeneration.from_pretrained(name), is_compiled)
    tone = torch.arange(32_000.0).mul(0.1).sin().numpy()
    sound = transformers.AutoFeatureExtractor.from_pretrained(name)(
        tone, sampling_rate=16_000, return_tensors="pt"
    )
    return lambda: model.generate(**sound, language="en", max_new_tokens=12, min_new_tokens=12)


RECIPES: dict[str, Callable[[bool], Run]] = {
    "trainer": trainer,
    "trainer_lora": partial(trainer, has_lora=True),
    "trainer_resumed": partial(trainer, resumes=True),
    "lightning": lightning,
    "generate": partial(generate, cache="dynamic"),
    "generate_static": partial(generate, cache="static"),
    "pipeline": pipeline,
    "encode": encode,
    "whisper": whisper,
}


def checked(name: str) -> tuple[Run, Run]:
    """Eager's and ours, once graphs have run and given eager's results."""
    torchtrace.reset()
    eager = RECIPES[name](False)
    expected = eager()
    assert not torchtrace.stubs()
    ours = RECIPES[name](True)
    check(ours(), expected)
    calls = sum(stub.calls for stub in torchtrace.stubs())
    check(ours(), eager())
    assert sum(stub.calls for stub in torchtrace.stubs()) > calls > 0, "no graph has run"
    return eager, ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    gains = []
    print(f"{'':16} {'eager ms':>9} {'speed-up':>9} {'graphs':>7}")
    for name in options.names or RECIPES:
        runs = checked(name)
        slow, fast = medians(*runs, rounds=5)
        gains.append(slow / fast)
        graphs = sum(stub.kind == "compiled" for stub in torchtrace.stubs())
        print(f"{name:16} {slow * 1e3:9.0f} {gains[-1]:8.2f}x {graphs:7}", flush=True)
    return int(min(gains) < 1)


if __name__ == "__main__":
    sys.exit(main())
