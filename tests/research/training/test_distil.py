"""tests/golden/trained_*_v1 stand for the drafters that users hold. Never write them again."""

import numpy as np
import pytest

from models import load_model
from models.drafters.load import load_drafter
from pallas_kernels.errors import InputError
from research.text import Text
from research.training import Continuations, Recipe, distil
from tests.grids import some
from tests.models.plain_drafting import drafted
from tests.research.engine.speculation.helpers import GOLDEN

pytestmark = pytest.mark.usefixtures("quick_compiles")

TARGET = GOLDEN / "trained_v1"


def test_prompts_are_distinct_stretches_of_the_text_and_none_overlaps_a_held_out_one():
    plan = Continuations(prompts=9, held_out=2, window=4, new_tokens=2)
    prompts = plan.cut(np.arange(20), seed=0)
    assert (np.diff(prompts) == 1).all()
    assert (prompts[:2, 0].tolist(), sorted(prompts[2:, 0])) == ([0, 4], list(range(8, 17)))
    with pytest.raises(InputError, match="19 tokens, too few"):
        plan.cut(np.arange(19), seed=0)


@pytest.mark.parametrize("kind", ["mtp", "dflash2"])
def test_a_drafter_of_version_1_opens(kind, golden):
    folder, ids, logits = golden(f"trained_{kind}_v1")
    model = load_model(TARGET, "float32")
    drafter = load_drafter(kind, folder, model.name, model.config, "float32")
    assert drafter.weights_origin == "trained"
    np.testing.assert_allclose(drafted(model.decoder, drafter, ids[:, :-1], ids[:, -1], 2)[1], logits, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "loss"), some([("mtp", 5.22984), ("dflash2", 6.10048)], ("dflash2", 6.10048)))
def test_a_drafter_of_version_1_resumes_to_the_loss_of_the_run_that_wrote_it(kind, loss, golden):
    """It stopped after two steps of four."""
    folder, generated = golden(f"trained_{kind}_v1")[0], []
    text = Text("fox", "The quick brown fox jumps over the lazy dog. " * 4)
    end, _ = distil(
        *(kind, TARGET, text, folder, Recipe(4, 0.02), Continuations(4, 2, 6, 6)),
        **{"batch": 2, "save_every": 2, "draft_len": 2, "dtype": "float32", "route": "reference"},
        report_generated=generated.append,
    )
    assert (end.resumed_step, end.step, generated) == (2, 4, [])
    assert end.held_out_loss == pytest.approx(loss, abs=1e-4)
