"""`Fp8Experts`: the stacked experts of transformers' mixture-of-experts layers, in FP8."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mmaemu.torch.fp8_module import Fp8Module, checked_settings
from mmaemu.torch.linear import Fp8Linear, as_fp8_linear

Projection = Callable[[Tensor], Tensor]
PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")
_SETTINGS = tuple(checked_settings())


class Fp8Experts(Fp8Module):
    """Each expert's gate, up and down projection is an `Fp8Linear`'s call on the tokens that were routed to it.

    Frozen, it holds those layers, named as in published checkpoints: "0.gate_proj" and so on. Otherwise it keeps its
    stacked parameters. The class is mixed into the model's own, which supplies the activation.
    """

    mixes_tokens = True  # the number of tokens that an expert gets can change its call's split

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]

    @property
    def frozen(self) -> bool:
        return self.down_proj is None

    def freeze(self) -> Self:
        """For inference: quantise the weights once and keep only their FP8 form."""
        if not self.frozen:
            settings = {name: getattr(self, name) for name in _SETTINGS}
            experts = [{name: part.layer(settings).freeze() for name, part in each.items()} for each in parts_of(self)]
            self.hold(experts)
        return self

    def hold(self, experts: list[dict[str, Fp8Linear]]) -> None:
        """Freeze with these layers."""
        for stack in stacks_of(self):
            self.register_parameter(stack, None)
            if self.has_bias:
                self.register_parameter(f"{stack}_bias", None)
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers).train(self.training))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, top_k = top_k_index.shape
        if not tokens:
            return hidden_states.clone()
        chosen, order = top_k_index.flatten().sort(stable=True)
        numbers, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))  # type: ignore[no-untyped-call]
        inputs = _moved(hidden_states.repeat_interleave(top_k, 0), order.argsort()).split(counts)  # type: ignore[no-untyped-call]
        rows = torch.cat([self._expert(each, x) for each, x in zip(self._projections(numbers), inputs, strict=True)])
        model: Any = self
        if getattr(self, "has_post_expert_norm", False):
            rows = model._apply_post_expert_norm(rows, chosen)
        weighted = _moved(rows, order).view(tokens, top_k, -1) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _projections(self, numbers: list[int]) -> Iterator[Any]:
        if self.frozen:
            return (self._modules[str(number)] for number in numbers)

        def projection(part: Part) -> Projection:
            return lambda x: self._linear(x, part.weight, part.bias, len(part.weight))

        return ({name: projection(part) for name, part in each.items()} for each in parts_of(self, numbers))

    def _expert(self, layers: dict[str, Projection], x: Tensor) -> Tensor:
        model: Any = self
        if not self.has_gate:
            return layers["down_proj"](model.act_fn(layers["up_proj"](x)))
        halves = [layers["gate_proj"](x), layers["up_proj"](x)]
        gate_up = torch.stack(halves, 1 if self.is_concatenated else 2).flatten(1)
        return layers["down_proj"](model._apply_gate(gate_up))

    def extra_repr(self) -> str:
        return ", ".join(self._shown_settings(frozen=self.frozen or None))


def _moved(rows: Tensor, places: Tensor) -> Tensor:
    """Unlike indexing, this has a backward pass without atomic sums, so that ops="all" can reproduce it."""
    return torch.zeros_like(rows).index_copy_(0, places, rows)


class Part(NamedTuple):
    """One projection of one expert: views of the stacks, with the weight as [outputs, inputs]."""

    weight: Tensor
    bias: Tensor | None

    def layer(self, settings: dict[str, Any]) -> Fp8Linear:
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.out_features, layer.in_features = self.weight.shape
        layer.weight = nn.Parameter(self.weight.detach())
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return as_fp8_linear(layer, settings)


def stacks_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def parts_of(experts: Any, numbers: list[int] | None = None) -> Iterator[dict[str, Part]]:
    """The projections of these experts. One `unbind` serves all, so that a backward pass fills each stack once."""

    def apart(rows: Tensor, count: int) -> Any:
        if experts.is_concatenated:
            return torch.unflatten(rows, 0, (count, -1)).unbind(0)
        return torch.unflatten(rows, 0, (-1, count)).unbind(1)

    weights, biases = {}, {}
    for stack in stacks_of(experts):
        weight = getattr(experts, stack)
        weights[stack] = (weight.mT if experts.is_transposed else weight).unbind()
        biases[stack] = getattr(experts, f"{stack}_bias").unbind() if experts.has_bias else None
    for number in range(len(weights["down_proj"])) if numbers is None else numbers:
        parts: dict[str, Part] = {}
        for stack, bias in biases.items():
            names = PARTS[stack]
            own_biases = [None] * len(names) if bias is None else apart(bias[number], len(names))
            parts |= dict(zip(names, map(Part, apart(weights[stack][number], len(names)), own_biases), strict=True))
        yield parts


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, and holds them all as plain stacks."""
    if isinstance(module, Fp8Experts) or not all(hasattr(module, name) for name in _INTERFACE):
        return False
    stacks = (module._parameters.get(name) for name in stacks_of(module))
    whole = not getattr(module, "_is_expert_parallel", False)
    return whole and all(type(stack) is nn.Parameter and stack.dim() == 3 and stack.itemsize > 1 for stack in stacks)


def as_fp8_experts(module: Any, settings: dict[str, Any]) -> Fp8Experts:
    """Change a module that `is_experts`, in place."""
    module.__class__ = _mixed_into(module.__class__)
    vars(module).update(settings)
    return module


@cache
def _mixed_into(own: type) -> type:
    return type(f"Fp8{own.__name__}", (Fp8Experts, own), {})


def _blank(own: type) -> Any:
    return object.__new__(_mixed_into(own))
