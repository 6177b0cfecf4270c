"""Reports a model's perplexity on a text file in bf16 and in each MXFP4 mode, rounded to nearest.

Beside each figure stands that of fake quantisation, written here in plain torch with no code from
the library. The exit status is 1 if the two are more than 3% apart.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import mxfp4
from mxfp4._integrations.transformers.scoring import Scores, next_token_logits, score
from mxfp4._integrations.transformers.texts import Text

MODES: dict[str, dict[str, Any]] = {
    "W4A16": {"activations": "unquantized", "rotation": None},
    "W4A8": {"activations": "fp8", "rotation": None},
    "W4A4": {"activations": "mxfp4", "rotation": None},
    "W4A4, rotated": {"activations": "mxfp4", "rotation": "hadamard32"},
}
LARGEST_GAP = 0.03
BLOCK = 32


def fake_quantize(x: Tensor) -> Tensor:
    """The values that MXFP4 gives x under the `even` rule."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    half_mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    scale = torch.exp2((exponent - 3 + (half_mantissa >= 1.75 / 2)).clamp(min=-127))
    scaled = (blocks / scale).clamp(-6, 6)
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return ((scaled / spacing).round() * spacing * scale).flatten(-2).to(x.dtype)


def fake_fp8(x: Tensor) -> Tensor:
    """The values that E4M3 gives x, with a power of two as each token's scale."""
    largest = x.float().abs().amax(-1, keepdim=True)
    scale = torch.exp2(torch.log2(largest / 448).ceil().clamp(min=-126))
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


FAKE_INPUTS = {"mxfp4": fake_quantize, "fp8": fake_fp8, "unquantized": lambda x: x}


class FakeLinear(nn.Module):
    def __init__(self, linear: nn.Linear, activations: str, rotation: str | None) -> None:
        super().__init__()
        self.round_input, self.bias, self.matrix = FAKE_INPUTS[activations], linear.bias, None
        if rotation:
            signs = [[(-1.0) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)]
            self.matrix = torch.tensor(signs, device=linear.weight.device) / math.sqrt(BLOCK)
        self.weight = fake_quantize(self.rotate(linear.weight))

    def rotate(self, x: Tensor) -> Tensor:
        if self.matrix is None:
            return x
        return (x.float().unflatten(-1, (-1, BLOCK)) @ self.matrix).flatten(-2).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(self.round_input(self.rotate(x)), self.weight, self.bias)


def real_and_fake(original: Any, options: dict[str, Any], windows: Tensor) -> tuple[Scores, float]:
    model = copy.deepcopy(original)
    layers = mxfp4.nn.quantize_model(model, **options).quantized
    real = score(model, windows, (next_token_logits(original, window) for window in windows))
    for name in layers:
        model.set_submodule(name, FakeLinear(original.get_submodule(name), **options))
    return real, score(model, windows).perplexity


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="plain text, or JSON Lines of texts or chats")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=32, help="how many to score, at most")
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.windows < 1 or options.length < 2:
        parser.error("it takes at least one window of two tokens")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    try:
        windows = Text(options.text).windows(tokenizer, options.windows, options.length)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)

    print(f"{options.model}, {len(windows)} x {windows.shape[1]} tokens of {options.text.name}\n")
    print("| Mode | KL | Perplexity | Fake quantisation | Gap |\n|---|---|---|---|---|")
    print(f"| bf16 | | {score(model, windows).perplexity:.2f} | | |", flush=True)
    apart = []
    for mode, settings in MODES.items():
        real, fake = real_and_fake(model, settings, windows)
        gap = real.perplexity / fake - 1
        figures = f"{real.kl:.3f} | {real.perplexity:.2f} | {fake:.2f} | {gap:+.1%}"
        print(f"| {mode} | {figures} |", flush=True)
        if not abs(gap) <= LARGEST_GAP:
            apart.append(mode)
    if apart:
        raise SystemExit(f"more than {LARGEST_GAP:.0%} from fake quantisation: {'; '.join(apart)}")


if __name__ == "__main__":
    main()
