"""Fixtures that several folders of tests share. None needs the network."""

import contextlib
import gc
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import models  # noqa: F401  (before a test imports Flax)
from tests.signs import checked_signs

# The interpreter's warpgroups wait for each other on XLA's CPU threads, and a small machine has too few.
os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 6)))

# On a GPU, XLA would spend minutes on timing variants of the programs that build a test's inputs.
# On a CPU, these programs are too small to gain from being compiled in pieces.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false --xla_cpu_parallel_codegen_split_count=1",
)

os.environ["XDG_DATA_HOME"] = os.devnull  # No test finds the user's device profile.

GOLDEN = Path(__file__).parent / "golden"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def _write_checkpoint(folder, *, seed=0, **fields):
    """A random two-layer Llama with heads of 64, so that every cache format serves it.

    Its tokenizer has one token per byte, then <s> (256), which starts each prompt, and </s> (257), which ends answers.
    `fields` replace those of config.json after the weights are made.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocab, hidden, width, layers = 258, 128, 96, 2
    config = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    }
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (64, hidden),
        "self_attn.v_proj": (64, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {f"{name}.weight": rng.normal(len(s) == 1, 0.12, s).astype(np.float32) for name, s in shapes.items()}
    save_file(tensors, folder / "model.safetensors")

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.save(str(folder / "tokenizer.json"))

    for name, content in {
        "config.json": config | fields,
        "generation_config.json": {"eos_token_id": 257},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="session")
def write_checkpoint():
    """`write_checkpoint(folder, seed=0, **config_fields)` writes a tiny checkpoint and returns its folder."""
    return _write_checkpoint


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The folder of a tiny checkpoint with a tokenizer and a chat template. Shared, so do not change it."""
    return _write_checkpoint(tmp_path_factory.mktemp("checkpoints") / "tiny-llama")


@pytest.fixture(scope="session")
def tiny_engine(tiny_checkpoint):
    """The tiny checkpoint in float32, with an unquantized cache on the reference route. Vary it with `replace`."""
    from research import Engine

    return Engine.load(tiny_checkpoint, cache="f32", page_size=16, dtype="float32", route="reference", max_tokens=512)


@pytest.fixture
def golden(tmp_path):
    """`golden(case)` copies a checkpoint that transformers wrote, and returns its folder, some ids and their logits."""

    def copy(case):
        folder = shutil.copytree(GOLDEN / case, tmp_path / case)
        expected = load_file(folder / "expected.safetensors")
        return folder, expected["ids"], expected["logits"]

    return copy


@pytest.fixture(scope="session")
def edit_json():
    """`edit_json(path, remove=(), **fields)` changes a JSON file's top level."""

    def edit(path, remove=(), **fields):
        kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in remove}
        path.write_text(json.dumps(kept | fields))

    return edit


@pytest.fixture(autouse=True)
def signs(request):
    with checked_signs() if request.node.get_closest_marker("lowering") else contextlib.nullcontext():
        yield


@pytest.fixture
def quick_compiles():
    """Turns off most of XLA's optimizations, for a test that compiles much and runs little."""


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """Many tests compile the same small programs.

    All workers share one folder, and so do the processes that tests start.
    """
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    for name, value in {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


def pytest_collection_modifyitems(items):
    """Each change between the two kinds of compilation empties JAX's caches, so the tests of a kind go together."""
    items.sort(key=lambda item: "quick_compiles" in item.fixturenames)


def pytest_collection_finish():
    """The command collects garbage after each job, which would walk every module and every test each time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # Tracing makes many objects that live on.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The two kinds of program round differently, and JAX's caches do not tell them apart, so none may be left over."""
    flag, quick = "jax_disable_most_optimizations", "quick_compiles" in item.fixturenames
    if jax.config.read(flag) != quick:
        jax.config.update(flag, quick)
        jax.clear_caches()


def pytest_runtest_makereport(call):
    """Each compiled kernel takes memory mappings, and XLA fails or aborts at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if call.when == "call" and call.duration > 0.5 and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()
