import re

import torch
from safetensors.torch import save_file

from mxfp4._tools.cli import main
from tests.checkpoints.samples import CHECKPOINTS, UP


def rows(path, capsys):
    assert main(["inspect", str(path)]) == 0
    lines = (line.strip() for line in capsys.readouterr().out.splitlines())
    return {name: rest for name, *rest in (re.split(r"\s{2,}", line) for line in lines)}


def test_layers_formats_and_sizes(capsys):
    table = rows(CHECKPOINTS / "quark", capsys)
    assert table[f"{UP}.weight"][:3] == ["MXFP4 (Quark)", "160x64", "5.4 kB"]
    assert table["lm_head.weight"] == ["BF16", "128x64", "16.4 kB"]
    assert "MXFP4 weights: 7, 25.0 kB" in table


def test_scale_spreads_leave_out_zero_blocks_and_count_nans(tmp_path, capsys):
    scales = {
        "layers.2": [[120, 123, 0], [130, 255, 131]],
        "layers.10": [[0, 0, 0], [0, 0, 0]],
        "[bold]": [[127, 127, 127], [0, 0, 0]],
    }
    tensors = {}
    for layer, values in scales.items():
        tensors[f"{layer}.weight"] = torch.zeros(2, 48, dtype=torch.uint8)
        tensors[f"{layer}.weight_scale"] = torch.tensor(values, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    table = rows(tmp_path, capsys)
    assert [(name, row[3:]) for name, row in table.items() if name.endswith(".weight")] == [
        ("[bold].weight", ["2^0 to 2^0", "2^0"]),
        ("layers.2.weight", ["2^-7 to 2^4, 1 NaN", "2^3"]),
        ("layers.10.weight", []),
    ]
