import sys

import pytest
import torch

from deepspike.kernels import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="freed blocks are kept on Linux only")


def test_a_block_is_reused_only_once_every_view_of_it_is_gone():
    first = memory.empty(torch.empty(0), (7, 2**19)).fill_(1)
    address, view = first.data_ptr(), first[2].detach()
    del first
    second = memory.empty(view, (7, 2**19)).fill_(2)
    assert second.data_ptr() != address
    assert view.unique().tolist() == [1]
    del view
    assert memory.empty(second, (7, 2**20), torch.bfloat16).data_ptr() == address


def test_idle_blocks_are_bounded():
    for mebibytes in range(100, 120):
        memory.empty(torch.empty(0), (mebibytes, 2**18))
    assert 300 << 20 < sum(map(len, memory._idle)) <= 512 << 20
