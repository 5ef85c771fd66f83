"""What a model returns in training, where its ending chooses and so has no gradient."""

from __future__ import annotations

from .model import Block, Instruction, Several, Slot, Stored, slots_in

_CHOICES = ("argmax", "argmin", "argsort", "matrix_nms", "multiclass_nms3", "nms", "topk")
_WITHOUT_GRADIENT = (
    *("shape", "shape64", "numel", "nonzero", "full_like", "empty_like", "full_batch_size_like"),
    *("equal", "not_equal", "greater_than", "greater_equal", "less_than", "less_equal"),
    *_CHOICES,
)


def before_ending(block: Block) -> Several | None:
    """Each output that comes of a choice gives way to the learned tensors that go into it.

    A choice that a layer with weights follows, such as DETR's of its queries, is no ending.
    """
    feeds_weights: set[int] = set()
    for step in reversed(block._instructions):
        if _has_weights(block, step) or not feeds_weights.isdisjoint(step.results):
            feeds_weights.update(_reads(step))
    learned: set[int] = set()
    sources: dict[int, tuple[int, ...]] = {}
    """For each result of the ending, what went into it."""
    for step in block._instructions:
        reads = _reads(step)
        is_choice = step.op in _CHOICES and not step.is_layer
        begins = is_choice and feeds_weights.isdisjoint(step.results) and learned & {*reads}
        if begins or any(number in sources for number in reads):
            found = (x for n in reads for x in sources.get(n, [n] if n in learned else []))
            sources |= dict.fromkeys(step.results, tuple(dict.fromkeys(found)))
        elif _has_weights(block, step) or (learned & {*reads} and step.op not in _WITHOUT_GRADIENT):
            learned.update(step.results)
    outputs = block._outputs.items
    chosen = [isinstance(y, Slot) and y.number in sources for y in outputs]
    if not any(chosen):
        return None
    groups = (map(Slot, sources[y.number]) if own else [y] for y, own in zip(outputs, chosen))
    return Several(list(dict.fromkeys(y for group in groups for y in group)))


def _reads(step: Instruction) -> list[int]:
    return [slot.number for slot in slots_in(step.arguments)]


def _has_weights(block: Block, step: Instruction) -> bool:
    if step.is_layer:
        return any(not p.stop_gradient for p in getattr(block, step.op).parameters())
    return any(isinstance(x, Stored) and x.key in block._parameters for x in step.arguments)
