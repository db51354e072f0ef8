"""Finds the saved tensors that are cheaper to compute again than to spill.

A product or an activation function is often saved beside its own operands. In a Llama those are a
third of all saved bytes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from overspill.core import torch_internals
from overspill.core.model.saved import Recipe, Remade, Saved
from overspill.core.torch_internals import has_storage, version_of

# By the class of the node: its operator, and the number of operands.
_OPERATORS: dict[type, tuple[Callable[..., torch.Tensor], int]] = {
    torch_internals.MulNode: (torch.mul, 2),
    torch_internals.SiluNode: (torch.nn.functional.silu, 1),
    torch_internals.GeluNode: (torch.nn.functional.gelu, 1),
}


class Recipes:
    """For one forward pass, on a CPU. The graph only suggests a recipe, since `.data` and native
    code write without a trace. So each is tried, and a GPU would have to wait for the verdict."""

    def __init__(self) -> None:
        self._by_node: dict[int, list[weakref.ref[Saved]]] = {}  # by its sequence number

    def note(self, saved: Saved, tensor: torch.Tensor) -> None:
        """The newest node is saving the tensor."""
        saver = torch_internals.next_node_number() - 1
        self._by_node.setdefault(saver, []).append(weakref.ref(saved))
        base = torch_internals.base_of(tensor)
        result = tensor if base is None else base
        node = result.grad_fn
        if (found := _OPERATORS.get(type(node))) is not None:
            maker = torch_internals.number_of_node(node)
            if maker != saver and len(operands := self._by_node.get(maker, [])) == found[1]:
                saved.recipe = Recipe(found[0], operands, result.shape)


def operands_memory(saved: Saved | None) -> list[torch.UntypedStorage]:
    operands = (each() for each in saved.recipe.operands) if saved and saved.recipe else ()
    values = (each.value for each in operands if each is not None)
    return [x.untyped_storage() for x in values if type(x) is torch.Tensor and has_storage(x)]


def remake(saved: Saved, spilled: set[Saved], small_bytes: int) -> Remade | None:
    """None unless the tensor's recipe gives the same bits. Its operands must be small, or among
    those that are about to be `spilled`: any other could change before the backward pass."""
    tensor = saved.value
    if saved.recipe is None or not isinstance(tensor, torch.Tensor):
        return None
    if torch_internals.has_modes_besides_device():  # which the backward pass would lack
        return None
    operands: list[Saved] = []
    for reference in saved.recipe.operands:
        operand = reference()
        if operand is None or type(value := operand.value) is not torch.Tensor:
            return None
        if version_of(value) != operand.version or value.layout is not torch.strided:
            return None
        if operand not in spilled and value.nbytes >= small_bytes:
            return None
        operands.append(operand if operand in spilled else Saved(value.detach().clone()))
    values = [each.unpack() for each in operands]
    try:
        with torch.no_grad():
            for each in values:
                each.expand(saved.recipe.shape)
            made = saved.recipe.operator(*values)
    except RuntimeError:  # another node has saved these, after the recipe's node was made
        return None
    is_same = torch.equal(_words_of(made), _words_of(tensor))
    return Remade(saved.recipe.operator, operands) if is_same else None


def _words_of(tensor: torch.Tensor) -> torch.Tensor:
    memory = tensor.untyped_storage()
    dtype = torch.uint8 if memory.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory)
