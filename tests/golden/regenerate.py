"""Writes the files beside this one with transformers, which the tests then do not need.

    python tests/golden/regenerate.py                          # tiny random checkpoints and their logits
    python tests/golden/regenerate.py --smollm2 wiki.test.raw  # the real SmolLM2 models' ids and perplexity

Needs torch and transformers. Every figure comes from uncached float32 passes over whole sequences.
"""

import argparse
import hashlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
VERSIONS = {"transformers": transformers.__version__, "torch": str(torch.__version__)}

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
CASES = {
    "llama_tied": {"model_type": "llama", "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama3_sharded": {"model_type": "llama", "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    "qwen2_yarn": {"model_type": "qwen2", "rope_parameters": YARN},
    "qwen3_sliding": {
        "model_type": "qwen3",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "use_sliding_window": True,
        "sliding_window": 11,
        "max_window_layers": 1,
    },
}

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Explain in two sentences why the sky is blue."]
NEW_TOKENS, WINDOW, WINDOWS = 32, 1024, 4


def write_tiny(name, fields):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPE, **fields))
    for parameter_name, parameter in model.named_parameters():  # Ones and zeros would hide a misplaced norm or bias.
        parameter.normal_(mean=1.0 if "norm" in parameter_name else 0.0, std=0.2)
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder, max_shard_size="24KB" if "sharded" in name else "1GB")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = torch.randint(SHAPE["vocab_size"], (53,), dtype=torch.int32)
    logits = model(ids[None], use_cache=False).logits[0]
    save_file({"ids": ids, "logits": logits}, folder / "expected.safetensors", VERSIONS)


def greedy(model, ids):
    new = []
    while len(new) < NEW_TOKENS and model.generation_config.eos_token_id not in new:
        new.append(int(model(torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax()))
    return new


def score_real(source, text):
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        chat = prompt is PROMPTS[-1]
        turn = [{"role": "user", "content": prompt}]
        ids = (tokenizer.apply_chat_template(turn, add_generation_prompt=True) if chat else tokenizer(prompt)).input_ids
        answers.append({"prompt": prompt, "chat": chat, "prompt_ids": ids, "ids": greedy(model, ids)})
    ids = tokenizer(text, add_special_tokens=False).input_ids
    windows = torch.tensor(ids[: WINDOW * WINDOWS]).view(WINDOWS, 1, WINDOW)
    losses = torch.stack([model(window, labels=window, use_cache=False).loss for window in windows])
    return {"answers": answers, "perplexity": float(losses.double().mean().exp())}


def write_real(path):
    text = path.read_text(encoding="utf-8")
    about = {"text_sha256": hashlib.sha256(text.encode()).hexdigest(), "window": WINDOW, "windows": WINDOWS}
    sources = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
    scores = {"new_tokens": NEW_TOKENS, "models": {source: score_real(source, text) for source in sources}}
    (HERE / "smollm2.json").write_text(json.dumps(VERSIONS | about | scores) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--smollm2", type=Path, metavar="TEXT", help="WikiText-2's wiki.test.raw")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.smollm2:
        write_real(arguments.smollm2)
    else:
        for name, fields in CASES.items():
            write_tiny(name, fields)
