"""The `decodelab` command."""

import argparse
import inspect
import sys
import textwrap
from collections.abc import Sequence

from experiments.jobs import plan
from experiments.overrides import groups, keys
from experiments.runner import EXPERIMENTS, run_jobs
from pallas_kernels.errors import InputError

_EXAMPLES = """\
  decodelab
  decodelab cache=rot4 data.path=book.txt data.windows=8 out=runs/book
  decodelab experiment=perplexity model.source=HuggingFaceTB/SmolLM2-360M-Instruct cache.key=int8 cache.value=rot4
  decodelab experiment=generate cache=rk8v4 chat=true prompt="Why is the sky blue?"
  decodelab experiment=attention model=llama31_8b cache=all lengths=mixed
  decodelab -m experiment=decode model=qwen3_8b cache=bf16,rot4 cache.page_size=16,64 context=32768
  decodelab -m experiment=speculation spec=none,ngram spec.draft_len=1,3,7 prompts=mine.jsonl
  decodelab experiment=capacity model=llama31_8b cache=all memory=24GiB context=32768"""


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 if every job succeeded, 1 if one failed, and 2 if the command was refused."""
    parser = argparse.ArgumentParser(
        prog="decodelab",
        description="Measure the quality, size and speed of KV cache formats. Rows are added to OUT/results.csv.",
        epilog=_guide(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        exit_on_error=False,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of key=a,b")
    parser.add_argument("--dry-run", action="store_true", help="print each job's resolved config, and run nothing")
    try:
        args, unknown = parser.parse_known_intermixed_args(argv)
        if unknown:
            raise InputError(f"unknown option {unknown[0]!r}; choose from -m, --dry-run, --help, or write key=value")
        jobs = plan(args.overrides, args.multirun)
        if args.dry_run:
            print("---\n".join(job.yaml for job in jobs), end="")
            return 0
        return 0 if run_jobs(jobs, args.multirun) else 1
    except (InputError, OSError, argparse.ArgumentError) as error:
        print("decodelab:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("decodelab: interrupted; the rows of finished jobs are in results.csv", file=sys.stderr)
        return 130


def _guide() -> str:
    def entry(name: str, text: str) -> str:
        return textwrap.fill(text, 110, initial_indent=f"  {name:12}", subsequent_indent=" " * 14)

    experiments = [entry(name, inspect.getdoc(run) or "") for name, run in EXPERIMENTS.items()]
    options = [entry(group, ", ".join(names)) for group, names in groups().items() if group != "experiment"]
    return "\n\n".join(
        [
            "\n".join(["experiment=NAME (the first is the default):", *experiments]),
            "\n".join(["groups:", *options]),
            "\n".join(["keys (--dry-run shows their values):", entry("", ", ".join(keys()))]),
            f"examples:\n{_EXAMPLES}",
        ]
    )
