from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def smolvlm():
    """The real model, loaded once for all tests."""
    from vlmbatch.options import ModelOptions
    from vlmbatch.session import Session

    options = ModelOptions("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="float32", detail="low", device="cpu")
    with Session(options) as session:
        yield session
