"""Write tiny checkpoints with seeded random weights: targets and draft heads.

Every `write_*` returns the directory that it wrote. Extra keywords go into config.json.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mimo")
EAGLE3_LAYOUTS = ("eagle", "specforge", "speculators")
MTP_LAYOUTS = ("mimo", "deepseek", "qwen")

VOCAB_SIZE = 128
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}


def write_target(directory, family="llama", *, seed=0, sharded=False, **config):
    """Write a target without a tokenizer or an end-of-text token, saved by transformers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(_get_transformers_type(family), **SHAPE | tokens | config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    parameters = dict(model.named_parameters())
    for name, tensor in create_random_tensors(
        {n: p.shape for n, p in parameters.items()}, seed
    ).items():
        parameters[name].data = tensor
    model.save_pretrained(directory, max_shard_size="150KB" if sharded else "1GB")
    if family == "mimo":
        edit_config(directory, model_type="mimo", architectures=["MiMoForCausalLM"])
    return Path(directory)


def load_reference(directory):
    """Return the target as a transformers model in float32."""
    from transformers import AutoConfig, AutoModelForCausalLM

    raw = read_config(directory)
    if raw.pop("model_type") == "mimo":
        config = AutoConfig.for_model(_get_transformers_type("mimo"), **raw)
    else:
        config = AutoConfig.from_pretrained(directory)
    return AutoModelForCausalLM.from_pretrained(
        directory, config=config, dtype=torch.float32
    ).eval()


def write_eagle3_head(
    directory,
    target,
    layout="specforge",
    *,
    seed=1,
    aux_layer_ids=(0, 1, 2),
    draft_vocab_size=96,
    own_lm_head=True,
    own_embedding=False,
    **config,
):
    """Write a head for the directory `target`. The "eagle" layout stores no `aux_layer_ids`."""
    base = read_config(target)
    layer = {key: base[key] for key in SHAPE} | {"model_type": "llama", "num_hidden_layers": 1}
    flags = {"norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"} & config.keys()
    settings = {flag: config.pop(flag) for flag in sorted(flags)}
    settings["draft_vocab_size"] = draft_vocab_size
    layer |= config
    width, vocab_size, target_width = layer["hidden_size"], layer["vocab_size"], base["hidden_size"]
    if width != target_width:
        settings["target_hidden_size"] = target_width

    prefix = "layers.0." if layout == "speculators" else "midlayer."
    shapes = _get_layer_shapes(prefix, layer, 2 * width) | {
        f"{prefix}hidden_norm.weight": [width],
        "fc.weight": [width, len(aux_layer_ids) * target_width],
        "norm.weight": [width],
    }
    if own_lm_head:
        shapes["lm_head.weight"] = [draft_vocab_size, width]
    if own_embedding:
        shapes["embed_tokens.weight"] = [vocab_size, width]
    if settings.get("norm_before_fc"):
        shapes["input_norm.weight"] = [len(aux_layer_ids) * target_width]
    if settings.get("fc_norm"):
        shapes |= {f"fc_norm.{i}.weight": [target_width] for i in range(len(aux_layer_ids))}
    tensors = create_random_tensors(shapes, seed)
    tensors |= _create_vocabulary_maps(draft_vocab_size, vocab_size)

    if layout == "speculators":
        settings |= _get_speculators_settings("eagle3", target, layer)
        settings["eagle_aux_hidden_state_layer_ids"] = [index + 1 for index in aux_layer_ids]
    elif layout == "specforge":
        settings |= layer | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": list(aux_layer_ids)},
        }
    else:
        settings |= layer | {"architectures": ["LlamaForCausalLM"]}
    return _save_checkpoint(directory, settings, tensors, pickled=layout == "eagle")


def write_mtp_head(directory, target, layout="mimo", *, seed=2, num_modules=1, **config):
    """Write MTP modules. If `directory` is the unsharded `target`, add them to its weights."""
    config = read_config(target) | {"num_nextn_predict_layers": num_modules} | config
    width, shapes = config["hidden_size"], {}
    for index in range(num_modules):
        if layout == "mimo":
            layer = outer = f"model.mtp_layers.{index}."
            names = "input_proj", "token_layernorm", "hidden_layernorm", "final_layernorm"
        elif layout == "deepseek":
            layer = outer = f"model.layers.{config['num_hidden_layers'] + index}."
            names = "eh_proj", "enorm", "hnorm", "shared_head.norm"
        else:
            layer, outer = f"mtp.layers.{index}.", "mtp."
            names = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        shapes |= _get_layer_shapes(layer, config, width)
        shapes |= {f"{outer}{name}.weight": [width] for name in names[1:]}
        shapes[f"{outer}{names[0]}.weight"] = [width, 2 * width]
    tensors = create_random_tensors(shapes, seed)
    if Path(directory) == Path(target):
        tensors |= read_tensors(target)
    return _save_checkpoint(directory, config, tensors)


def write_block_head(
    directory, target, kind="dspark", *, seed=4, aux_layer_ids=(0, 2), layer=(), **config
):
    """Write a two-layer head. `kind` is its `speculators_model_type`, or else its architecture.

    `layer` changes the config of the decoder layers. Other keywords are settings of the head.
    """
    base = read_config(target)
    layer = {key: base[key] for key in SHAPE} | dict(layer)
    layer = {"model_type": "qwen3", "rope_theta": 1e5} | layer | {"num_hidden_layers": 2}
    width, vocab_size = layer["hidden_size"], layer["vocab_size"]
    settings = {"block_size": 6, "mask_token_id": 5}
    shapes = {"fc.weight": [width, len(aux_layer_ids) * width]}
    shapes |= {"norm.weight": [width], "hidden_norm.weight": [width]}
    for index in range(2):
        shapes |= _get_layer_shapes(f"layers.{index}.", layer | {"model_type": "qwen3"}, width)
    if "dflash2" in kind.lower():
        settings |= {"conv_kernel_size": 3, "conv_group_size": 16}
        settings |= {"selector_rank": 16, "selector_top_k": 8}
        for name in (f"layers.{i}.{x}_conv" for i in range(2) for x in ("attention", "mlp")):
            shapes[f"{name}.base_kernel"] = [2, 3, width]
            shapes[f"{name}.kernel_projection.weight"] = [2 * 3 * width // 16, width]
        shapes["candidate_selector.hidden_projection.weight"] = [16, width]
        for role in ("predecessor", "successor"):
            shapes[f"candidate_selector.{role}_codebook"] = [vocab_size, 16]
    if is_dspark := "dspark" in kind.lower():
        settings |= {"markov_rank": 16, "markov_head_type": "vanilla", "num_anchors": 1}
        settings |= {"enable_confidence_head": True, "confidence_head_with_markov": False}
    settings |= config
    draft_vocab_size = settings.get("draft_vocab_size", vocab_size)
    if is_dspark:
        shapes |= {"confidence_head.proj.weight": [1, width], "confidence_head.proj.bias": [1]}
    if rank := settings.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = [vocab_size, rank]
        shapes["markov_head.markov_w2.weight"] = [draft_vocab_size, rank]
    if draft_vocab_size < vocab_size or kind == "Qwen3DSparkModel":
        shapes["lm_head.weight"] = [draft_vocab_size, width]
    if kind == "Qwen3DSparkModel":
        shapes["embed_tokens.weight"] = [vocab_size, width]
    tensors = create_random_tensors(shapes, seed)
    tensors |= _create_vocabulary_maps(draft_vocab_size, vocab_size)

    if kind.islower():
        settings = {"draft_vocab_size": vocab_size} | settings
        settings |= _get_speculators_settings(kind, target, layer)
        settings["aux_hidden_state_layer_ids"] = [index + 1 for index in aux_layer_ids]
    else:
        settings.setdefault("target_layer_ids", list(aux_layer_ids))
        settings = {key: value for key, value in settings.items() if value is not None}
        settings = settings if is_dspark else {"dflash_config": settings}
        settings |= layer | {
            "architectures": [kind],
            "num_target_layers": base["num_hidden_layers"],
        }
    return _save_checkpoint(directory, settings, tensors)


def create_random_tensors(shapes, seed):
    """Return weights with peaked attention, so that the next token depends on the context."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.rand(*shape, generator=generator).sub_(0.5).mul_(12**0.5)
        if name == "model.norm.weight":  # both signs, or tied embeddings would echo the input
            tensors[name] = noise
        elif len(shape) == 1:
            tensors[name] = 0.2 * noise + name.endswith(".weight")
        else:
            gains = {"embed_tokens": 8, "lm_head": 4, "q_proj": 2, "o_proj": 0.7}
            tensors[name] = noise * gains.get(name.split(".")[-2], 1) / shape[1] ** 0.5
    return tensors


def read_config(directory):
    return json.loads((Path(directory) / "config.json").read_text())


def edit_config(directory, **changes):
    (Path(directory) / "config.json").write_text(json.dumps(read_config(directory) | changes))
    return Path(directory)


def read_tensors(directory):
    """Return copies, so that the file may be overwritten."""
    return {n: t.clone() for n, t in load_file(Path(directory) / "model.safetensors").items()}


def _create_vocabulary_maps(draft_vocab_size, vocab_size):
    if draft_vocab_size >= vocab_size:
        return {}
    kept = torch.arange(draft_vocab_size) * vocab_size // draft_vocab_size
    return {
        "d2t": kept - torch.arange(draft_vocab_size),
        "t2d": torch.isin(torch.arange(vocab_size), kept),
    }


def _get_speculators_settings(kind, target, layer):
    architectures = read_config(target)["architectures"]
    return {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": str(target), "architectures": architectures},
        },
        "transformer_layer_config": layer,
    }


def _get_transformers_type(family):
    return "qwen2" if family == "mimo" else family  # MiMo is Qwen2 with MTP modules


def _get_layer_shapes(prefix, config, attention_width):
    width, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = (config[f"num_{x}_heads"] * head_dim for x in ("attention", "key_value"))
    shapes = {
        "input_layernorm.weight": [width],
        "post_attention_layernorm.weight": [width],
        "self_attn.o_proj.weight": [width, queries],
        "mlp.gate_proj.weight": [inner, width],
        "mlp.up_proj.weight": [inner, width],
        "mlp.down_proj.weight": [width, inner],
    }
    for x, rows in {"q": queries, "k": keys, "v": keys}.items():
        shapes[f"self_attn.{x}_proj.weight"] = [rows, attention_width]
        if config["model_type"] in ("qwen2", "mimo"):
            shapes[f"self_attn.{x}_proj.bias"] = [rows]
    if config["model_type"] == "qwen3":
        shapes |= {f"self_attn.{x}_norm.weight": [head_dim] for x in "qk"}
    return {prefix + name: shape for name, shape in shapes.items()}


def _save_checkpoint(directory, config, tensors, pickled=False):
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, directory / "pytorch_model.bin")
    else:
        save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory
