"""Walks the graph before each backward pass, and hooks the nodes that make weights' gradients."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from overspill import _native
from overspill.core import torch_internals
from overspill.core.paging import held_gradients, patching, rank_gradients, tiled_operators
from overspill.core.paging.direct_gradients import (
    Destination,
    Scratch,
    drop_added,
    redirect,
    take_turn,
    unmark,
)
from overspill.core.paging.shared_gradients import page_first
from overspill.core.paging.tensor import PagedTensor, storage_of
from overspill.core.paging.view import View
from overspill.core.ranks.job import current_job
from overspill.core.store import Runtime
from overspill.core.torch_internals import (
    AddmmNode,
    CastNode,
    EmbeddingNode,
    GroupedMmNode,
    LeafNode,
    MmNode,
    SwapNode,
    TransposeNode,
)

Edge = tuple[Any, int]  # a node of the graph, and the position of one of its results
Edges = dict[Any, list[Edge]]

# The nodes that make a weight's gradient in one operator, and which result the gradient is.
_MAKERS = {(MmNode, 1), (AddmmNode, 2), (EmbeddingNode, 0), (CastNode, 0)}
_TILED_MAKERS = {(MmNode, 1), (AddmmNode, 2), (EmbeddingNode, 0), (GroupedMmNode, 1)}

# For each thread in a backward pass: the wrapper that started the pass, and from inside which pass.
_started_by: dict[int, tuple[object, int]] = {}


def with_gradient_hooks(autograd_engine: Any) -> Any:
    return torch_internals.wrap_autograd_engine(autograd_engine, _hooking)


def _hooking(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @torch_internals.hidden_from_compiler
    def run(tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        thread, caller = threading.get_ident(), torch_internals.backward_pass_id()
        outer = _started_by.get(thread)
        if outer is not None and outer[0] is not run and outer[1] == caller:
            return run_backward(tensors, *args, **kwargs)  # a newer wrapper has hooked this pass
        patching.mend()
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
        accumulates = kwargs.get("accumulate_grad", False)
        try:
            _started_by[thread] = run, caller
            with contextlib.ExitStack() as stack:
                step = current_job().step
                if not (torch_internals.is_in_backward() or (step and step.averages_at_its_end)):
                    stack.enter_context(held_gradients.keeping_aliases())
                _hook_graph(tensors, inputs, stack, accumulates=accumulates)
                return run_backward(tensors, *args, **kwargs)
        finally:
            if outer is None:
                _started_by.pop(thread, None)
            else:
                _started_by[thread] = outer

    return run


@torch_internals.hidden_from_compiler
def sink_gradient(parameter: PagedTensor) -> None:
    """The hook that runs when a paged weight has got a gradient."""
    if not _started_by and torch_internals.is_in_backward():
        patching.mend()
        if current_job().group.size > 1:
            raise _native.Error(
                "This backward pass began without Overspill's hooks, so the ranks would not "
                "average its gradients. Start passes with backward() in Python, and do not let "
                "another library restore torch.autograd's attributes in the middle of a step."
            )
    held_gradients.sink(parameter)
    if (step := current_job().step) is not None:
        step.after_part(parameter)


def _hook_graph(
    roots: Sequence[Any], inputs: Sequence[Any], stack: contextlib.ExitStack, *, accumulates: bool
) -> None:
    if not (job := current_job()).runtimes:
        return
    to_leaves, to_relays = _walk(roots)
    sums = job.step.begin_backward() if job.step is not None and accumulates else None
    _prepare(to_leaves, to_relays, stack, sums, accumulates=accumulates)
    # Autograd's thread for a GPU would hear no signal, and may issue no collective.
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))
    if accumulates:
        stack.enter_context(rank_gradients.averaging(job, to_leaves, inputs))


def _prepare(
    to_leaves: Edges, to_relays: Edges, stack: contextlib.ExitStack, sums: Any, *, accumulates: bool
) -> None:
    """`sums` are those of the step, if `accumulate` runs this pass."""
    scratch = Scratch() if sums is None else sums.scratch
    runtimes: dict[_native.Engine, Runtime] = {}
    takes_turns = (step := current_job().step) is not None and step.joins_passes
    for leaf, edges in to_leaves.items():
        weight = leaf.variable
        if not isinstance(weight, PagedTensor):
            continue
        runtime = storage_of(weight).runtime
        runtimes[runtime.engine] = runtime
        # Autocast casts a weight once for all of its uses, whose gradients then meet at the cast.
        at_casts = [to_relays[node] for node, _ in edges if type(node) is CastNode]
        if sums is not None:
            sums.expect(weight)
            for node, _ in _sources(edges, to_relays) if takes_turns else ():
                stack.enter_context(node.register_prehook(functools.partial(take_turn, weight)))
        # A gradient that the user is handed, and may keep, must be a tensor of its own.
        is_ours = accumulates and not torch_internals.gradient_hooks_of(weight)
        if storage_of(weight).is_tiled:
            sources = list(_tiled_sources(edges, to_relays))
            _prepare_tiled(leaf, sources, stack, sums, is_ours=is_ours)
        for junction in (each for each in (edges, *at_casts) if len(each) > 1):
            waiting = [weight]
            is_tied = junction is edges and len(edges) == 2 and not has_users_hooks(weight)
            take_first = sums.divert_first if sums is not None and is_tied else page_first
            for node, position in junction:
                hook = functools.partial(take_first, waiting, position)
                stack.enter_context(node.register_hook(hook))
        if is_ours and weight.is_contiguous() and not storage_of(weight).is_tiled:
            sources = list(_sources(edges, to_relays))
            for node, position in sources:
                if (type(node), position) in _MAKERS:
                    # On a GPU only some steps come here, and all must round alike.
                    may_add = sums is not None and weight.is_cpu and not has_users_hooks(weight)
                    where = Destination(weight, scratch, len(sources) == 1, may_add)
                    stack.enter_context(node.register_prehook(functools.partial(redirect, where)))
                    if may_add:
                        after = functools.partial(drop_added, where, position)
                        stack.enter_context(node.register_hook(after))
                    if type(node) in (AddmmNode, CastNode):
                        stack.enter_context(node.register_hook(unmark))
    for runtime in runtimes.values():
        stack.callback(runtime.flush_timeline)  # the optimizer may not be one of ours
        stack.callback(runtime.meter.end_backward)
        runtime.meter.begin_backward()


def _prepare_tiled(
    leaf: Any, sources: list[Edge], stack: contextlib.ExitStack, sums: Any, *, is_ours: bool
) -> None:
    weight = leaf.variable
    makers = [each for each in sources if (type(each[0]), each[1]) in _TILED_MAKERS]
    if not (
        is_ours and weight.is_contiguous() and storage_of(weight).is_filled_by(View.of(weight))
    ):
        makers = []
    for node, _ in (each for each in sources if each not in makers):
        if not isinstance(node, torch.autograd.function.BackwardCFunction):  # which may use tiles
            tiled_operators.require_room(storage_of(weight), weight.nbytes, node.name())
    may_add = sums is not None and not has_users_hooks(weight)
    is_tied = any(type(node) is EmbeddingNode for node, _ in makers)
    for node, position in makers:
        early = sums if is_tied and type(node) is not EmbeddingNode else None
        where = Destination(weight, Scratch(), len(sources) == 1, may_add, sums=early)
        stack.enter_context(node.register_prehook(functools.partial(redirect, where)))
        stack.enter_context(node.register_hook(functools.partial(drop_added, where, position)))
        if type(node) is AddmmNode:
            stack.enter_context(node.register_hook(unmark))
    if may_add:  # no sink runs for a gradient whose parts have all been added
        stack.enter_context(leaf.register_prehook(functools.partial(_after_added, weight)))


def _after_added(weight: PagedTensor, incoming: tuple[Any, ...]) -> None:
    if incoming[0] is None and (step := current_job().step) is not None:
        step.after_part(weight)


def _tiled_sources(edges: list[Edge], to_relays: Edges) -> Iterator[Edge]:
    """Goes past casts, and past transpositions of the last two dimensions."""
    for edge in edges:
        if edge[0] in to_relays:
            yield from _tiled_sources(to_relays[edge[0]], to_relays)
        else:
            yield edge


def _swaps_last_two(node: Any) -> bool:
    """Of three dimensions. A negative one is saved as unsigned."""
    signed = {each - (each >> 63 << 64) for each in torch_internals.swapped_dims(node)}
    return signed in ({1, 2}, {-2, -1}, {1, -1}, {-2, 2})


def has_users_hooks(parameter: torch.Tensor) -> bool:
    hooks = (torch_internals.accumulation_hooks_of(parameter) or {}).values()
    is_hooked = any(hook is not sink_gradient for hook in hooks)
    return is_hooked or bool(torch_internals.gradient_hooks_of(parameter))


def _sources(edges: list[Edge], to_relays: Edges) -> Iterator[Edge]:
    for edge in edges:
        is_transpose = type(edge[0]) is TransposeNode
        yield from to_relays.get(edge[0], [edge]) if is_transpose else [edge]


def _walk(roots: Sequence[Any]) -> tuple[Edges, Edges]:
    """The edges that lead to each leaf, and to each relay: a transposition or a cast."""
    to_leaves: Edges = defaultdict(list)
    to_relays: Edges = defaultdict(list)
    seen = {root.grad_fn if torch.is_tensor(root) else root.node for root in roots} - {None}
    unvisited: list[Any] = list(seen)
    while unvisited:
        node = unvisited.pop()
        for position, (target, _) in enumerate(node.next_functions):
            kind = type(target)
            if kind is LeafNode:
                to_leaves[target].append((node, position))
            elif target is not None:
                is_swap = kind is SwapNode and _swaps_last_two(target)
                if kind is TransposeNode or kind is CastNode or is_swap:
                    to_relays[target].append((node, position))
                if target not in seen:
                    seen.add(target)
                    unvisited.append(target)
    return to_leaves, to_relays
