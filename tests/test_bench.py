"""What `mxfp4 bench` times, and on which inputs. No test here depends on a time."""

import json
import sys

import pytest
import torch
from matplotlib.figure import Figure

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._tools.bench import chart, clocks, contestants, peak, run, suites
from mxfp4._tools.bench.results import Results
from mxfp4._tools.cli import main


@pytest.fixture(autouse=True)
def _quick_clocks(monkeypatch):
    monkeypatch.setattr(clocks, "_WALL_SECONDS", 0)
    monkeypatch.setattr(clocks, "_MOST_COPIES", 2)
    monkeypatch.setattr(peak, "_CPU_SIDE", 64)


@pytest.fixture
def bench(capsys):
    def figures(arguments):
        assert main(["bench", *arguments.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return figures


@pytest.fixture
def timed_calls(monkeypatch):
    """The arguments of each call of `linear` but those that make the expected results."""
    calls, linear = [], mxfp4.linear

    def spy(x, weight, **options):
        if isinstance(weight, mxfp4.PackedWeight):
            calls.append({"x": x, "weight": weight, **options})
        return linear(x, weight, **options)

    monkeypatch.setattr(mxfp4, "linear", spy)
    return calls


def test_a_named_back_end_is_timed_on_its_own_layout(bench, timed_calls, target):
    assert bench(f"--shapes 4x32x64 --backend {target.backend}")["backend"] == target.backend
    seen = {(call["backend"], call["weight"]._layout) for call in timed_calls}
    assert seen == {(target.backend, BACKENDS[target.backend].layout)}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_back_end_that_cannot_run_here(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--backend", "hopper"])
    assert "--backend hopper cannot run here: it needs an NVIDIA GPU" in capsys.readouterr().err


def names_in(figures):
    return list(next(iter(figures["geometric_mean"].values())))


@pytest.mark.parametrize(
    ("arguments", "ours"),
    [
        ("--suite decode", {"mxfp4": "mxfp4", "mxfp4 W4A16": "unquantized"}),
        ("--suite decode --activations unquantized", {"mxfp4 W4A16": "unquantized"}),
        ("--suite ranked", {"mxfp4": "mxfp4"}),
    ],
)
def test_suites_and_their_modes(bench, timed_calls, monkeypatch, arguments, ours):
    monkeypatch.setitem(suites.SUITES, arguments.split()[1], [(1, 32, 64), (3, 16, 96)])
    figures = bench(arguments)
    assert [entry["shape"] for entry in figures["shapes"]] == [[1, 32, 64], [3, 16, 96]]
    assert [name for name in names_in(figures) if name.startswith("mxfp4")] == list(ours)
    assert figures["ratios_to"] == next(iter(ours))
    assert {call["activations"] for call in timed_calls} == set(ours.values())
    assert not figures["notes"]


def test_a_suite_excludes_shapes(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--suite", "decode", "--shapes", "1x32x32"])
    assert "not both" in capsys.readouterr().err


@pytest.mark.parametrize(("flag", "large_channels"), [("", 0), ("--outliers", 4)])
def test_outlier_channels(bench, timed_calls, flag, large_channels):
    assert bench(f"--shapes 16x32x2048 {flag}")["outliers"] == bool(flag)
    assert (timed_calls[0]["x"].abs().amax(0) > 20).sum() == large_channels


@pytest.mark.parametrize("mode", ["mxfp4", "unquantized"])
@pytest.mark.parametrize("flag", ["", "--outliers"])
def test_a_slightly_wrong_result_of_ours_stops_the_run(monkeypatch, capsys, mode, flag):
    """An error of 0.1% passes the leaderboard's test, but breaks the accuracy contract."""

    def slightly_wrong(activations, inputs):
        x, weight = inputs.x.float(), inputs.weight
        return contestants.Entry([lambda: 1.001 * mxfp4.linear(x, weight, activations=activations)])

    monkeypatch.setattr(contestants, "_ours", slightly_wrong)
    assert main(f"bench --shapes 4x32x64 --activations {mode} {flag}".split()) == 1
    assert "differs from the reference" in capsys.readouterr().err


def test_the_dram_clock_goes_through_copies_of_the_weights(bench, timed_calls, monkeypatch):
    monkeypatch.setattr(clocks, "_dram_bytes", lambda: 5 * 32 * 34)
    assert "dram" in bench("--shapes 1x32x64 --backend cpu --dram")["geometric_mean"]
    assert len({call["weight"]._codes.data_ptr() for call in timed_calls}) == 5


def test_the_peak_counts_two_operations_for_a_multiply_add(monkeypatch):
    times = iter([8.0, 2.0])
    monkeypatch.setattr(clocks, "wall", lambda call: (call(), next(times))[1])
    assert peak.measure(torch.device("cpu")) == ("torch int8", 64**3)


def drawn(shapes, monkeypatch, tmp_path):
    """A chart in which reading takes 4 µs, and arithmetic at the peak rate takes M µs."""
    results = Results("a GPU", "hopper", None, shapes, False, "mxfp4", peak.Peak("fp8", 2 * 32**2))
    columns = {"mxfp4": 32.0, "torch bf16": 64.0, "read floor": 4.0}
    times = {name: dict.fromkeys(shapes, us) for name, us in columns.items()}
    times["a peer that failed once"] = dict.fromkeys(shapes[1:], 128.0)
    results.times = {"graph": times, "cold": times, "host": times}
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    chart.save(results, tmp_path / "chart.svg")
    return figures[0].axes


def test_a_sweep_is_drawn_as_lines_over_m(monkeypatch, tmp_path):
    times, speeds, _, _ = drawn([(16, 32, 32), (1, 32, 32), (8, 32, 32)], monkeypatch, tmp_path)
    assert list(times.lines[-1].get_xdata()) == [1, 8, 16]
    assert times.lines[-1].get_ydata() == pytest.approx([4, 8, 16])
    assert {line.get_label(): list(line.get_ydata()) for line in speeds.lines} == {
        "mxfp4": [2, 2, 2],
        "torch bf16": [1, 1, 1],
        "a peer that failed once": [0.5, 0.5],
        "roofline": pytest.approx([16, 8, 4]),
    }


def test_other_shapes_are_drawn_as_bars_under_the_roofline(monkeypatch, tmp_path):
    axes, _ = drawn([(1, 32, 32), (16, 16, 64)], monkeypatch, tmp_path)
    assert [bar.get_height() for bar in axes.containers[0]] == pytest.approx([2, 2, 2])
    assert [line[0][1] for line in axes.collections[0].get_segments()] == pytest.approx([16, 4, 8])


@pytest.fixture
def peers_on_amd(monkeypatch):
    """Lists the contestants as on an AMD GPU, with no aiter imported before or after."""

    def aiter_modules():
        return [name for name in sys.modules if name.partition(".")[0] == "aiter"]

    for name in aiter_modules():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    yield lambda: [c for c in contestants.available(torch.device("cuda")) if c.name == "aiter"]
    for name in aiter_modules():
        del sys.modules[name]


def beside_ours(peer, shapes):
    cpu = torch.device("cpu")
    entrants = [contestants.available(cpu)[0], peer]
    return run.run(shapes, entrants, cpu, lambda *_: None, contestants.Setting())


def test_aiter_is_a_peer_unless_it_is_our_drop_in(peers_on_amd, monkeypatch):
    mxfp4.compat.aiter.install(force=True)
    assert not peers_on_amd()
    monkeypatch.setattr(mxfp4.compat.aiter, "__name__", "aiter")
    (peer,) = peers_on_amd()
    results = beside_ours(peer, [(5, 48, 192), (5, 17, 192)])
    assert list(results.times["wall"]["aiter"]) == [(5, 48, 192)]
    assert "N to be a multiple of 16" in results.notes[0]
    monkeypatch.setattr(torch.version, "hip", None)
    assert not peers_on_amd()


def test_a_missing_aiter_is_passed_over_and_a_broken_one_noted(peers_on_amd, monkeypatch, tmp_path):
    with monkeypatch.context() as missing:
        missing.setitem(sys.modules, "aiter", None)
        assert not peers_on_amd()
    (tmp_path / "aiter.py").write_text("import a_missing_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    (peer,) = peers_on_amd()
    assert "a_missing_dependency" in beside_ours(peer, [(1, 16, 64)]).notes[0]
