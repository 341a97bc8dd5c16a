"""Calibration on a pretended H100, whose timings the tests make up."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments import cli
from models import load_config
from models.quantized.packing import Packing
from pallas_kernels import routes
from pallas_kernels.attention import Tiles, portable
from pallas_kernels.errors import InputError
from pallas_kernels.gdn import GdnTiles
from pallas_kernels.gdn import mgpu as gdn_mgpu
from pallas_kernels.matmul import Matmul, get_weight_format
from pallas_kernels.matmul.quantized import dense
from pallas_kernels.profile import NO_PROFILE, Choice
from research.engine import profiles
from research.engine.batch import LATEST, Span, pack
from research.engine.profiles import find_profile, profile_path, update_profile
from research.engine.settings import Settings
from research.engine.step import Flat, State, Weights, make_step
from research.engine.weight_sizes import empty_parts
from research.measure import candidates
from research.measure.calibrate import Operation, calibrate
from research.measure.operation import OperationTiming
from research.results import read_results

KEY = "attention hopper rot4 page=64 heads=32/8x128 1x1"
STORED = Path(__file__).parents[1] / "golden" / "profile_v1.json"


@pytest.fixture(autouse=True)
def h100(monkeypatch, tmp_path):
    monkeypatch.setattr(routes, "card", lambda: routes.Card((9, 0), 132))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    profiles._say.cache_clear()


def took(us, error=1e-3, route="hopper"):
    return OperationTiming(route, "kernel", us, 0.0, 0.0, 1, 1, 1.0, 1.0, error)


def test_a_candidate_is_kept_only_if_it_is_right_and_3_percent_faster_twice():
    times = {
        "default": [took(100), took(100), took(100)],
        "wrong": [took(10, 2e-3)],
        "nan": [took(10, float("nan"))],
        "lucky": [took(50), took(99)],
        "near": [took(97.5)],
        "good": [took(90), took(97)],
        "second": [took(95)],
    }

    def time(choice):
        if choice.route == "large":
            raise InputError("no room")
        return times[choice.route].pop(0)

    default, *others = map(Choice, [*times, "large"])
    verdicts = [trial.verdict for trial in calibrate(Operation("key", default, others, time))]
    assert verdicts == ["default", "wrong", "wrong", "unconfirmed", "slower", "chosen", "slower", "refused: no room"]
    times |= {"default": [took(100)], "near": [took(97.5)]}
    assert calibrate(Operation("key", default, [Choice("near")], time))[1].verdict == "slower"


def test_a_step_runs_what_calibration_chose_for_each_of_its_operations(tmp_path, monkeypatch):
    chosen = {}

    def time_matmul(product, route, tiles, seed):
        faster = tiles.given and chosen.setdefault((product.outputs, product.inputs), tiles) == tiles
        return took(50 if faster else 100)

    monkeypatch.setattr(
        candidates, "time_attention", lambda w, f, p, route, *_, **__: took(50 if route == "portable" else 100)
    )
    monkeypatch.setattr(candidates, "time_gdn", lambda *a: took(50 if a[5].slab == 64 else 100))
    monkeypatch.setattr(candidates, "time_matmul", time_matmul)
    line = "experiment=calibrate weights=q4 cache=rot4 batch=3 calibrate.candidates=3"
    assert cli.main([*line.split(), f"out={tmp_path}"]) == 0
    rows = read_results(tmp_path)
    assert set(rows.groupby("operation")["verdict"].apply(lambda v: " ".join(sorted(v)))) == {
        "chosen default slower slower"
    }

    ran = {}

    def noting(x, weight, *arguments, tiles, **options):
        ran[weight.shape] = tiles
        return jnp.zeros((*x.shape[:-1], len(weight) // (1 + options.get("gated", False))), options["dtype"])

    monkeypatch.setattr(dense, "project", noting)
    monkeypatch.setattr(portable, "attend", lambda q, *_, **__: ran.update(attention="portable") or q)
    monkeypatch.setattr(gdn_mgpu, "run", lambda s, p, x, state, b, tiles, t: ran.update(gdn=tiles) or (x.z, state))
    config, settings = load_config("qwen38_27b"), Settings("rot4")
    config = dataclasses.replace(config, layers=config.layers[2:4])
    vocabulary, *layers = map(Flat.of, empty_parts(config, "bfloat16", Packing(get_weight_format("q4"))))
    mixers, state = (
        settings.mixers(config),
        jax.eval_shape(lambda: State.empty(settings.layouts(config, "bfloat16"), 4, 4)),
    )
    step = make_step(mixers, matmul=Matmul("hopper", profile=mixers[0].profile))
    batch = pack([Span([LATEST], 9, np.array([i]), i, state=i) for i in range(3)], 1, 4)
    jax.eval_shape(step, Weights(vocabulary, tuple(layers)), state, batch)
    assert ran == chosen | {"attention": "portable", "gdn": GdnTiles(slab=64)}

    layout = settings.layouts(config, "bfloat16")[1]
    for changes in ({"route": "hopper"}, {"tiles": Tiles(block=64)}, {"profile": "none"}):
        assert dataclasses.replace(settings, **changes).mixers(config)[1].calibrated(layout, 24, 4, 1).route == "hopper"


@pytest.mark.parametrize(("fault", "cause"), [("card", "('slab', 64),)) of"), ("default", "is wrong: its error")])
def test_a_fault_ends_the_job_and_costs_no_earlier_row_or_choice(tmp_path, monkeypatch, fault, cause):
    slabs, key = [], "gdn hopper float32 heads=16/48 1x1"

    def time_gdn(*arguments):
        slabs.append(arguments[5].slab)
        if 64 in slabs:
            raise AssertionError("an illegal address")
        return took(100, 1.0 if fault == "default" else 1e-3)

    monkeypatch.setattr(candidates, "time_attention", lambda *a, **_: took(50 if a[4].block == 64 else 100))
    monkeypatch.setattr(candidates, "time_gdn", time_gdn)
    update_profile("auto", {key: {"route": "hopper", "tiles": {"slab": 128}}})
    assert cli.main(["experiment=calibrate", f"out={tmp_path}"]) == 1
    rows = read_results(tmp_path)
    assert cause in rows["error"][0] and list(rows.query("verdict == 'chosen'")["candidate"]) == ["block=64"]
    assert [choice.tiles for _, choice in find_profile("auto", "auto").choices] == [(("block", 64),), (("slab", 128),)]


def test_later_runs_name_the_profile_in_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.gdn.time_gdn", lambda *_, **__: took(1))
    for block in (64, 128):
        update_profile("auto", {KEY: {"route": "hopper", "tiles": {"block": block}}})
        assert cli.main(["experiment=gdn", f"out={tmp_path}"]) == 0
    first, second = read_results(tmp_path)["profile"]
    assert first != second == find_profile("auto", "auto").name


def test_a_new_calibration_replaces_its_own_keys_alone():
    entry = {"route": "hopper", "tiles": {"stages": 4}}
    update_profile("auto", {KEY: entry, f"{KEY}6": entry})
    update_profile("auto", {KEY: None})
    assert find_profile("auto", "auto").choices == ((f"{KEY}6", Choice("hopper", (("stages", 4),))),)


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_stored_profile_of_version_1_opens(tmp_path, monkeypatch, saved):
    stored = json.loads(text := STORED.read_text())
    monkeypatch.setattr(profiles, "_machine", lambda: {name: stored[name] for name in ("card", "jax")})
    (tmp_path / "p.json").write_bytes(saved(text).encode())
    choices = dict(find_profile(tmp_path / "p.json", "auto").choices)
    assert choices.keys() == stored["choices"].keys() and choices[KEY] == Choice("portable", (("block", 128),))


@pytest.mark.parametrize(("name", "value"), [("card", "NVIDIA A100"), ("jax", "0.1"), ("version", 2)])
def test_a_profile_of_another_card_or_version_is_set_aside_and_never_lost(caplog, name, value):
    update_profile("auto", {KEY: {"route": "hopper", "tiles": {}}})
    path = profile_path("auto")
    path.write_text(foreign := json.dumps(json.loads(path.read_text()) | {name: value}))
    assert find_profile("auto", "auto") == find_profile(path, "hopper") == NO_PROFILE
    assert caplog.text.count(f"is set aside, since its {name} is {value!r}") == 1
    update_profile("auto", {})
    assert find_profile("auto", "auto").choices == ()
    assert path.with_suffix(".old1.json").read_text() == foreign


@pytest.mark.parametrize("path", sorted(profiles._SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_a_shipped_profile_holds_for_its_card_until_the_user_calibrates(path, monkeypatch):
    stored = json.loads(path.read_text())
    monkeypatch.setattr(profiles, "_machine", lambda: {name: stored[name] for name in ("card", "jax")})
    monkeypatch.setattr(profiles, "_file_name", lambda: path.name)
    assert dict(find_profile("auto", "auto").choices).keys() == stored["choices"].keys()
    assert find_profile("none", "auto") == NO_PROFILE
    update_profile("auto", {KEY: {"route": "hopper", "tiles": {"stages": 4}}})
    assert dict(find_profile("auto", "auto").choices).keys() == stored["choices"].keys() | {KEY}
    assert json.loads(path.read_text()) == stored


def test_bad_input_is_refused_by_name_before_any_timing(tmp_path, capsys):
    (notes := tmp_path / "notes.json").write_text("[1]")
    update_profile(bad := tmp_path / "bad.json", {KEY: {"route": "hopper", "tiles": {"block": 7}}})
    for line, cause in {
        "experiment=calibrate route=reference": "nothing to calibrate",
        "experiment=calibrate profile=none": "writes a profile",
        "experiment=calibrate calibrate.operations=moe": "choose from attention, gdn, matmul",
        "experiment=calibrate calibrate.operations=matmul": "matmul packed weights",
        f"experiment=calibrate profile={notes}": "is not a device profile",
        f"experiment=calibrate profile={notes}/p.json": "cannot write the profile",
        f"experiment=gdn profile={tmp_path}/missing.json": "cannot read the profile",
        f"experiment=gdn profile={bad}": "a block of 7 tokens",
    }.items():
        assert cli.main([*line.split(), f"out={tmp_path}"]) != 0
        assert cause in capsys.readouterr().err
    assert notes.read_text() == "[1]"
