import pytest
from server.samples import MODEL
from support.serving import serving


@pytest.fixture(scope="session")
def smol():
    """One process with real weights. Unquantized, so that transformers can be the judge."""
    with serving(MODEL, "--quant", "none", "--context", 1024) as server:
        yield server


@pytest.fixture(scope="session")
def reference_tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(MODEL)
