import pytest

from cortexlite.ipc.loading import Load
from cortexlite.worker.llama.context import ContextShape
from cortexlite.worker.llama.dry_run import measure
from cortexlite.worker.llama.model import ON_THE_CPU, LlamaModel
from tests.kit import tiny


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_further_dry_run_builds_no_tokenizer_and_finds_the_same_sizes(tiny_folder, architecture):
    first = LlamaModel(str(tiny_folder / f"{architecture}.gguf"), repack=False, dry_run=True)
    further = first.dry_run_on(ON_THE_CPU)
    assert first.vocabulary.eos is not None and further.vocabulary.eos is None
    assert further.vocabulary.size == first.vocabulary.size
    load, shape = Load(path="", task="generation", context=512, threads=1), ContextShape(512, 4)
    assert measure(further, load, shape) == measure(first, load, shape)
