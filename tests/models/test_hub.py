"""Which files of a repository are downloaded. A folder stands in for the hub."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

import mnnjax as mj
from mnnjax.models import load_llama, load_resnet
from support.tiny_tokenizers import tiny_tokenizer


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    """The repository "owner/model", and the folder that it is downloaded to."""
    repository, downloads = tiny_llama(tiny_tokenizer()), tmp_path / "downloads"
    downloads.mkdir()

    def files(name):
        return sorted(file.name for file in repository.iterdir())

    def download(name, **patterns):
        for file in filter_repo_objects(files(name), **patterns):
            shutil.copy(repository / file, downloads)
        return downloads

    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return repository, downloads


def test_mistrals_own_copy_of_the_weights_is_downloaded_only_if_there_is_no_other(hub):
    repository, downloads = hub
    shutil.copy(repository / "model.safetensors", repository / "consolidated.safetensors")
    load_llama("owner/model")
    assert [file.name for file in downloads.glob("*.safetensors")] == ["model.safetensors"]
    for folder in hub:
        (folder / "model.safetensors").unlink()
    assert "lm_head.weight" in mj.import_weights("owner/model")


@pytest.mark.parametrize("load", [load_llama, load_resnet])
def test_an_architecture_is_refused_before_its_weights_are_downloaded(hub, load):
    repository, downloads = hub
    (repository / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="owner/model has the architecture 'gpt2'"):
        load("owner/model")
    assert [file.name for file in downloads.iterdir()] == ["config.json"]


def test_a_cached_model_opens_without_a_list_of_files(hub, monkeypatch):
    model, _ = load_llama("owner/model")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert load_llama("owner/model")[0] == model


def test_a_repository_of_gguf_files(hub):
    repository, downloads = hub
    mj.export_model(repository / "a-F32.gguf", *load_llama(repository))
    (repository / "model.safetensors").unlink()
    (repository / "config.json").write_text('{"model_type": "yi"}')  # The GGUF file's own settings count.
    assert load_llama("owner/model")[0] == load_llama(repository)[0]
    for name in ("b.gguf", "c.gguf"):
        shutil.copy(repository / "a-F32.gguf", repository / name)
    with pytest.raises(ValueError, match=r"several GGUF files.*as in owner/model/a-F32\.gguf"):
        load_llama("owner/model")
    assert load_llama("owner/model/b.gguf")[0].origin == str(downloads / "b.gguf")
    assert not (downloads / "c.gguf").exists()
    with pytest.raises(FileNotFoundError, match=r"has no file 'd\.gguf'"):
        load_llama("owner/model/d.gguf")
