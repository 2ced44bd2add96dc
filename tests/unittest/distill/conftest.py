"""A tiny model with a byte tokenizer, and the `distill` command."""

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from tests.byte_model import EOS, VOCAB_SIZE, create_byte_tokenizer
from tests.tiny_models import write_target
from trtllm_dyndraft.cli.main import app
from trtllm_dyndraft.distill import training
from trtllm_dyndraft.distill.data_generation import DataGenerator

SMALL_RUN = "--batch-size 4 --max-len 48 --epochs 0.01 --device cpu"


def write_model(directory, chat=True, **settings):
    tokenizer = create_byte_tokenizer()
    if not chat:
        tokenizer.chat_template = None
    tokenizer.save_pretrained(directory)
    return write_target(directory, vocab_size=VOCAB_SIZE, eos_token_id=EOS, **settings)


def read_shard_tokens(path):
    shard = load_file(path)
    return [tokens.tolist() for tokens in shard["tokens"].split(shard["lengths"].tolist())]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def distill(tmp_path):
    """Runs the command with the output `head`, and returns its stdout, or else its exit code."""

    def run_command(model, *flags, work_dir=tmp_path / "work", num_tokens=100):
        arguments = ["distill", model, "--output", tmp_path / "head", *SMALL_RUN.split()]
        arguments += ["--work-dir", work_dir] if work_dir else []
        arguments += ["--num-tokens", num_tokens] if num_tokens else []
        result = CliRunner().invoke(
            app, list(map(str, [*arguments, *flags])), catch_exceptions=False
        )
        return result.exit_code or result.stdout

    return run_command


@pytest.fixture
def generation(mocker):
    """Counts the batches that the target generates."""
    return mocker.spy(DataGenerator, "generate_dialogues")


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    """A default batch of 3,072 tokens would repeat a test's whole corpus many times."""
    iterate_batches = training.iterate_batches

    def iterate_small_batches(samples, min_tokens, seed):
        return iterate_batches(samples, min(min_tokens, 192), seed)

    monkeypatch.setattr(training, "iterate_batches", iterate_small_batches)
