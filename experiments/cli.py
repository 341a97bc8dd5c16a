"""The `decodelab` command."""

import argparse
import contextlib
import inspect
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from experiments.choose import run_choose
from experiments.jobs import plan
from experiments.launchers import EXTRAS
from experiments.overrides import groups, keys
from experiments.process import environment
from experiments.runner import EXPERIMENTS
from experiments.single import run_single
from experiments.studies import asks_for_study, plan_study, read_study
from experiments.sweep import run_sweep
from pallas_kernels.errors import InputError
from research import results

_EXAMPLES = """\
  decodelab
  decodelab cache=rot4 data.path=book.txt data.windows=8 out=runs/book
  decodelab experiment=perplexity model.source=HuggingFaceTB/SmolLM2-360M-Instruct cache.key=int8 cache.value=rot4
  decodelab experiment=generate cache=rk8v4 chat=true prompt="Why is the sky blue?"
  decodelab experiment=attention model=llama31_8b cache=all lengths=mixed
  decodelab -m experiment=decode model=qwen3_8b cache=bf16,rot4 cache.page_size=16,64 context=32768
  decodelab -m experiment=speculation spec=none,ngram spec.draft_len=1,3,7 prompts=mine.jsonl
  decodelab experiment=capacity model=llama31_8b cache=all memory=24GiB context=32768
  decodelab -m experiment=prefill context=1024,8192 sweep.timeout=600 out=runs/night
  decodelab --report runs/night
  decodelab study=ablation hydra/launcher=submitit_slurm hydra.launcher.gpus_per_node=1
  decodelab study=choose context=8192 batch=16 memory=8GiB study.max_kl=0.01
  decodelab experiment=decode trace=true
  decodelab --config-dir my_conf --help"""


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 if every job succeeded, 1 if one failed, and 2 if the command was refused."""
    parser = _parser()
    try:
        args, unknown = parser.parse_known_intermixed_args(argv)
        if unknown:
            options = "-m, --dry-run, --report, --config-dir, --help"
            raise InputError(f"unknown option {unknown[0]!r}; choose from {options}, or write key=value")
        folders = [Path(folder).expanduser() for folder in args.config_dir]
        if args.help:
            print(parser.format_help(), _guide(folders), sep="\n")
            parser.exit()
        if args.report is not None:
            if args.overrides or args.multirun or args.dry_run:
                raise InputError("--report runs nothing; give it only the folder of an earlier run")
            print(f"Wrote {results.write_report(args.report)}")
            return 0
        studying = asks_for_study(args.overrides)
        # A plug-in that makes an array as it is imported starts JAX, which would take the memory that the jobs need.
        sparing = environment("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        with sparing if args.multirun or studying else contextlib.nullcontext():
            study = plan_study(args.overrides, folders) if studying else None
            jobs = study.jobs if study else plan(args.overrides, args.multirun, folders)
        if args.dry_run:
            print("---\n".join(job.yaml for job in jobs), end="")
            return 0
        if study and study.name == "choose":
            return 0 if run_choose(study) else 1
        return 0 if (run_sweep if args.multirun or study else run_single)(jobs) else 1
    except (InputError, OSError, argparse.ArgumentError) as error:
        print("decodelab:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("decodelab: interrupted; the rows of finished jobs are in results.csv", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="decodelab",
        description="Measure the quality, size and speed of KV cache formats. Rows are added to OUT/results.csv.",
        add_help=False,
        exit_on_error=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    add("-h", "--help", action="store_true", help="show this, with the choices of each --config-dir")
    add("-m", "--multirun", action="store_true", help="run every combination of key=a,b that has not finished yet")
    add("--dry-run", action="store_true", help="print each job's resolved config, and run nothing")
    add("--report", metavar="FOLDER", help="write a page of tables and plots from a run's results")
    add("-cd", "--config-dir", metavar="FOLDER", action="append", default=[], help="add your own GROUP/NAME.yaml files")
    return parser


def _guide(folders: Sequence[Path]) -> str:
    def entry(name: str, text: str) -> str:
        return textwrap.fill(text, 110, initial_indent=f"  {name:14} ", subsequent_indent=" " * 17)

    choices = groups(folders)
    experiments = [entry(name, inspect.getdoc(run) or "") for name, run in EXPERIMENTS.items()]
    experiments += [entry(name, "Your own.") for name in choices["experiment"] if name not in EXPERIMENTS]
    studies = [entry(name, read_study(name, folders)[0]) for name in choices.pop("study")]
    options = [entry(group, ", ".join(names)) for group, names in choices.items() if group != "experiment"]
    options.append(entry("hydra/launcher", f"{', '.join(EXTRAS)}; for -m, with hydra.launcher.KEY=VALUE"))
    return "\n\n".join(
        [
            "\n".join(["experiment=NAME (the first is the default):", *experiments]),
            "\n".join(["study=NAME (with study.size=small, study.parts=A,B):", *studies]),
            "\n".join(["groups:", *options]),
            "\n".join(["keys (--dry-run shows their values):", entry("", ", ".join(keys()))]),
            f"examples:\n{_EXAMPLES}",
        ]
    )
