"""Giving a result that was computed outside autograd a gradient of our own.

A ``PyLayer`` would be the plain way, but its node crashes the process in a second ``backward``
after ``retain_graph=True``. So the graph is made of Paddle's own nodes that move no data, with
hooks that put our gradients in the place of theirs.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import paddle
from paddle import Tensor, _C_ops

Backward = Callable[[Tensor], list[Tensor]]


def requiring_grad(*tensors: Tensor | None) -> list[Tensor]:
    """Those of the tensors that need a gradient now."""
    if not paddle.is_grad_enabled():
        return []
    return [tensor for tensor in tensors if tensor is not None and not tensor.stop_gradient]


@contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    learning = [parameter for parameter in parameters if not parameter.stop_gradient]
    try:
        for parameter in learning:
            parameter.stop_gradient = True
        yield
    finally:
        for parameter in learning:
            parameter.stop_gradient = False


@contextmanager
def interruptible() -> Iterator[None]:
    """Around a backward pass, in which Paddle turns Ctrl-C into an error of another type."""
    try:
        yield
    except Exception as error:
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


def node_name(node: Any) -> str:
    """``Relu`` for the node of a ReLU."""
    return node.name().partition("GradNode")[0]


def earlier_nodes(node: Any) -> list[Any]:
    """For each operand of a node's op, its node or ``None``."""
    return [] if node.name() == "GradNodeAccumulation" else node.next_functions


def fresh_node(x: Tensor) -> Tensor:
    """A copy of ``x`` with a node of its own, and no history."""
    with paddle.enable_grad():
        leaf = x.detach()
        leaf.stop_gradient = False
        return leaf.clone()


def without_saved_tensors() -> AbstractContextManager[None]:
    """For a graph that is only read: it then takes no more memory than inference does."""
    return paddle.autograd.saved_tensors_hooks(lambda x: 0, lambda _: None)


def with_gradient_of(y: Tensor, x: Tensor) -> Tensor:
    """The values of ``y``, whose gradient goes to ``x`` unchanged."""
    view = _C_ops.reshape(x, x.shape)
    y._share_underline_tensor_to(view)
    return view


def with_gradients(
    y: Tensor,
    x: Tensor,
    sources: Sequence[Tensor],
    backward: Backward,
    curved_op: str | None = None,
) -> Tensor:
    """The values of ``y``, an elementwise function of ``x`` and of some small parameters.

    ``sources`` is ``requiring_grad(x, *parameters)``, and ``backward`` returns a gradient for each.
    Its second derivative is zero, unless it is a ``curved_op``: then there is none.
    """
    hooks = _Hooks(backward, sources[0] is x, curved_op)
    link = _C_ops.reshape(sources[0], sources[0].shape)
    for parameter in sources[1:]:
        link._register_grad_hook(hooks.hand_on)
        # The link takes the parameter's shape, so that joining the two costs nothing.
        parameter._share_underline_tensor_to(link)
        link = _C_ops.add(link, parameter)
    link._register_grad_hook(hooks.begin)
    y._share_underline_tensor_to(link)
    # One more node, so that the user's own hooks on the result see its true gradient.
    return _C_ops.reshape(link, y.shape)


@functools.cache
def is_as_assumed() -> bool:
    """Whether this Paddle has the private methods and the local variables that are used here."""
    try:
        with paddle.enable_grad():
            works = _probe()
    except Exception:
        works = False
    if not works:
        warnings.warn(
            f"Paddle {paddle.__version__} differs inside from the versions that paddle_qat knows, "
            "so it uses slower ops, with the same results. Look for a newer paddle_qat.",
            stacklevel=2,
        )
    return works


def _probe() -> bool:
    def vector(*values: float) -> Tensor:
        return paddle.to_tensor(values, "float32", paddle.CPUPlace(), stop_gradient=False)

    x, parameter, outer = vector(1, 2), vector(3), vector(5, 7)
    y = with_gradients(
        vector(8, 9).detach(), x, [x, parameter], lambda g: [g.detach() * 2, g.detach()[:1]]
    )
    first = paddle.grad([y], [x], [outer], create_graph=True)[0]
    second = paddle.grad([first.sum()], [outer], allow_unused=True)[0]
    with_gradient_of(y.detach(), y).sum().backward()
    freed = y.detach().clone()
    freed.get_tensor()._clear()
    y.detach()._share_buffer_to(freed)
    found = [each.tolist() for each in (freed, first, second, x.grad, parameter.grad)]
    return found == [[8, 9], [10, 14], [2, 2], [2, 2], [1]]


class _Hooks:
    __slots__ = ("_backward", "_curved_op", "_gradients", "_input_learns")

    def __init__(self, backward: Backward, input_learns: bool, curved_op: str | None) -> None:
        self._backward: Backward | None = backward
        self._input_learns, self._curved_op = input_learns, curved_op

    def begin(self, gradient: Tensor) -> Tensor:
        backward = self._backward
        assert backward is not None, "Paddle refuses a second backward before it gets here."
        # Hooks outlive backward for as long as the user keeps the loss; what they hold need not.
        caller = sys._getframe(1).f_locals
        if not caller.get("retain_graph", True):
            self._backward = None
        self._gradients = backward(gradient)
        if self._input_learns and caller.get("create_graph"):
            if self._curved_op:
                raise RuntimeError(
                    f"{self._curved_op} has no second derivative, in Paddle or here. Leave out "
                    "create_graph=True, or use another activation."
                )
            self._gradients[0] = gradient * backward(paddle.ones_like(gradient))[0].detach()
        return self._gradients.pop()

    def hand_on(self, gradient: Tensor) -> Tensor:
        return self._gradients.pop()
