"""Run one ONNX node of any domain on Treadle and on ONNX Runtime."""

import copy

import numpy as np
import onnxruntime
from onnx import helper

import treadle


class OneNode:
    """A model of one node, whose inputs are all fed. None skips an input or an attribute.

    `outputs` is their number, or says for each whether it is wanted.
    """

    def __init__(self, domain, op, *inputs, outputs=1, version=1, **attributes):
        names = ["" if x is None else f"x{k}" for k, x in enumerate(inputs)]
        self.feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        results = [f"y{k}" if is_wanted else "" for k, is_wanted in enumerate(wanted)]
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        node = helper.make_node(op, names, results, domain=domain, **attributes)
        made = [helper.make_empty_tensor_value_info(name) for name in results if name]
        if op == "MultiHeadAttention" and len(made) == 4:  # ONNX Runtime infers no type for it
            made[3].type.tensor_type.elem_type = infos[0].type.tensor_type.elem_type
        opsets = [helper.make_opsetid(*pair) for pair in {domain: version, "": 16}.items()]
        graph = helper.make_graph([node], "test", infos, made)
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def expected(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        return session.run(None, self.feeds)

    def load(self, backend="reference", **options):
        """With every axis left open."""
        model = copy.deepcopy(self.model)
        for info in model.graph.input:
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
        return treadle.load(model, backend=backend, **options)

    def run(self, **options):
        return [*self.load(**options).run(self.feeds).values()]

    def kernels(self, **options):
        """The labels of the kernels that it gets on the CPU."""
        lowered = self.load("cpu", **options).lower(self.feeds)
        return [kernel.ir.label for kernel in lowered.kernels]

    def check(self, expected=None, **options):
        """Compare with ONNX Runtime, or with given arrays where its CPU kernels lack the form."""
        expected = self.expected() if expected is None else expected
        for got, want in zip(self.run(**options), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True)
