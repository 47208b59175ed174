import pytest


@pytest.fixture
def memory_limit(counts):
    """`memory_limit(size)` leaves so many bytes free, until the test ends."""
    import torch

    def limit(size):
        torch.cuda.set_per_process_memory_fraction((counts.allocated + size) / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)
