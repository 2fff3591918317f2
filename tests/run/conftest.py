import pytest

from vlmbatch.options import ModelOptions
from vlmbatch.run.session import Session


@pytest.fixture(scope="package")
def session(tiny_model):
    with Session(ModelOptions(tiny_model, dtype="float32", batch_size=4)) as session:
        yield session
