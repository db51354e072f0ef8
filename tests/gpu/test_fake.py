"""The fake GPU is as strict as the other tests need it to be."""

import pytest
import torch

pytestmark = pytest.mark.fake


def upload_beside(target, host):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        target.copy_(host, non_blocking=True)
    return side.record_event()


def test_an_upload_lands_only_when_something_waits_for_it(panel):
    panel.checks_races = False
    target, host = torch.zeros(4, device="cuda"), torch.ones(4).pin_memory()
    done = upload_beside(target, host)
    assert target.sum().item() == 0
    host.fill_(2)
    done.wait()
    assert target.sum().item() == 8


def test_a_download_lands_only_when_the_host_waits_for_it():
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert host.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert host.tolist() == [1] * 4


def test_streams_that_are_not_ordered_race():
    target = torch.zeros(8, device="cuda")
    upload_beside(target[:4], torch.ones(4).pin_memory())
    assert target[4:].sum() == 0
    with pytest.raises(RuntimeError, match="Race.*does not wait for a write"):
        target.sum()
    torch.cuda.synchronize()


def test_memory_that_is_freed_under_a_copy_is_a_race():
    upload_beside(torch.zeros(4, device="cuda"), torch.ones(4).pin_memory())
    with pytest.raises(RuntimeError, match="Race.*freed"):
        torch.zeros(4, device="cuda")


def test_bytes_and_waits_are_counted(panel):
    values = torch.ones(100).pin_memory().cuda(non_blocking=True)
    assert (panel.uploaded_bytes, panel.pageable_bytes, panel.host_waits) == (400, 0, 0)
    values[:10].cpu()
    assert (panel.downloaded_bytes, panel.pageable_bytes, panel.host_waits) == (40, 40, 1)
    values.sum().item()
    torch.cuda.synchronize()  # of nothing new
    assert panel.host_waits == 2


def test_devices_and_generators_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    torch.manual_seed(0)
    state, on_gpu = torch.get_rng_state(), torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(on_gpu.cpu(), torch.rand(4))
