"""`narrowcast train` on Hugging Face folders, against transformers."""

import json
import math
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from narrowcast import _core
from token_files import training_batch, write_tokens

BATCH, SEQ, VOCABULARY, RATE, SEED = 4, 40, 61, 3e-3, 7
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def gpt2(**options):
    sizes = {"n_layer": 2, "n_embd": 24, "n_head": 3, "n_positions": 48}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2Config(vocab_size=VOCABULARY, **sizes | ids | options)


def llama(**options):
    sizes = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 56}
    return transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes | options)


# The config, the type on disk, and options of the command.
MODELS = {
    "gpt2": (gpt2(), torch.float32, []),
    "gpt2-untied-fp16": (
        gpt2(tie_word_embeddings=False, n_inner=40, layer_norm_epsilon=0.01),
        torch.float16,
        ["--micro-batch", 2],
    ),
    "llama": (llama(), torch.float32, []),
    "llama3-bf16": (
        llama(num_key_value_heads=2, rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True),
        torch.bfloat16,
        ["--micro-batch", 1],
    ),
    "llama-with-options": (
        llama(
            num_key_value_heads=1,
            head_dim=10,
            attention_bias=True,
            mlp_bias=True,
            pad_token_id=3,
            rms_norm_eps=0.01,
        ),
        torch.float32,
        ["--micro-batch", 2],
    ),
}


def random_model(config, dtype=torch.float32):
    """Far from the initial values, where gains of 1 and biases of 0 would hide faults."""
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2 if parameter.dim() == 2 else 0.7)
    return model.to(dtype)


def load(folder):
    """With dropout off, and in the type that the folder itself asks for."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", output_loading_info=True
    )
    assert not any(report.values())
    return model.eval()


def loss_of(model, tokens, step):
    rows = torch.from_numpy(training_batch(tokens, SEED, step, BATCH, SEQ))
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def distance(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@pytest.fixture
def tokens(tmp_path):
    values = np.random.default_rng(0).integers(VOCABULARY, size=2000)
    write_tokens(tmp_path / "tokens.bin", values)
    return values


@pytest.fixture
def train(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*options, model="model", data="tokens.bin", steps=1, status=0):
        words = ["train", "--json", "--model", model, "--data", data, "--steps", steps]
        words += ["--batch", BATCH, "--seq", SEQ, "--lr", RATE, "--seed", SEED, *options]
        capfd.readouterr()
        result = _core.run_command([os.fsencode(str(word)) for word in words], program=[])
        out, err = capfd.readouterr()
        assert result == status, err
        return [json.loads(line) for line in out.splitlines()], err

    return run


def save_model(name):
    config, dtype, options = MODELS[name]
    random_model(config, dtype).save_pretrained(
        "model", max_shard_size="1GB" if dtype == torch.float32 else "8KB"
    )
    assert os.path.exists("model/model.safetensors") == (dtype == torch.float32)
    # Loaded anew, since a cast would also have rounded the rotary frequencies.
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    return model.eval(), options


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_every_gradient_match(name, train, tokens):
    model, options = save_model(name)
    (step, _), _ = train("--out", "run", *options)
    loss = loss_of(model, tokens, 1)
    loss.backward()
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-6)

    # After one step, AdamW's mean is a tenth of the clipped gradient.
    state = load_file("run/optimizer-1.safetensors")
    scale = 10 * max(1, step["gradient_norm"])
    assert len(state) == 2 * len(list(model.parameters())) + 1
    for key, parameter in model.named_parameters():
        assert distance(state[f"mean.{key}"] * scale, parameter.grad) < 1e-4, key


@pytest.mark.parametrize("name", MODELS)
def test_ten_steps_match_and_transformers_loads_the_result(name, train, tokens):
    model, options = save_model(name)
    lines, _ = train("--out", "run", *options, steps=10)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for step in range(1, 11):
        loss = loss_of(model, tokens, step)
        assert lines[step - 1]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = RATE * (0.55 + 0.45 * math.cos(math.pi * (step - 1) / 9))
        optimizer.step()

    trained = load("run").state_dict()
    for key, wanted in model.state_dict().items():
        got = trained[key]
        if key.endswith("c_attn.bias"):
            # A key's bias has no gradient but rounding error, which AdamW magnifies.
            got, wanted = got.view(3, -1)[::2], wanted.view(3, -1)[::2]
        assert distance(got, wanted) < 1e-4, key


def test_files_as_older_releases_wrote_them_give_the_same_loss(train, tokens):
    model, _ = save_model("gpt2")
    tensors = {key.removeprefix("transformer."): x.clone() for key, x in model.state_dict().items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 48, 48, dtype=torch.bool).tril()
    save_file(tensors, "model/model.safetensors")
    lines, notes = train()
    assert lines[0]["loss"] == pytest.approx(loss_of(model, tokens, 1).item(), rel=1e-6)
    assert "Dropout is off" in notes


def test_llama_3s_own_config_keys_give_the_same_loss(train, tokens, tmp_path):
    model, _ = save_model("llama3-bf16")
    path = tmp_path / "model/config.json"
    config = json.loads(path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    path.write_text(json.dumps(config))
    lines, notes = train()
    assert lines[0]["loss"] == pytest.approx(loss_of(model, tokens, 1).item(), rel=1e-6)
    assert "Dropout" not in notes
    assert "unknown" not in notes


def test_a_built_in_model_loads_in_transformers_and_goes_on_with_raw_text(train, tmp_path):
    text = b"All the world's a stage, and all the men and women merely players. " * 20
    (tmp_path / "text").write_bytes(text)
    train("--out", "run", model="tiny", data="text", steps=3)
    lines, _ = train(model="run", data="text")
    wanted = loss_of(load("run"), np.frombuffer(text, np.uint8), 1)
    assert lines[0]["loss"] == pytest.approx(wanted.item(), rel=1e-6)
