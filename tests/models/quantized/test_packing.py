"""Quantizing while loading."""

import gc
import itertools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models import PRESETS, load_config, load_model
from models.drafters.load import empty_drafter, load_drafter
from models.quantized.packing import Packing
from models.trained import empty_decoder, is_packed, weights_of, with_weights
from pallas_kernels.errors import InputError
from pallas_kernels.matmul import WEIGHT_FORMATS, PackedWeight
from tests.grids import some
from tests.models.logits import logits_of
from tests.models.quantized.helpers import GOLDEN, bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

CASES = ("llama_tied", "granitemoe", "qwen3_next", "qwen3_5_moe_wrapped", "glm4_moe_lite_stacked", "trained_v1")


def as_floats(module):
    """Its weights as an unquantized module holds them."""
    floats = {name: w.dequantize("float32") if is_packed(w) else w for name, w in weights_of(module).items()}
    for gates in [name for name in floats if ".gates." in name]:
        inputs = gates.replace("gates", "inputs")
        floats[inputs] = np.concatenate([floats[inputs], floats.pop(gates)])
    return floats


def assert_quantized_from(packed, plain, format):
    floats = jax.device_get(weights_of(plain))
    for name, weight in weights_of(packed).items():
        rows = len(weight)
        expected = floats[name.replace("gates", "inputs")][-rows:] if ".gates." in name else floats[name][:rows]
        expected = PackedWeight.quantize(expected, WEIGHT_FORMATS[format]) if is_packed(weight) else expected
        jax.tree.map(np.testing.assert_array_equal, weight, expected)


@pytest.mark.parametrize(("case", "format"), some(itertools.product(CASES, WEIGHT_FORMATS), (next(iter(CASES)), "q5")))
def test_a_checkpoint_is_rounded_once_and_computes_as_its_dequantized_weights(case, format):
    """No width of these checkpoints is a whole number of groups."""
    packed, plain = (load_model(GOLDEN / case, "float32", weights=weights).decoder for weights in (format, "none"))
    assert_quantized_from(packed, plain, format)
    ids = load_file(GOLDEN / case / "expected.safetensors")["ids"].ravel()[:12]
    expected = logits_of(with_weights(plain, as_floats(packed)), ids)
    np.testing.assert_allclose(logits_of(packed, ids), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("preset", some([("tiny",), ("tiny_moe",), ("tiny_hybrid",), ("tiny_mla",)]))
def test_random_weights_are_the_seeds_own_and_only_one_matrix_of_floats_exists_at_a_time(preset, monkeypatch):
    quantize, alive = PackedWeight.quantize, []

    def matrices():
        return sum(x.size for x in jax.live_arrays() if x.dtype == "float32" and x.ndim > 1)

    def watched(weight, format):
        alive.append((matrices() - before, weight.size))
        return quantize(weight, format)

    gc.collect()
    before = matrices()
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "quantize", watched)
        packed = load_model(preset, "float32", seed=3, weights="q8").decoder
    kept = sum(w.size for w in weights_of(packed).values() if not is_packed(w))
    copies = 2 if preset == "tiny_hybrid" else 1  # A GDN's inputs are drawn together with its gates.
    assert len(alive) == len(Packing.of(packed).names)
    assert all(size <= values <= kept + copies * size for values, size in alive)
    assert_quantized_from(packed, load_model(preset, "float32", seed=3).decoder, "q8")


@pytest.mark.parametrize(
    ("preset", "plain"),
    [
        ("tiny_hybrid", {"embedding.embedding", "gates.weight", "mixer.conv"}),
        ("tiny_mla", {"embedding.embedding", "router.weight", "mixer.key_up", "mixer.value_up"}),
    ],
)
def test_every_matrix_is_packed_but_those_that_the_manual_lists(preset, plain):
    weights = weights_of(empty_decoder(PRESETS[preset].config, "bfloat16", WEIGHT_FORMATS["q4"]))
    assert {".".join(name.split(".")[-2:]) for name, w in weights.items() if w.ndim > 1 and not is_packed(w)} == plain


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    some(
        [
            ("mtp", "drafters/mtp_dense", "qwen3_5_text"),
            ("mtp", "drafters/mtp_glm", "glm4_moe_lite"),
            ("dflash2", "drafters/dflash2", "qwen3_moe"),
        ]
    ),
)
def test_a_drafter_takes_its_targets_format_but_q4_beside_ternary(kind, source, target):
    arguments = kind, GOLDEN / source, target, load_config(GOLDEN / target), "float32"
    q4, ternary = (load_drafter(*arguments, packing=Packing(WEIGHT_FORMATS[name])) for name in ("q4", "ternary"))
    assert_quantized_from(q4, load_drafter(*arguments), "q4")
    assert bits(ternary) == bits(q4)
    assert Packing.of(empty_drafter(*arguments, Packing(WEIGHT_FORMATS["q5"]))).format.name == "q5"


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e6])
def test_a_value_that_no_scale_can_hold_is_refused_by_its_tensor(golden, value):
    path, name = golden("llama_tied")[0] / "model.safetensors", "model.embed_tokens.weight"
    stored = load_file(path)
    stored[name][3, 5] = value
    save_file(stored, path)
    with pytest.raises(InputError, match=f"{name} cannot be quantized"):
        load_model(path.parent, "float32", weights="q4")


@pytest.mark.parametrize("weights", ["q3", "Q4", "", 4, ["q4"]])
def test_an_unknown_format_lists_the_choices(weights):
    with pytest.raises(InputError, match=r"unknown weights .*; choose from none, q8, q5, q4, ternary"):
        load_model("tiny", weights=weights)
