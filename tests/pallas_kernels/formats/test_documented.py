import re
from pathlib import Path


def test_the_manuals_codec_runs_in_the_engine():
    page = Path(__file__).parents[3] / "docs" / "formats.md"
    [code] = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["engine"].cache_name == "k8v2"
    assert names["k8v2"].bytes_per_token(64) == 66 + 18
    assert len(names["answer"].ids) == 4
