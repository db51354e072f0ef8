"""Paged weights on a GPU, as any code that looks at them finds them."""

import copy

import pytest
import safetensors.torch
import torch
from gpu_support import assert_close, assert_trains_alike, twins
from support import assert_identical, mlp, mlp_loss, roomy, tiny, train, weights

import overspill
from overspill.ops.op_builder import AsyncIOBuilder


def on_cpu(tensors):
    return {name: value.cpu() for name, value in tensors.items()}


def test_edits_and_views(tmp_path):
    plain, paged = twins(mlp(width=512).bfloat16(), tmp_path, device_memory="3MiB")
    for model in (plain, paged):
        with torch.no_grad():
            model[0].weight[3:5].mul_(2)
            model[0].weight[7] = 1
            model[2].weight.t()[1].zero_()
            model[4].weight.data = model[4].weight.data * 3
            with pytest.raises(RuntimeError):
                model[6].weight.copy_(torch.ones(3))
    assert_identical(paged[0].weight[3:9].clone(), plain[0].weight[3:9].clone())
    assert_identical(weights(paged), weights(plain))


def test_aliases_on_the_gpu(tmp_path):
    seen = []
    for model, kind in zip(twins(mlp(), tmp_path), (torch.optim.SGD, overspill.SGD), strict=True):
        model[0].weight.data = given = torch.eye(64, device="cuda")
        model[0].bias.grad = gradient = torch.ones(64, device="cuda")
        part = model[2].weight.data[3:]
        shape = part.__cuda_array_interface__["shape"]
        given.mul_(2)
        mlp_loss(model, 0).backward()
        gradient.add_(1)
        kind(model.parameters(), lr=0.1).step()
        seen.append((given.clone(), gradient, shape, weights(model)))
    assert_close(*seen)


def test_copies_for_the_host_are_of_any_view(tmp_path):
    plain, paged = twins(mlp(width=1024, depth=1), tmp_path, device_memory="16MiB")
    for pick in (
        lambda w: w,
        lambda w: w[3:900].t(),
        lambda w: w[:, ::2].contiguous(),
        lambda w: w[5],
    ):
        assert_identical(*(pick(model[0].weight.detach()).cpu() for model in (paged, plain)))


def test_saved_models_open_without_a_gpu(tmp_path):
    _, paged = twins(tiny("llama", hidden_size=512, intermediate_size=512), tmp_path)
    train(paged, overspill.SGD(paged.parameters(), lr=0.1))
    paged.save_pretrained(tmp_path / "model")
    torch.save(paged.state_dict(), tmp_path / "model.pt")
    expected = on_cpu(weights(paged))
    assert_identical(weights(type(paged).from_pretrained(tmp_path / "model")), expected)
    assert_identical(torch.load(tmp_path / "model.pt"), expected)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_safetensors_saves_and_loads_a_tied_model(name, tmp_path):
    plain, paged = twins(tiny(name), tmp_path)
    for model, file in ((plain, "plain"), (paged, "paged")):
        safetensors.torch.save_model(model, tmp_path / file)
    assert_identical(*(safetensors.torch.load_file(tmp_path / f) for f in ("paged", "plain")))
    other = overspill.spill(tiny(name, seed=1), roomy(tmp_path))
    safetensors.torch.load_model(other, tmp_path / "paged")
    assert_identical(weights(other), weights(plain))


def test_the_aio_handle_takes_gpu_and_pinned_tensors(tmp_path):
    handle, file = AsyncIOBuilder().load().aio_handle(), str(tmp_path / "file")
    source = torch.randn(5000, device="cuda")
    on_gpu, pinned = torch.zeros_like(source), torch.zeros(5000).pin_memory()
    handle.async_pwrite(source, file)
    handle.async_pread(on_gpu, file)
    handle.sync_pread(pinned, file)
    assert on_gpu.equal(source) and pinned.equal(source.cpu()) and handle.is_pinned(pinned)


def test_addresses_tell_weights_apart_and_find_ties(tmp_path):
    model = overspill.spill(mlp(depth=40), roomy(tmp_path))
    addresses = []
    for parameter in model.parameters():
        addresses.append(parameter.data_ptr())
        parameter.sum()  # which ends the loan, so that the next can take its place
    assert len(set(addresses)) == 80 > len(set(map(int, addresses)))
    weight = model[0].weight
    assert weight.t().data_ptr() == weight.data_ptr() == weight.untyped_storage().data_ptr()
    assert weight[1].data_ptr() != weight.data_ptr()
    assert weight[1].data_ptr() - weight.data_ptr() == weight[0].nbytes
    assert (weight.data_ptr() == addresses[0]) == (int(weight.data_ptr()) == int(addresses[0]))


def test_a_tensor_like_a_weight_takes_only_its_own_memory(tmp_path):
    plain = torch.nn.Conv2d(64, 256, 5).to(memory_format=torch.channels_last).cuda()
    paged = overspill.spill(copy.deepcopy(plain), roomy(tmp_path))
    views = (lambda w: w, lambda w: w.transpose(0, 1), lambda w: w.contiguous(), lambda w: w[::2])
    for view in views:
        for make in (lambda w: w.new_zeros(1), torch.ones_like):
            weight, expected = view(paged.weight.detach()), make(view(plain.weight.detach()))
            torch.cuda.reset_peak_memory_stats()
            made = make(weight)
            assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 16 << 10
            torch.testing.assert_close(made, expected, check_stride=True)
            del made


NORMALISATIONS = {
    "batch_norm": lambda x, *stats: torch.nn.functional.batch_norm(
        x, *stats, x.new_ones(4), x.new_ones(4), training=True
    ),
    "instance_norm": lambda x, *stats: torch.nn.functional.instance_norm(x, *stats),
    "batch_norm_update_stats": lambda x, *stats: torch.batch_norm_update_stats(x, *stats, 0.1),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", NORMALISATIONS)
def test_running_statistics_that_are_paged_are_updated(name, inference, tmp_path):
    """On a real GPU, batch_norm is cuDNN's."""
    x = torch.randn(3, 4, 5, 5, device="cuda") + 2
    statistics = torch.nn.ParameterList([torch.zeros(4), torch.ones(4)]).requires_grad_(False)
    plain, paged = twins(statistics, tmp_path)
    with torch.inference_mode(inference):
        for each in (plain, paged):
            NORMALISATIONS[name](x, *each)
    paged.cpu()  # so that the values come from the store, and not from a buffer on the GPU
    assert_close(weights(paged), on_cpu(weights(plain)))
    assert plain[0].min() > 0


def test_an_lstm_keeps_no_copy_of_its_weights_on_the_gpu(tmp_path, recwarn):
    def loss_of(model, step):
        x = torch.randn(3, 2, 256, generator=torch.Generator().manual_seed(step))
        return model(x.cuda())[0].pow(2).mean()

    torch.manual_seed(0)
    plain, paged = twins(torch.nn.LSTM(256, 256, 2), tmp_path, device_memory="16MiB")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_trains_alike(plain, paged, loss_of)
        recwarn.clear()
        paged.flatten_parameters()
        before = torch.cuda.memory_allocated()
        loss = loss_of(paged, 0)
        assert torch.cuda.memory_allocated() - before < paged.weight_hh_l0.nbytes
        loss.backward()
    assert not [each for each in recwarn if "RNN module weights" in str(each.message)]
