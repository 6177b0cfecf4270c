"""Tries mxfp4 on a tiny random model of each causal-LM type in transformers, and on common others.

The models are float32, with weights that MXFP4 holds exactly, so W4A16 must give the float model's
answers. Each is quantised in memory, saved and loaded, converted, and quantised as it loads. Then a
model with ordinary weights is calibrated on batches of unequal lengths, and on other inputs must
not be over 15% worse than rounding to nearest. The exit status is 1 if any type crashes or fails.
"""

import argparse
import contextlib
import copy
import dataclasses
import io
import logging
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

import mxfp4
from mxfp4._calibration.model import NO_GAIN, NO_GRADIENTS
from mxfp4._tools.cli import main as command

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
ENCODERS = (
    "albert bert clip deberta deberta-v2 dinov2 distilbert electra mobilebert modernbert mpnet mt5 "
    "nomic_bert roberta siglip t5 vit xlm-roberta"
)
VISION_LANGUAGE = (
    "aria aya_vision gemma3 idefics3 internvl llava llava_next llava_onevision mistral3 paligemma "
    "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe smolvlm"
)
GROUPS = {
    "causal LM": CAUSAL,
    "encoder": {kind: modeling_auto.MODEL_MAPPING_NAMES[kind] for kind in ENCODERS.split()},
    "vision-language": {
        kind: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[kind]
        for kind in VISION_LANGUAGE.split()
    },
}

HIDDEN, VOCABULARY, IMAGE = 64, 128, 32
# A config's setting takes the value of the first pattern that matches its whole name.
SIZES = {
    r"num_(nextn_predict|mtp)_layers|mtp_num_hidden_layers": 0,
    r"num_dense_layers|first_k_dense_replace|(mamba_)?n_groups?|topk_group|n_shared_experts": 1,
    r"(\w+_)?(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|full_attention_interval": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"(\w+_)?(num|n)_(\w+_)?heads?|(en|de)coder_attention_heads": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_)?d_state|(ssm_)?state_size": 16,
    r"(\w+_)?head_dim|mamba_d_head|d_kv|d_head|\w+_lora_rank|time_step_rank": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|d_inner|mlp_dim": 96,
    r"\w*hidden_size\w*|d_model|n_embd|\w*emb(ed|edding)?_(dim|size)": HIDDEN,
    r"(projection_|hidden_)?dim": HIDDEN,
    r"\w*vocab_size\w*(?<!type_vocab_size)": VOCABULARY,
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 1,
    r"image_size": IMAGE,
    r"patch_size|(mamba_)?chunk_size|sliding_window|index_topk": 8,
}
# These are set even where the default is None.
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
QWEN_VL = {"rope_parameters": ROPE | {"mrope_section": [4, 6, 6]}}
# Later blocks reuse the keys and values, or the indexer's picks, of earlier ones.
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED_INDEXER = {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}
GEMMA4 = SHARED_KV | {"global_head_dim": 32}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 96}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 4}
# Blocks attend to the outputs of all earlier pairs of blocks.
INKLING = {"num_hidden_layers": 4, "n_layers_per_attn_res_block": 2}
ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
# For the types that those rules do not suit. None leaves a setting at its default.
SPECIAL: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bailing_hybrid", "kimi_linear", "qwen3_next", "qwen4_text"), HYBRID),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), HYBRID),
    **dict.fromkeys(("qwen4_exp_text", "qwen4_moe_text"), HYBRID | INDEXER),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), QWEN_VL),
    **dict.fromkeys(("zamba", "zamba2"), ZAMBA),
    **dict.fromkeys(("glm_moe_dsa", "hy_v4"), SHARED_INDEXER),
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY, "use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": QWEN_VL["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "dory": {"use_cache": False},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": SHARED_KV,
    "gemma4_text": GEMMA4 | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": HYBRID,
    "inkling2_loop_text": INKLING | {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "inkling2_text": INKLING,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "layer_types": ["indexed_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [32, 32]},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
MOST_PARAMETERS = 30_000_000
TOLERANCE = 1e-3  # of the largest output
CALIBRATION_SHAPES, HELD_OUT_SHAPE = ((6, 40), (4, 90), (3, 120)), (8, 72)
WORST_CALIBRATION = 1.15  # its error, as a multiple of that of rounding to nearest

MATCHES, REFUSED, NO_FLOAT, FAILS = "matches", "refused", "does not run in float", "FAILS"


class Result(NamedTuple):
    verdict: str
    details: str


def tiny_settings(default: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**tiny_settings(value))
        elif name in NEEDED or (type(field.default) is int and field.default > 0):
            sizes = (size for pattern, size in SIZES.items() if re.fullmatch(pattern, name))
            settings[name] = next(sizes, None)
    settings |= SPECIAL.get(default.model_type, {})
    return {name: value for name, value in settings.items() if value is not None}


def matrices(model: torch.nn.Module) -> Iterator[Tensor]:
    """Views [..., N, K] of all the weights that might be quantised."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            yield module.weight.T if isinstance(module, Conv1D) else module.weight
        elif hasattr(module, "is_transposed"):
            stacks = (stack for stack in module.parameters(recurse=False) if stack.ndim == 3)
            yield from (stack.mT if module.is_transposed else stack for stack in stacks)


@torch.no_grad()
def tiny_model(kind: str, class_name: str, is_exact: bool = True) -> Any:
    default, model_class = transformers.CONFIG_MAPPING[kind](), getattr(transformers, class_name)
    # A language model may be only a part of its type's whole model.
    parts = (part for part in vars(default).values() if type(part) is model_class.config_class)
    default = next(parts, default)
    config = type(default)(**tiny_settings(default))
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it could not be made tiny: it has {count} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    for parameter in model.parameters():
        if not parameter.any():  # zeros would hide a lost bias, or a whole branch
            parameter.normal_(std=0.1)
    for matrix in matrices(model):
        values = torch.randn(matrix.shape) * matrix.shape[-1] ** -0.5
        fits = is_exact and matrix.shape[-1] % 32 == 0
        matrix.copy_(mxfp4.quantize(values).dequantize(torch.float32) if fits else values)
    return model


def inputs(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(tokens.numel())
    images = torch.randn(len(tokens), 3, IMAGE, IMAGE, generator=generator)
    if hasattr(model, "logit_scale") and hasattr(model, "vision_model"):
        return {"input_ids": tokens[:, :60], "pixel_values": images}  # it has few positions
    if model.main_input_name == "pixel_values":
        return {"pixel_values": images}
    if model.config.is_encoder_decoder and not type(model).__name__.endswith("ForCausalLM"):
        return {"input_ids": tokens, "decoder_input_ids": tokens[:, tokens.shape[1] // 2 :]}
    return {"input_ids": tokens}


@torch.no_grad()
def output(model: Any, tokens: Tensor | None = None) -> Tensor:
    result = model(**inputs(model, torch.arange(3, 19)[None] if tokens is None else tokens))
    return result.text_embeds if "text_embeds" in result else result[0]


def convert(source: Path, result: Path) -> None:
    log = io.StringIO()
    with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        if command(["convert", str(source), str(result), "--activations", "unquantized"]):
            raise RuntimeError(log.getvalue().splitlines()[-1])


def quantised_models(model: Any, folder: Path) -> Iterator[tuple[str, Any]]:
    """By each route. `model` has been quantised in memory, and its original is in folder/float."""
    model.save_pretrained(folder / "saved")
    yield "quantize_model", model
    yield "save_pretrained", mxfp4.from_pretrained(folder / "saved")
    convert(folder / "float", folder / "converted")
    yield "convert", mxfp4.from_pretrained(folder / "converted")
    config = mxfp4.nn.TransformersConfig(activations="unquantized")
    yield "TransformersConfig", load(type(model), folder, quantization_config=config)


def load(model_class: Any, folder: Path, **options: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder / "float")
    return model_class.from_pretrained(
        folder / "float", config=config, use_kernels=False, **options
    )


def in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def examine_calibration(kind: str, class_name: str) -> Result:
    try:
        floats = tiny_model(kind, class_name, is_exact=False)
        held_out, *texts = (
            torch.randint(3, VOCABULARY // 2, shape)
            for shape in (HELD_OUT_SHAPE, *CALIBRATION_SHAPES)
        )
        expected = output(floats, held_out)
    except Exception as error:
        return Result(NO_FLOAT, in_brief(error))
    errors = []
    for calibration in None, [inputs(floats, tokens) for tokens in texts]:
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                model = copy.deepcopy(floats)
                report = mxfp4.nn.quantize_model(model, calibration=calibration)
            errors.append((output(model, held_out) - expected).norm())
        except Exception as error:
            return Result(FAILS, f"in calibration, {in_brief(error)}")
        if not report.quantized:
            return Result(REFUSED, "; ".join(dict.fromkeys(report.skipped.values())))
    nearest, calibrated = errors
    verdict = MATCHES if calibrated <= WORST_CALIBRATION * nearest else FAILS
    notes = (note for note in report.notes if note.startswith((NO_GRADIENTS, NO_GAIN)))
    share = f"calibrated, {calibrated / nearest:.2f} of the error of rounding to nearest"
    return Result(verdict, "; ".join([share, *notes]))


def examine_routes(kind: str, class_name: str, folder: Path) -> Result:
    try:
        original = tiny_model(kind, class_name)
        original.save_pretrained(folder / "float")
        floats = load(type(original), folder)
        expected = output(floats)
        if not (expected.isfinite().all() and expected.std() > 0):
            raise ValueError("its outputs are constant or not finite")
    except Exception as error:
        return Result(NO_FLOAT, in_brief(error))
    route = "at the start"
    try:
        model = load(type(original), folder)
        report = mxfp4.nn.quantize_model(model, activations="unquantized")
        if not report.quantized:
            return Result(REFUSED, "; ".join(dict.fromkeys(report.skipped.values())))
        for route, each in quantised_models(model, folder):
            gap = (output(each) - expected).abs().max() / expected.abs().max()
            if not gap <= TOLERANCE:
                return Result(FAILS, f"{route} is off by {gap:.2g}")
            # A text prompt does not reach a vision tower, so compare what it holds.
            for name, parameter in each.named_parameters():
                if "vis" in name and not torch.equal(parameter, floats.get_parameter(name)):
                    return Result(FAILS, f"{route} changes {name}")
    except Exception as error:
        return Result(FAILS, f"at or after {route}, {in_brief(error)}")
    left = {why for why in report.skipped.values() if "expert" in why.lower()}
    return Result(MATCHES, "; ".join([f"{report.share:.0%} of its bytes", *sorted(left)]))


def examine(kind: str, class_name: str, only: str | None) -> Result:
    if only == "calibration":
        return examine_calibration(kind, class_name)
    with tempfile.TemporaryDirectory() as folder:
        routes = examine_routes(kind, class_name, Path(folder))
    if only or routes.verdict != MATCHES:
        return routes
    verdict, details = examine_calibration(kind, class_name)
    return Result(verdict, f"{routes.details}; {details}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types. By default, all")
    parser.add_argument("--only", choices=["routes", "calibration"], help="one of the two checks")
    options = parser.parse_args(arguments)
    wanted = options.types
    if unknown := [kind for kind in wanted if not any(kind in each for each in GROUPS.values())]:
        parser.error(f"the census has no type {unknown[0]!r}")
    print(f"transformers {transformers.__version__}\n\n| Group | Type | Result | Details |")
    print("|---|---|---|---|")
    counts: dict[str, Counter[str]] = {group: Counter() for group in GROUPS}
    for group, classes in GROUPS.items():
        for kind in (kind for kind in classes if kind in wanted or not wanted):
            verdict, details = examine(kind, classes[kind], options.only)
            counts[group][verdict] += 1
            print(f"| {group} | {kind} | {verdict} | {details} |", flush=True)
    print()
    for group, count in counts.items():
        print(f"{group}: {', '.join(f'{n} {verdict}' for verdict, n in count.items()) or 'none'}")
    if failures := sum(count[FAILS] for count in counts.values()):
        raise SystemExit(f"{failures} types crash or give other answers")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("mxfp4").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    main()
