"""What the oldest supported versions lack."""

import pickle

import paddle
import pytest

IS_PADDLE_3_0 = paddle.__version__.startswith("3.0")


def after_paddle_3_0(which):
    return pytest.mark.skipif(IS_PADDLE_3_0, reason=f"Paddle 3.0 {which}")


def case_after_paddle_3_0(which, case):
    return pytest.param(case, marks=after_paddle_3_0(which))


needs_pickling = after_paddle_3_0("cannot pickle a layer")
PICKLED = pytest.param(lambda m: pickle.loads(pickle.dumps(m)), marks=needs_pickling, id="pickled")


def let_modes_chain():
    """The tests write ``model.eval()(x)``, as Paddle lets them after 3.0."""
    if paddle.nn.Layer().train() is None:
        train, evaluate = paddle.nn.Layer.train, paddle.nn.Layer.eval
        paddle.nn.Layer.train = lambda self, mode=True: (train if mode else evaluate)(self) or self
        paddle.nn.Layer.eval = lambda self: evaluate(self) or self
