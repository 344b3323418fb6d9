import shutil

import pytest
from api.edits import edit_json
from server.parrot import parrot_model
from server.samples import MODEL
from support.serving import hosting, serving

from oploom import load
from oploom.devices.cpu.targets import supported_targets


@pytest.fixture(scope="session")
def smol():
    """One process with real weights. All in float32, so that transformers can be the judge."""
    exact = next(target.name for target in supported_targets() if not target.bfloat16_pairs)
    with serving(MODEL, "--quant", "none", "--context", 1024, OPLOOM_CPU_TARGET=exact) as server:
        yield server


@pytest.fixture(scope="session")
def reference_tokenizer():
    import transformers

    # AutoTokenizer would rebuild the pre-tokenizer, and lose its rule for digits.
    return transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)


@pytest.fixture(scope="session")
def roomy_llama(tiny_llama, tmp_path_factory):
    """With `endless`, its replies last longer than any test."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("roomy") / "model")
    edit_json(folder / "config.json", max_position_embeddings=1 << 17)
    return folder


@pytest.fixture(scope="session")
def model(roomy_llama):
    with load(roomy_llama, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def site(model):
    with hosting(model) as hosted:
        yield hosted


@pytest.fixture(scope="session")
def parrot(tiny_llama, tmp_path_factory):
    with hosting(parrot_model(tiny_llama, tmp_path_factory.mktemp("parrot"))) as hosted:
        yield hosted
