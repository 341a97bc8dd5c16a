"""Formats with codecs per layer or a calibration, by name and in a file."""

import pytest

from pallas_kernels.errors import InputError
from pallas_kernels.formats import FORMATS, calibrated, get_format, with_layers

ROT4, INT8 = FORMATS["rot4"], FORMATS["int8"]
FILE = (
    "version: 1\nformat: rot4\n\nlayers:\n  0: int8\n  2-3: int8+same # é\nrecent: 8\ncalibration: {diagonal: true}\n"
)


def test_each_layer_gets_its_codecs_and_the_others_stay_the_plain_format():
    mixed = with_layers("rot4", {0: "INT8", "2-3": "int8+same", -1: FORMATS["bf16"].key})
    layers = mixed.by_layer(6, range(6))
    assert (layers[0], layers[1], layers[4]) == (INT8, ROT4, ROT4)
    assert layers[2] == layers[3] and (layers[2].key, layers[2].value) == (INT8.key, ROT4.value)
    assert layers[5].key == layers[5].value == FORMATS["bf16"].key
    assert with_layers("rot4", {0: "int8"}).name == "rot4[0:int8]"
    assert mixed.name != with_layers("rot4", {1: "INT8", "2-3": "int8+same", -1: FORMATS["bf16"].key}).name


def test_16_bit_tokens_are_kept_in_the_layers_that_quantize():
    for format in with_layers("rot4_cal", {0: "bf16", 1: "int8"}), with_layers("bf16", {"1-2": "rot4"}).keeping(4, 32):
        assert [(one.sink, one.recent) for one in format.by_layer(3, range(3)).values()] == [(0, 0), (4, 32), (4, 32)]


def test_rot4_cal_has_the_bytes_of_rot4_and_lends_its_calibration_to_a_pair():
    format, pair = get_format("rot4_cal"), get_format("int8+rot4_cal")
    assert all(format.bytes_per_token(dim) <= FORMATS["rk4v4"].bytes_per_token(dim) for dim in (64, 128, 256))
    assert (pair.key, pair.sink, pair.recent, pair.calibration) == (INT8.key, 4, 32, format.calibration)
    assert (calibrated("rot4").name, calibrated(format, tokens=512).name) == ("rot4+cal", "rot4_cal(tokens=512)")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({4: "int8"}, "no attention in layer 4 .*; choose from 1, 3"),
        ({0: "int8"}, "no attention in layer 0"),
        ({-5: "int8"}, "no attention in layer -5"),
        ({3: "int8", -1: "fp8"}, "layer 3 cannot be both int8 and fp8"),
        ({"3-1": "int8"}, "no layers '3-1'"),
        ({"first": "int8"}, "no layers 'first'"),
        ({1: "int7"}, "unknown cache format 'int7'; choose from f32"),
        ({1: None}, "unknown cache format 'None'"),
        ({1: "rot4_cal"}, "belong to the whole format"),
        ("1:int8", "give a mapping"),
    ],
)
def test_bad_layers_are_refused(layers, message):
    with pytest.raises(InputError, match=message):
        with_layers("rot4", layers).by_layer(4, [1, 3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "mine.YML").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    wanted = with_layers(calibrated("rot4", diagonal=True), {0: "int8", "2-3": "int8+same"}).keeping(recent=8)
    assert get_format(path) == get_format(str(path)) == wanted


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "has version 2, and this decodelab reads 1"),
        ("version: 1", "", "not a cache format"),
        ("format: rot4", "", "names no `format`"),
        ("format: rot4", "format: mine.yaml", "cannot be another file"),
        ("format: rot4", "format: [", "is not YAML"),
        ("recent: 8", "resent: 8", "unknown key 'resent'"),
        ("recent: 8", "recent: few", "give a whole number"),
        ("diagonal: true", "tokens: 3", "mine.yaml: calibration.tokens cannot be 3"),
        ("diagonal", "round", "unknown key calibration.round"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    (path := tmp_path / "mine.yaml").write_text(FILE.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        get_format(path)
