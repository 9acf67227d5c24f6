"""Every method on a device with CUDA's rules. It computes as the CPU does, so results compare."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpu_jobs
import numpy as np
import pytest
import stand_in_gpu
from stand_in_gpu import DEVICE

from qcompile import ir
from qcompile.methods import METHODS
from qcompile.training import train
from support import assert_agree, image_folders, tiny_recipe

OPTIONS = {
    "distill": ":teacher=teacher,features=1",
    "cibcnn": ":every=2,episodes=1",
    "groupnet": ":branches=2",
    "ebc": ":every=2",
}


@pytest.fixture(scope="module")
def on_gpu():
    """Calls a function in a process that has the stand-in GPU."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, stand_in_gpu.install) as process:
        yield lambda *call: process.submit(*call).result()


def test_the_stand_in_refuses_mixed_devices(on_gpu):
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(gpu_jobs.mix_devices, DEVICE)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.sweep
def test_every_method_trains_resumes_and_freezes(name, on_gpu):
    settings = {"model": "cnn:width=2", "data": image_folders("data", side=8, count=3), "steps": 3}
    settings |= {"batch_size": 4, "validation": 2, "test": False, "optimizer": "sgd"}
    if name == "distill":
        train(tiny_recipe("float", **settings), "teacher")
    method = name + OPTIONS.get(name, "")
    recipe = tiny_recipe(method, **settings, device=DEVICE)
    on_gpu(gpu_jobs.train_in_two_sittings, Path.cwd(), recipe, "gpu")
    on_cpu = train(tiny_recipe(method, **settings, device="cpu"), "cpu").graph()
    x = np.random.default_rng(0).normal(size=(4, *on_cpu.input_shapes[0])).astype(np.float32)
    assert_agree(ir.load("gpu")(x), on_cpu(x))


@pytest.mark.parametrize("name", ["groupnet", "lqnet", "pmf", "admm", "cibcnn", "ebc", "aux"])
def test_a_model_may_be_on_the_device_before_it_is_prepared(name, on_gpu):
    methods = [name + OPTIONS.get(name, "")]
    assert_agree(on_gpu(gpu_jobs.own_loop, DEVICE, methods), gpu_jobs.own_loop("cpu", methods))


@pytest.mark.parametrize("teacher", ["plain", "prepared"])
def test_a_teacher_on_the_cpu_teaches_features(teacher, on_gpu):
    expected = gpu_jobs.own_loop("cpu", ["xnor"], teacher)
    assert_agree(on_gpu(gpu_jobs.own_loop, DEVICE, ["xnor"], teacher), expected)
