"""Runs in Larq's own environment: one inference of its Bi-Real-18 for each line of input."""

import sys

import larq_compute_engine
import larq_zoo
import numpy as np

model = larq_zoo.literature.BiRealNet(weights=None)
interpreter = larq_compute_engine.testing.Interpreter(
    larq_compute_engine.convert_keras_model(model),
    num_threads=int(sys.argv[1]),
    use_indirect_bgemm=True,
    use_xnnpack=True,
)
image = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
np.testing.assert_allclose(interpreter.predict(image), model(image), atol=1e-2)
for _ in sys.stdin:
    interpreter.predict(image)
    print("done", flush=True)
