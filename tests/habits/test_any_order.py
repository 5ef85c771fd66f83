"""Whatever is done to a model, in whatever order, the exported file computes what it does."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import paddle
from helpers import assert_same, batch_norm, conv, images, relative_error, state_of, train
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from paddle import nn

import paddle_qat
from paddle_qat.preprocess import PACT

OPTIONS = [
    {},
    {"target": "onnxruntime"},
    {"weight_bits": 4, "activation_bits": 4},
    {"recipe": "tensorflow"},
    {
        "target": "onnxruntime",
        "weight_bits": 5,
        "act_preprocess_layer": PACT(None),
        "quant_delay": 1,
    },
]


class Workflow(RuleBasedStateMachine):
    has_ranges = False

    def build(self):
        layers = conv(), batch_norm(), nn.Hardswish(), conv(), nn.ReLU(), nn.Flatten()
        return paddle_qat.quantize(
            nn.Sequential(*layers, nn.Linear(256, 3)), self.x, **self.options
        )

    @initialize(options=st.sampled_from(OPTIONS))
    def begin(self, options):
        paddle.seed(0)
        np.random.seed(0)
        self.options, self.x, self.labels = options, images(32), paddle.randint(0, 3, [32])
        self.model = self.build()
        self.saved = state_of(self.model)

    def output(self):
        with paddle.no_grad():
            return self.model.eval()(self.x).numpy()

    @rule()
    def train(self):
        optimizer = paddle.optimizer.Adam(1e-3, parameters=self.model.parameters())
        train(self.model.train(), self.x, self.labels, 1, optimizer)
        self.has_ranges = True

    @rule()
    def calibrate(self):
        paddle_qat.calibrate(self.model, [self.x])
        self.has_ranges = True

    @precondition(lambda self: self.has_ranges)
    @rule()
    def evaluate(self):
        assert_same(self.output(), self.model(self.x))

    @precondition(lambda self: self.has_ranges)
    @rule()
    def copy_while_disabled(self):
        expected = self.output()
        with paddle_qat.disabled(self.model):
            self.model = copy.deepcopy(self.model)
        assert_same(self.output(), expected)

    @rule()
    def save(self):
        self.saved = state_of(self.model)

    @rule(share=st.sampled_from([0.5, 0.99]))
    def average_with_saved(self, share):
        now = state_of(self.model)
        self.model.set_state_dict({k: share * self.saved[k] + (1 - share) * now[k] for k in now})

    @precondition(lambda self: self.has_ranges)
    @rule()
    def load_into_a_new_model(self):
        expected, state = self.output(), self.model.state_dict()
        self.model = self.build()
        paddle_qat.load_state_dict(self.model, state)
        assert_same(self.output(), expected)

    @precondition(lambda self: self.has_ranges)
    @rule()
    def freeze(self):
        paddle_qat.freeze(self.model)

    @precondition(lambda self: self.has_ranges)
    @rule()
    def export(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "m.onnx"
            result = paddle_qat.export(self.model, path, [self.x], signed_weights=False)
            session = onnxruntime.InferenceSession(path)
        shipped = session.run(None, {session.get_inputs()[0].name: self.x.numpy()})[0]
        expected = self.output()
        assert not result.float_layers
        assert np.mean(np.abs(shipped - expected) < 1e-3) > 0.6
        assert relative_error(shipped, expected) < 0.03
        with paddle_qat.disabled(
            self.model
        ):  # Ranges that had collapsed would ship faithfully too.
            assert relative_error(shipped, self.output()) < 0.6

    def teardown(self):
        if self.has_ranges:
            self.export()


TestAnyOrder = Workflow.TestCase
TestAnyOrder.settings = settings(settings.default, max_examples=20, stateful_step_count=10)
