"""A drive with no room beyond what was reserved. A limit on the size of files stands for it."""

import resource

import pytest
from gpu_support import twins
from support import assert_identical, mlp, mlp_loss, train, weights

import overspill


def test_a_step_that_finds_no_room_changes_nothing(tmp_path):
    model, twin = (twins(mlp(400, 12), tmp_path, io=io)[1] for io in ("auto", "threads"))
    optimizer, twins_optimizer = (overspill.SGD(each.parameters(), 0.1) for each in (model, twin))
    train(twin, twins_optimizer, mlp_loss, steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (overspill.stats(model)["disk_bytes"], limits[1]))
    try:
        train(model, optimizer, mlp_loss, steps=2)
        for each in (optimizer, twins_optimizer):
            each.param_groups[0]["momentum"] = 0.9  # whose buffers have no space reserved
        with pytest.raises(overspill.StorageError):
            train(model, optimizer, mlp_loss, steps=1)
        assert_identical(weights(model), weights(twin))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    optimizer.zero_grad()
    train(model, optimizer, mlp_loss, steps=2)
    train(twin, twins_optimizer, mlp_loss, steps=2)
    assert_identical(weights(model), weights(twin))
