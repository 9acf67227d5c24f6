"""Runs under QEMU: arm_peer.py MODEL INPUT.npy OUTPUT.npy. It marks one warm inference."""

import os
import sys

import numpy as np

model, x = sys.argv[1], np.load(sys.argv[2])
if model.endswith(".tflite"):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model, num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(source["index"], x.transpose(0, 2, 3, 1).copy())

    def infer() -> np.ndarray:
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])
else:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def infer() -> np.ndarray:
        return session.run(None, {"x": x})[0]


infer()
os.getppid()
y = infer()
os.getppid()
np.save(sys.argv[3], y)
