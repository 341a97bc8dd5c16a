"""Writes drafters/ with implementations that are not ours: z-lab's DFlash and transformers' MTP.

    pip install torch transformers && pip install --no-deps dflash==0.1.0
    python tests/golden/regenerate_drafters.py [CASE ...]

Each folder is a random checkpoint in the published layout. Its expected.safetensors has a prompt, the target's next
token as the anchor, and the drafter's logits in float32. Both packages run unmodified and load the folder themselves.
What this script has to add for them is marked "Shim".
"""

import argparse
import importlib.metadata
import json
import shutil

import torch
from dflash import DFlash2DraftModel, DFlashDraftModel
from dflash.model import dflash_generate
from regenerate import HERE, SHAPE, VERSIONS, YARN, randomize
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

PROMPT, MTP_DRAFTS, LENGTHS, TEMPERATURE = 37, 5, (1, 7, 15), 0.7

# Each drafter's target is one of regenerate.py's checkpoints.
MTP = {"mtp_dense": "qwen3_5_text", "mtp_moe": "qwen3_5_moe_text", "mtp_next": "qwen3_next", "mtp_glm": "glm4_moe_lite"}
DFLASH_TARGET = "qwen3_moe"
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 19,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_target_layers": 3,
}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 12, "selector_top_k": 6}
DFLASH = {
    "dflash": {
        "block_size": 16,
        "attention_bias": True,
        "rope_parameters": YARN,
        "dflash_config": {"mask_token_id": 61, "target_layer_ids": [2, 0], "input_embedding_scale": 1.5},
    },
    "dflash2": {
        "is_causal": False,
        "dflash_config": SECOND
        | {"block_size": 8, "mask_token_id": 0, "target_layer_ids": [0, 1], "output_multiplier": 1.25},
    },
}


def load_target(folder, **fields):
    config = AutoConfig.from_pretrained(folder)
    for name, value in fields.items():
        setattr(config, name, value)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32, attn_implementation="eager")


def write_mtp(folder, target):
    """The target's tensors, and a second draw of its last layer's under the names that vLLM loads."""
    tensors, raw = load_file(target / "model.safetensors"), json.loads((target / "config.json").read_text())
    depth, hidden, glm = raw["num_hidden_layers"], raw["hidden_size"], "glm" in folder.name
    last, root = f"model.layers.{depth - 1}.", f"model.layers.{depth}." if glm else "mtp."
    layer = root if glm else "mtp.layers.0."
    shapes = {layer + name.removeprefix(last): x.shape for name, x in tensors.items() if name.startswith(last)}
    norms = ("enorm", "hnorm", "shared_head.norm") if glm else ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    shapes |= {f"{root}{norm}.weight": (hidden,) for norm in norms}
    shapes[root + ("eh_proj.weight" if glm else "fc.weight")] = (hidden, 2 * hidden)
    if folder.name == "mtp_moe":
        experts, width = raw["num_experts"], raw["moe_intermediate_size"]
        shapes = {name: shape for name, shape in shapes.items() if ".experts." not in name}
        shapes[f"{layer}mlp.experts.gate_up_proj"] = (experts, 2 * width, hidden)
        shapes[f"{layer}mlp.experts.down_proj"] = (experts, hidden, width)
    own = {name: torch.normal(float(glm and "norm" in name), 0.2, s).bfloat16() for name, s in shapes.items()}
    if glm:
        own[f"{root}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        own[f"{root}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        raw["num_nextn_predict_layers"] = 1
    elif raw["model_type"] == "qwen3_next":
        raw |= {"decoder_sparse_step": 1, "mlp_only_layers": [0]}  # The same layers, said as the published model does.
    else:
        raw["mtp_num_hidden_layers"] = 1
    save_file(tensors | own, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(raw, indent=2) + "\n")

    # Shim: transformers' MTP is generic, and these families' configs do not give it the fields that it asks for.
    model = load_target(folder, num_mtp_layers=1, mtp_layer_types=["full_attention"], mtp_mlp_layer_types=["sparse"])
    if glm:  # Shim: it looks for the published model's layer 47.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{depth}\..*"]
    if raw["model_type"] == "qwen3_next":  # Shim: it numbers the MTP layer 0, and would make it dense.
        model.config.mlp_only_layers = []
    mtp, ids = MtpModel.from_pretrained(model), torch.randint(raw["vocab_size"], (1, PROMPT))
    out = model(ids, use_cache=False, output_hidden_states=True)
    anchor = out.logits[:, -1:].argmax(-1)
    tokens, hidden, positions = torch.cat([ids[:, 1:], anchor], 1), out.hidden_states[-1], torch.arange(PROMPT)[None]
    cache, logits = MtpCache(config=model.config.get_mtp_config()), []
    for _ in range(MTP_DRAFTS):  # Shim: it drafts one token for each MTP layer. This loop feeds back as vLLM's does.
        hidden = mtp.forward_layer(0, hidden, positions, cache, input_ids=tokens)[:, -1:]
        logits.append(mtp.shared_head(hidden)[0, 0])
        tokens, positions = logits[-1].argmax().view(1, 1), positions[:, -1:] + 1
    save_file(own, folder / "model.safetensors", {"format": "pt"})  # The target's are in its own folder already.
    return {"ids": ids[0], "anchor": anchor[0], f"logits_{MTP_DRAFTS}": torch.stack(logits)}


def write_dflash(folder, fields):
    kind = DFlash2DraftModel if folder.name == "dflash2" else DFlashDraftModel
    drafter = kind(Qwen3Config(**SHAPE | SLIDING | fields))
    randomize(drafter)
    for name, parameter in drafter.named_parameters():
        if "codebook" in name or "base_kernel" in name:
            parameter.normal_(std=0.7)
    drafter.config.architectures = [kind.__name__]
    drafter.config.save_pretrained(folder)
    tensors = {name.replace("_codebook.weight", "_codebook"): x.bfloat16() for name, x in drafter.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    drafter, target = kind.from_pretrained(folder, dtype=torch.float32), load_target(HERE / DFLASH_TARGET)
    ids, outputs = torch.randint(SHAPE["vocab_size"], (1, PROMPT)), []
    drafter.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    expected = {"ids": ids[0]}
    for length in LENGTHS:  # z-lab's own loop wires the two models. The hook keeps its first round.
        outputs.clear()
        answer = dflash_generate(drafter, target, ids, length + 1, None, block_size=length + 1)
        hidden, expected["anchor"] = outputs[0][:, 1:], answer[:, PROMPT]
        expected[f"logits_{length}"] = drafter.compute_logits(hidden, target.lm_head)[0]
    if kind is DFlash2DraftModel:
        expected["greedy"] = drafter.propose(hidden, expected["anchor"], target.lm_head, 0.0)[0][0]
        drawn = drafter.propose(hidden, expected["anchor"], target.lm_head, TEMPERATURE)
        expected |= {name: x[0] for name, x in zip(("sampled", "candidates", "probabilities"), drawn, strict=True)}
    return expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(MTP | DFLASH)}; by default all")
    torch.set_grad_enabled(False)
    for case in parser.parse_args().cases or MTP | DFLASH:
        torch.manual_seed(0)
        folder = HERE / "drafters" / case
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        expected = write_mtp(folder, HERE / MTP[case]) if case in MTP else write_dflash(folder, DFLASH[case])
        arrays = {name: (x if x.is_floating_point() else x.int()).contiguous() for name, x in expected.items()}
        save_file(arrays, folder / "expected.safetensors", VERSIONS | {"dflash": importlib.metadata.version("dflash")})
