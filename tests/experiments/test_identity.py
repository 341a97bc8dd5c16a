import os
import sys

import pytest

from experiments import identity
from experiments.identity import Snapshot
from experiments.jobs import plan
from experiments.sources import our_sources, plugin_sources
from experiments.survey import Machine
from tests.own_codec import save_two_bit


@pytest.fixture
def identify(tmp_path, monkeypatch):
    save_two_bit(tmp_path, monkeypatch)

    def run(*arguments, device="cpu"):
        [job] = plan(["experiment=decode", "model=tiny", *arguments])
        return Snapshot(Machine(device, str(tmp_path / "card.json")), tmp_path / "out").identify(job)

    return run


def test_an_edited_codec_is_another_job_with_the_same_baseline(identify, tmp_path):
    before, plain = identify("cache._target_=two_bit.TwoBit"), identify()
    with (tmp_path / "two_bit.py").open("a") as file:
        file.write("# edited\n")
    after = identify("cache._target_=two_bit.TwoBit")
    assert (after.id == before.id, after.baseline, identify()) == (False, plain.baseline, plain)


def test_the_device_its_profile_and_the_checkpoint_count(identify, tmp_path, write_checkpoint):
    weights = write_checkpoint(tmp_path / "start") / "model.safetensors"
    found = [identify("model.source=start"), identify("model.source=start", device="H100")]
    (tmp_path / "card.json").write_text("{}")
    found.append(identify("model.source=start"))
    os.utime(weights, (1, 1))
    found.append(identify("model.source=start"))
    assert len({each.id for each in found}) == 4
    assert found[2].baseline != found[3].baseline


@pytest.mark.exhaustive
def test_what_a_job_writes_and_how_it_is_run_do_not_count(identify, tmp_path):
    quantize = "experiment=quantize", "weights=q4", "weights.folder=q4", "profile=none"
    before = [identify("experiment=calibrate"), identify(*quantize)]
    (tmp_path / "card.json").write_text("{}")
    for name in ("q4", "tiny", "bf16"):
        (tmp_path / name).mkdir()
    assert [identify("experiment=calibrate", "sweep.isolate=false"), identify(*quantize)] == before


def test_a_model_on_the_hub_goes_by_its_revision(identify, tmp_path, monkeypatch):
    found = []
    for revision in ("aaa", "bbb"):
        (config := tmp_path / revision / "config.json").parent.mkdir()
        config.touch()
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, config=config: config)
        identity._revision.cache_clear()
        found.append(identify("model.source=someone/model").inputs)
    assert found == [{"model.source": "aaa"}, {"model.source": "bbb"}]


def test_a_plugins_source_is_its_package_and_the_users_modules_that_it_imports(tmp_path, monkeypatch):
    files = {
        "mine/kernel.py": "import json, numpy, research\nfrom . import tiles\ndef late():\n    import shared.maths",
        "mine/tiles.py": "import mine.kernel, absent",
        "shared/__init__.py": "from last import x",
        "last.py": "not Python",
        "unused.py": "",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    assert set(plugin_sources("mine.kernel.attend")) == set(files) - {"unused.py"}
    assert "mine" not in sys.modules
    assert {"pallas_kernels/formats/builtin.py", "experiments/decode.py"} <= set(our_sources())
