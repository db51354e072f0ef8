"""An LSTM as cuDNN runs it: one operator, which copies scattered weights into one buffer, warns,
and hands that buffer to the backward pass."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

_LSTM = 2  # cudnnRNNMode_t


def install(aten):
    aten.impl("_cudnn_rnn", _forward, "CUDA")
    aten.impl("_cudnn_rnn_backward", _backward, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        aten.impl("lstm.input", _lstm, key)


def _lstm(x, state, weights, biases, layers, dropout, train, both_ways, batch_first):
    assert dropout == 0, "the fake cuDNN has no dropout"
    sizes = (_LSTM, state[1].shape[2], 0, layers)
    options = (batch_first, dropout, train, both_ways, [], None)
    return torch._cudnn_rnn(x, weights, 4 if biases else 2, None, *state, *sizes, *options)[:3]


def _on_host(x, h, c, flat, like, stride, settings):
    _, _, _, layers, batch_first, _, _, both_ways, *_ = settings
    parts = flat.split([each.numel() for each in like])
    weights = [part.view(each.shape) for part, each in zip(parts, like, strict=True)]
    return torch.lstm(x, (h, c), weights, stride == 4, layers, 0, True, both_ways, batch_first)


def _forward(x, weights, stride, _, h, c, *settings):
    warnings.warn("RNN module weights are not part of single contiguous chunk", stacklevel=1)
    flat = torch.cat([weight.flatten() for weight in weights])
    results = _on_host(x.cpu(), h.cpu(), c.cpu(), flat.cpu(), weights, stride, settings)
    return *(each.to(x.device) for each in results), x.new_empty(0, dtype=torch.uint8), flat


def _backward(x, weights, stride, flat, h, c, _, *rest):
    inputs = [each.cpu() for each in (x, h, c, flat)]
    incoming = [None if each is None else each.cpu() for each in rest[:3]]

    def differentiate():
        leaves = [each.requires_grad_() for each in inputs]
        pairs = zip(_on_host(*leaves, weights, stride, rest[3:]), incoming, strict=True)
        total = sum((result * each).sum() for result, each in pairs if each is not None)
        return torch.autograd.grad(total, leaves)

    with ThreadPoolExecutor() as thread:  # autograd is switched off on this one
        *others, of_flat = (each.to(x.device) for each in thread.submit(differentiate).result())
    parts = of_flat.split([weight.numel() for weight in weights])
    return *others, [part.view(each.shape) for part, each in zip(parts, weights, strict=True)]
