import re
from pathlib import Path


def test_the_manuals_drafter_is_right_wherever_the_answer_repeats(quick_compiles):
    page = Path(__file__).parents[4] / "docs" / "speculation.md"
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)[-1], names)
    answer, given = names["answer"], 1
    ids = answer.prompt_ids + answer.ids
    for round in answer.rounds:
        first = len(answer.prompt_ids) + given
        repeats = [ids[place] == ids[place - 2] for place in range(first, first + round.drafted)]
        assert round.accepted == [*repeats, False].index(False)
        given += round.accepted + 1
    assert (given, any(round.accepted for round in answer.rounds)) == (24, True)
