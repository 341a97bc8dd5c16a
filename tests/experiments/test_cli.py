import shlex

import pytest
from safetensors.numpy import load_file, save_file

from experiments.cli import main
from experiments.jobs import plan
from experiments.overrides import CONF
from experiments.runner import EXPERIMENTS
from experiments.studies import asks_for_study, plan_study
from pallas_kernels.formats import FORMATS
from pallas_kernels.formats.file import FormatFile
from tests.own_codec import save_two_bit
from tests.own_kernel import save_kernels


@pytest.fixture
def bad_files(tmp_path, write_checkpoint):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(256 * 2**20 + 1)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "results.csv").write_text("a,b\n1,2\n")
    write_checkpoint(tmp_path / "mamba", model_type="mamba")
    weights = write_checkpoint(tmp_path / "holed") / "model.safetensors"
    save_file({name: x for name, x in load_file(weights).items() if name != "model.norm.weight"}, weights)


@pytest.mark.parametrize(
    ("arguments", "cause", "choices"),
    [
        ("cache=int3", "'int3'", "rk8v4"),
        ("-m cache=bf16,int3", "'int3'", "rk8v4"),
        ("cache.key=int3", "'int3'", "rk8v4"),
        ("model=gpt", "'gpt'", "qwen3_8b"),
        ("model.source=mamba", "'mamba'", "llama"),
        ("model.source=holed", "model.norm.weight", ""),
        ("model.source=./absent", "absent", "hub id"),
        ("model.dtype=int8", "'int8'", "bfloat16"),
        ("experiment=fly", "'fly'", "perplexity"),
        ("route=fast", "'fast'", "reference"),
        ("cache.pagesize=16", "'cache.pagesize'", "cache.page_size"),
        ("+colour=red", "'colour'", "experiment"),
        ("cache.page_size=24", "24", "16, 32, 64"),
        ("cache.page_size=big", "cache.page_size", "Integer"),
        ("kernel.block=7", "7", "64, 128"),
        ("cache=bf16,rot4", "is a sweep", "-m"),
        ("trace=true", "one decode step", "experiment=decode"),
        ("args.size=3", "takes no args", "your own"),
        ("--report theirs", "runs nothing", "only the folder"),
        ("--config-dir theirs", "has no configs", "GROUP/NAME.yaml"),
        ("rot4", "'rot4'", "key=value"),
        ("--sweep", "'--sweep'", "-m"),
        ("lengths=[1,", "cannot parse", "key=[a,b]"),
        ("lengths=[0]", "[0]", "mixed"),
        ("data.windows=0", "data.windows", "at least 1"),
        ("data.windows=most", "'most'", "or all"),
        ("experiment=train data.windows=all", "holds out", "a number"),
        ("data.window=9000", "9000", "8192"),
        ("data.path=absent.txt", "absent.txt", "plain text"),
        ("data.path=short.txt", "10 tokens", "shorter window"),
        ("data.path=latin.txt", "not UTF-8", "save it as UTF-8"),
        ("data.path=huge.txt", "268,435,457 bytes", "256 MiB"),
        (f"experiment=decode batch={10**12}", "sequences", "65,536"),
        (f"experiment=decode context={10**15}", "bytes", "largest context that fits"),
        ("out=short.txt/runs", "short.txt", "folder"),
        ("out=theirs", "not a results file", "another folder"),
        (f"experiment=generate max_tokens=64 prompt={'x' * 65}", "pool holds 64", "max_tokens"),
        (f"experiment=attention seed={2**63}", "seed", "below"),
        ("experiment=attention model=tiny_mla attention.head_dim=64", "attention.head_dim", "more than 128"),
        ("memory=24", "'24'", "24GiB"),
        ("experiment=decode model=llama31_8b context=131072 memory=24GiB", "bytes", "largest context that fits is 0"),
        ("experiment=capacity model=qwen3_14b memory=24GiB", "memory=24GiB", "of weights"),
        ("experiment=capacity data.path=short.txt", "short.txt", "one length on each line"),
        ("experiment=prefill context=9000", "9000", "8192"),
        ("experiment=concurrency lengths=2x64", "lengths", "batch"),
        ("experiment=attention attention.heads=5", "5 query heads", "multiple"),
        ("experiment=attention attention.replay=absent", "absent", ""),
        ("experiment=attention attention.capture=holed/model.safetensors", "not a capture", ""),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(decodelab, bad_files, arguments, cause, choices):
    run = decodelab(*arguments.split())
    [line] = run.stderr.splitlines()
    assert cause in line
    assert choices in line
    assert (run.status, run.stdout, run.out.exists()) == (2, "", False)


def test_help_names_the_choices(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    printed = capsys.readouterr().out
    assert [name for name in [*EXPERIMENTS, *FORMATS, "llama31_8b", "data.path"] if name not in printed] == []


def test_the_commands_in_the_help_and_the_docs_are_valid(capsys, tmp_path, monkeypatch):
    save_two_bit(tmp_path, monkeypatch)
    save_kernels(tmp_path, monkeypatch)
    (searched := tmp_path / "runs" / "search").mkdir(parents=True)
    (searched / "searched.yaml").write_text(FormatFile("rot4", {0: "int8"}).text())
    with pytest.raises(SystemExit):
        main(["--help"])
    pages = [page.read_text(encoding="utf-8") for page in (CONF.parent / "README.md", *CONF.parent.glob("docs/*.md"))]
    lines = "\n".join([capsys.readouterr().out, *pages]).replace("\\\n", " ").splitlines()
    commands = [line.strip().removeprefix("uv run ") for line in lines]
    examples = [
        shlex.split(line, comments=True)[1:]
        for line in commands
        if line.startswith("decodelab ") and "=" in line and "--config-dir" not in line  # test_own.py runs those
    ]
    assert len(examples) > 10
    for words in examples:
        overrides = [word for word in words if not word.startswith("-")]
        for job in plan_study(overrides).jobs if asks_for_study(overrides) else plan(overrides, "-m" in words):
            job.config.check()
