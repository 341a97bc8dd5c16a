"""Writes the files beside this one with transformers, which the tests then do not need.

    python tests/golden/regenerate.py                          # tiny random checkpoints and their logits
    python tests/golden/regenerate.py qwen3_next               # one of them
    python tests/golden/regenerate.py --smollm2 wiki.test.raw  # the real SmolLM2 models' ids and perplexity
    python tests/golden/regenerate.py --granite wiki.test.raw  # the same for the real granite

Needs torch and transformers. Every figure comes from uncached float32 passes over whole sequences.
"""

import argparse
import copy
import hashlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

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
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 20}
HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"],
}
MROPE = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
MLA = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 20,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
}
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
    "qwen3_moe": EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.15,
        "logits_scaling": 0.7,
    },
    "qwen3_next": HYBRID | SHARED | {"model_type": "qwen3_next", "decoder_sparse_step": 2, "attention_bias": True},
    "qwen3_5_text": HYBRID | {"model_type": "qwen3_5_text", "rope_parameters": YARN, "linear_conv_kernel_dim": 3},
    "qwen3_5_wrapped": HYBRID | {"model_type": "qwen3_5", "rope_parameters": MROPE, "tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID | SHARED | {"model_type": "qwen3_5_moe_text"},
    "qwen3_5_moe_wrapped": HYBRID | SHARED | {"model_type": "qwen3_5_moe", "rope_parameters": MROPE},
    "glm4_moe_lite": MLA | {"model_type": "glm4_moe_lite"},
    "glm4_moe_lite_stacked": MLA
    | {
        "model_type": "glm4_moe_lite",
        "rope_parameters": YARN,
        "rope_interleave": False,
        "attention_bias": True,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
        "routed_scaling_factor": 0.9,
        "mlp_layer_types": ["sparse", "dense"],
    },
}

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Explain in two sentences why the sky is blue."]
NEW_TOKENS = 32
REAL = {  # The models, a window's tokens, and the windows.
    "smollm2": ([f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")], 1024, 4),
    "granite": (["ibm-granite/granite-3.1-1b-a400m-instruct"], 512, 2),
}


def randomize(model):
    """Ones and zeros would hide a misplaced norm, gate or bias."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # From heads that keep the whole sequence to heads that forget at once.
            parameter.copy_(torch.linspace(-5, 2, len(parameter))[torch.randperm(len(parameter))])
        else:  # A norm that scales by 1 + w starts at zero.
            parameter.normal_(mean=float(parameter.mean()) if "norm" in name else 0.0, std=0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)


def write_tiny(name, fields):
    torch.manual_seed(0)
    fields, auto = copy.deepcopy(SHAPE | fields), AutoModelForCausalLM
    if "wrapped" in name:
        wrapper = {"model_type": fields.pop("model_type"), "tie_word_embeddings": "tie_word_embeddings" in fields}
        fields = wrapper | {"text_config": fields, "vision_config": VISION | {"num_position_embeddings": 4}}
        auto = AutoModelForImageTextToText
    model = auto.from_config(AutoConfig.for_model(**fields))
    randomize(model)
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    shard = "24KB" if "sharded" in name else "1GB"
    model.bfloat16().save_pretrained(folder, max_shard_size=shard, save_original_format="stacked" not in name)
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = torch.randint(SHAPE["vocab_size"], (53,), dtype=torch.int32)
    logits = model(ids[None], use_cache=False).logits[0]
    save_file({"ids": ids, "logits": logits}, folder / "expected.safetensors", VERSIONS)


def greedy(model, ids):
    new = []
    while len(new) < NEW_TOKENS and model.generation_config.eos_token_id not in new:
        new.append(int(model(torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax()))
    return new


def score_real(source, text, window, windows):
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        chat = prompt is PROMPTS[-1]
        turn = [{"role": "user", "content": prompt}]
        ids = (tokenizer.apply_chat_template(turn, add_generation_prompt=True) if chat else tokenizer(prompt)).input_ids
        answers.append({"prompt": prompt, "chat": chat, "prompt_ids": ids, "ids": greedy(model, ids)})
    ids = tokenizer(text, add_special_tokens=False).input_ids
    runs = torch.tensor(ids[: window * windows]).view(windows, 1, window)
    losses = torch.stack([model(run, labels=run, use_cache=False).loss for run in runs])
    return {"answers": answers, "perplexity": float(losses.double().mean().exp())}


def write_real(name, path):
    text, (sources, window, windows) = path.read_text(encoding="utf-8"), REAL[name]
    about = {"text_sha256": hashlib.sha256(text.encode()).hexdigest(), "window": window, "windows": windows}
    models = {source: score_real(source, text, window, windows) for source in sources}
    (HERE / f"{name}.json").write_text(
        json.dumps(VERSIONS | about | {"new_tokens": NEW_TOKENS, "models": models}) + "\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help="tiny checkpoints; by default all")
    for name in REAL:
        parser.add_argument(f"--{name}", type=Path, metavar="TEXT", help="WikiText-2's wiki.test.raw")
    arguments = vars(parser.parse_args())
    torch.set_grad_enabled(False)
    real = [name for name in REAL if arguments[name]]
    for name in real:
        write_real(name, arguments[name])
    for name in arguments["cases"] or ([] if real else CASES):
        write_tiny(name, CASES[name])
