from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from support import python

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


def test_the_example_learns_and_plots(tmp_path):
    words = ["one", "two", "three", "four"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = GPT2Config(vocab_size=4, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(words * 20))

    options = ["--model", tmp_path, "--steps", 20, "--seq", 16, "--lr", 0.01]
    lines = python(EXAMPLE, "text", *options, cwd=tmp_path).stdout.splitlines()
    losses = {line.split(":")[0]: float(line.split()[3].rstrip(";")) for line in lines[:-1]}
    assert list(losses) == ["fp32", "mxfp8", "nvfp4"]
    assert max(losses.values()) < 0.3  # chance is 1.39
    assert "nvfp4" in (tmp_path / "losses.svg").read_text()
