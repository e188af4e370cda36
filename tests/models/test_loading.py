"""What the built-in models share at load: the default precision, and the causes of failures."""

import errno
import json
import shutil
from contextlib import closing

import pytest
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from structlog.testing import capture_logs

from jitney.config import QueueSettings
from jitney.models.embed import Embed
from jitney.models.generation import load_engine
from jitney.models.loading import explaining_load_errors
from jitney.models.pipeline import Pipeline
from jitney.models.rerank import Rerank
from jitney.worker.messages import Snapshot
from jitney.worker.runtime.snapshots import reading_from
from support.hub import Hub
from support.tiny_models import byte_tokenizer, save_encoder, save_language_model


def generate(model, **options):
    settings = QueueSettings(handler="generate", model=model, options=options, max_cache_tokens=256)
    return load_engine(settings, "cpu")


def save_bert(folder, dtype=torch.float32):
    head = hf.AutoModelForSequenceClassification
    save_encoder(folder, "bert", head, num_labels=1)
    head.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    return str(folder)


def save_llama(folder, dtype=torch.float32):
    save_language_model(folder, "llama")
    hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
    return str(folder)


def save_static(folder, dtype=torch.float32):
    table = StaticEmbedding(byte_tokenizer(), torch.randn(257, 16).to(dtype))
    SentenceTransformer(modules=[table], device="cpu").save(str(folder))
    return str(folder)


def dtypes_run(load):
    """The dtypes of the weights of every module that runs in the load's self-tests."""
    seen = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: seen.update(weight.dtype for weight in module.parameters(recurse=False))
    ):
        load()
    return seen


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("handler", "save"),
    [
        (Embed, save_bert),
        (Embed, save_static),
        (Rerank, save_bert),
        (Pipeline, save_bert),
        (generate, save_llama),
    ],
)
def test_a_cpu_runs_a_half_precision_checkpoint_in_float32(tmp_path, handler, save, stored):
    folder = save(tmp_path, stored)
    assert dtypes_run(lambda: handler(model=folder)) == {torch.float32}


@pytest.mark.parametrize("save", [save_bert, save_static])
def test_a_cpu_runs_half_precision_when_asked_to(tmp_path, save):
    with capture_logs() as logs:
        Embed(model=save(tmp_path, torch.float16), dtype="float16")
    assert logs[-1]["dtype"] == "float16"


def test_int8_is_refused_for_a_model_with_no_linear_layer(tmp_path):
    with pytest.raises(ValueError, match=r"int8 rounds linear layers, and the model .* has none"):
        Embed(model=save_static(tmp_path), dtype="int8")


def reason(handler, model):
    """What the first line of the load's error says after the model's name."""
    with pytest.raises(OSError, match=r"^cannot load the model ") as caught:
        handler(model=str(model))
    return str(caught.value).splitlines()[0].partition("': ")[2]


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


each_handler = pytest.mark.parametrize(
    ("handler", "save"),
    [(Embed, save_bert), (Rerank, save_bert), (Pipeline, save_bert), (generate, save_llama)],
)


@each_handler
@pytest.mark.parametrize("exists", [False, True], ids=["missing", "empty"])
def test_a_folder_with_no_model_is_blamed(tmp_path, handler, save, exists):
    assert "'s folder, or its name" in reason(handler, tmp_path if exists else tmp_path / "none")


@each_handler
@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_was_cut_short_is_called_damaged(tmp_path, handler, save, file):
    save(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:200])
    assert reason(handler, tmp_path).startswith("one of its files is damaged")


@each_handler
def test_missing_weights_are_named(tmp_path, handler, save):
    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert "no file named model.safetensors" in reason(handler, tmp_path)


@each_handler
def test_an_unknown_architecture_is_named(tmp_path, handler, save):
    save(tmp_path)
    change_config(tmp_path, model_type="next_year")
    assert reason(handler, tmp_path).endswith("does not know its architecture, next_year")


def test_an_architecture_of_another_kind_is_named(tmp_path):
    hf.Mistral3Config().save_pretrained(tmp_path)
    with pytest.raises(OSError, match="architecture, Mistral3, as a causal language model\n"):  # noqa: SIM117
        with explaining_load_errors(str(tmp_path), "a causal language model"):
            hf.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_missing_package_is_named(tmp_path):
    save_llama(tmp_path)
    change_config(tmp_path, quantization_config={"quant_method": "aqlm"})
    assert reason(generate, tmp_path).startswith("it needs a package that is not installed")


def test_a_full_disk_is_named_though_the_library_blames_the_name(tmp_path):
    def download(model):
        with explaining_load_errors(model, "a model"):
            try:
                shutil.copyfile(__file__, "/dev/full")
            except OSError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
                raise OSError(f"Can't load the model for {model!r}. Check its name") from error

    assert reason(download, "owner/model").startswith("the disk is full")


@pytest.mark.parametrize(
    ("status", "cause"),
    [(None, "give a model's folder, or its name"), (401, "give a model's folder"), (410, "410")],
)
def test_the_name_or_the_token_is_blamed_only_if_the_hub_does_so(tmp_path, status, cause):
    def download(model):
        with explaining_load_errors(model, "a model"):
            hf_hub_download(model, "config.json", endpoint=hub.url, cache_dir=tmp_path, token=False)

    with closing(Hub("acme/model")) as hub:
        hub.status = status
        assert cause in reason(download, "acme/typo")


@each_handler
def test_each_built_in_reads_a_snapshot_under_the_models_own_name(tmp_path, handler, save):
    folder = save(tmp_path / "snapshot")
    with reading_from(Snapshot("acme/gone", folder, []), "acme/gone"):
        assert dtypes_run(lambda: handler(model="acme/gone")) == {torch.float32}
