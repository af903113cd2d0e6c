"""Compares torchtrace with eager on each architecture in transformers, and prints a line of JSON for each.

    python tests/python/architectures.py --only mamba deberta-v2

An architecture counts if its default config, made small, builds and runs in eager on plain inputs.
"""

import argparse
import copy
import functools
import inspect
import json
import multiprocessing
import random
import resource
import signal
import warnings

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import torchtrace

MOST_PARAMETERS = 40_000_000
MOST_ELEMENTS = 2_000_000
SECONDS_EACH = 300
# No field with one of these names stays larger than its number.
CAPS = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth num_experts_per_tok moe_topk moe_k top_k",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "head_dim d_kv d_head",
    1000: "vocab_size",
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim",
    96: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner hidden_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size",
}
DEPTHS = {2: CAPS[2]}


def shrink(config, caps):
    for cap, names in caps.items():
        for name in names.split():
            if type(vars(config).get(name)) is int and vars(config)[name] > cap:
                setattr(config, name, cap)
    for name, token in vars(config).items():
        if "vocab_size" in str(caps) and name.endswith("token_id") and type(token) is int and token >= 1000:
            setattr(config, name, 900 + token % 100)
    for name in ("layer_types", "mlp_layer_types", "layers_block_type"):
        if isinstance(vars(config).get(name), list):
            setattr(config, name, vars(config)[name][:2])
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            shrink(part, caps)
    return config


def setting(config, names, default):
    parts = [part for part in vars(config).values() if isinstance(part, transformers.PreTrainedConfig)]
    values = (getattr(each, name, None) for each in (config, *parts) for name in names.split())
    return next((value for value in values if value), default)


def inputs_for(model):
    """Several guesses, the fullest first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    side = setting(config, "image_size", 64)
    sides = (side, side) if isinstance(side, int) else tuple(side)
    channels = setting(config, "num_channels", 3)
    bins = setting(
        config, "num_mel_bins input_feat_per_channel feature_projection_input_dim feature_size", 80
    )
    frames = setting(config, "num_frames", 2)
    ids = torch.randint(4, min(30, setting(config, "vocab_size", 30)), (2, 12))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    text, image = {"input_ids": ids, "attention_mask": mask}, torch.randn(2, channels, *sides)
    guesses = [
        {**text, "pixel_values": image},
        text,
        {"input_ids": ids},
        {"pixel_values": image},
        {"pixel_values": image[:, None].repeat(1, frames, 1, 1, 1)},
        {"input_values": torch.randn(2, 4000)},
        {"input_values": torch.randn(2, 1, 4000)},
        {"input_values": torch.randn(2, setting(config, "max_length", 64), bins)},
        {"input_features": torch.randn(2, 64, bins)},
        {"input_features": torch.randn(2, bins, 2 * setting(config, "max_source_positions", 32))},
    ]
    decoder = {"decoder_input_ids": ids[:, :7]} if "decoder_input_ids" in accepted else {}
    is_small = [guess for guess in guesses if all(each.numel() <= MOST_ELEMENTS for each in guess.values())]
    return [guess | decoder for guess in is_small if guess.keys() <= accepted.keys()]


def build(name):
    """A model and its inputs, or None."""
    for caps in (CAPS, DEPTHS, {}):
        try:
            config = shrink(transformers.AutoConfig.for_model(name), caps)
            with torch.device("meta"):
                if transformers.AutoModel.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = transformers.AutoModel.from_config(config).eval()
            guesses = inputs_for(model)
        except Exception:
            continue
        for inputs in guesses:
            try:
                with torch.no_grad():
                    copy.deepcopy(model)(**inputs)
            except Exception:
                continue
            return model, inputs
    return None


def observe(run, model, inputs):
    """Two calls' results, and the gradients, state and random numbers that they leave."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1)
    results = []
    for _ in range(2):
        with torch.set_grad_enabled(model.training):
            leaves = [leaf for leaf in tree_leaves(run(**inputs)) if isinstance(leaf, torch.Tensor)]
        if losses := [leaf.square().mean() for leaf in leaves if leaf.requires_grad]:
            sum(losses).backward()
        results += [leaf.detach() for leaf in leaves]
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    draws = torch.tensor([torch.rand(()), random.random(), np.random.rand()])
    return [*results, *model.buffers(), draws], gradients


def magnitude(tensor):
    return (
        float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() and tensor.is_floating_point() else 0
    )


def check_agreement(actual, expected, noise):
    assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]
    floor = noise * max(map(magnitude, expected), default=0)
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3 * magnitude(want) + floor, equal_nan=True)


def observe_in_float64(model, inputs):
    wide = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
    return observe(model.double(), model, wide)


def check_rounding(actual, expected, exact):
    """What nearly cancels is mostly rounding, in eager too, so float64 has to judge it."""
    ours, eagers = (
        max(magnitude(got - want) for got, want in zip(found, exact, strict=True))
        for found in (actual, expected)
    )
    assert ours <= 4 * eagers, f"off by {ours}, and eager by {eagers}"


def check_value(got, want, exact):
    """A deep, untrained stack of batch norms magnifies the rounding of its convolutions."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.is_floating_point() and want.isfinite().all() and got.isfinite().all():
        try:
            check_agreement([got], [want], noise=1e-7)
        except AssertionError:
            check_rounding([got], [want], [exact])
    else:
        check_agreement([got], [want], noise=1e-7)


def verdict(model, inputs, is_training, backend):
    """ "whole", the first break, what is wrong, or None if eager can't run it so."""
    eager, ours = (copy.deepcopy(model).train(is_training) for _ in range(2))
    try:
        expected = observe(eager, eager, inputs)
    except Exception:
        return None
    exact = functools.cache(lambda: observe_in_float64(copy.deepcopy(model).train(is_training), inputs))
    torchtrace.reset()
    try:
        values, gradients = observe(torchtrace.optimize(backend)(ours), ours, inputs)
        try:
            check_agreement(values, expected[0], noise=1e-7)
        except AssertionError:
            if backend != "native":
                raise
            for each in zip(values, expected[0], exact()[0], strict=True):
                check_value(*each)
        try:
            # A gradient that cancels to nothing, as a bias's before a norm, is all rounding.
            check_agreement(gradients, expected[1], noise=1e-3 if backend == "native" else 0)
        except AssertionError:
            if backend != "native":
                raise
            check_rounding(gradients, expected[1], exact()[1])
    except Exception as error:
        return f"wrong: {type(error).__name__}: {error}"
    for row in json.loads(torchtrace.report().to_json())["breaks"]:
        return f"breaks: {row['causes'][0]['reason']} at {row['filename']}:{row['lineno']}"
    return "whole"


def examine(name, backend):
    signal.alarm(SECONDS_EACH)
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    if built := build(name):
        verdicts = {"evaluation": verdict(*built, False, backend), "training": verdict(*built, True, backend)}
        print(json.dumps({"name": name, **verdicts}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="MODEL_TYPE", default=list(MODEL_MAPPING_NAMES))
    parser.add_argument("--share", nargs=2, type=int, metavar=("INDEX", "COUNT"), default=(0, 1))
    parser.add_argument("--backend", default="native")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    build("bert")  # so that each process finds the imports done
    for name in options.only[options.share[0] :: options.share[1]]:
        process = multiprocessing.get_context("fork").Process(target=examine, args=(name, options.backend))
        process.start()
        process.join()
        if process.exitcode != 0:
            print(json.dumps({"name": name, "exit": process.exitcode}), flush=True)


if __name__ == "__main__":
    main()
