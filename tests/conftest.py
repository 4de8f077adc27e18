import pytest
import torch

from coda_compile.target import why_no_hopper


def pytest_collection_modifyitems(items):
    if obstacle := why_no_hopper():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=obstacle))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The CPU runs plans on the reference target, and the GPU on our kernels."""
    return request.param
