"""A stand-in for a GPU: it computes on the CPU, but refuses what CUDA refuses.

Tensors of two devices may not meet in one op, unless the CPU's has no axes or is an index. A CPU
generator cannot draw on the device, and its tensors have no NumPy view.

PyTorch cannot forget a device, so `install` is for a process of its own.
"""

from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

NAME, DEVICE = "gpu", "gpu:0"
COPIES = {"copy_", "_to_copy"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
JOINS = {"cat", "stack"}


class DeviceTensor(torch.Tensor):
    """Says that it is on the device, and keeps its values in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = DeviceTensor(self.host.clone())
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def tolist(self):
        return self.host.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert a {NAME} tensor to NumPy")
        return self.host.numpy()


def _on_device(x):
    return isinstance(x, DeviceTensor)


def _host(x):
    return x.host if _on_device(x) else x


def _names_device(kwargs):
    return kwargs.get("device") is not None and torch.device(kwargs["device"]).type == NAME


def _check_devices(op, args, tensors):
    name = op.overloadpacket.__name__
    if name in COPIES:
        return
    if name in INDEXING and _on_device(args[0]):
        tensors = [x for x in args[2:] if torch.is_tensor(x)]
    for x in tensors:
        is_written = x is args[0] and op._schema.is_mutable
        if not _on_device(x) and (x.dim() or is_written or name in JOINS):
            raise RuntimeError(f"Expected all tensors to be on the same device in {op}")


def _run(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    reads_device = any(map(_on_device, tensors))
    writes_device = _names_device(kwargs) if kwargs.get("device") else reads_device
    if not (reads_device or writes_device):
        return op(*args, **kwargs)
    if op is torch.ops.aten._has_compatible_shallow_copy_type.default:
        return False
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a {NAME} generator in {op}")
    if reads_device:
        _check_devices(op, args, tensors)

    host_args, host_kwargs = tree_map(_host, (args, kwargs))
    if kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    operands = {id(_host(x)): x for x in tensors} if op._schema.is_mutable else {}

    def wrap(result):
        if id(result) in operands:
            return _with_strides_of(result, operands[id(result)])
        return DeviceTensor(result) if writes_device and torch.is_tensor(result) else result

    return tree_map(wrap, op(*host_args, **host_kwargs))


def _with_strides_of(host, tensor):
    """An in-place op may have changed the shape of the CPU tensor inside the wrapper."""
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with no_dispatch():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(host.shape, host.stride())
            torch._C._set_meta_in_tls_dispatch_include(False)
    return tensor


class _Factories(TorchDispatchMode):
    """Catches ops that make a device tensor from none, such as `zeros`."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """Catches tensors made from Python values, which bypass the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_literal = function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0])
        if is_literal and _names_device(kwargs):
            return DeviceTensor(function(*args, **{**kwargs, "device": "cpu"}))
        if function is torch.Tensor.new_tensor and _on_device(args[0]):
            return DeviceTensor(args[0].host.new_tensor(*args[1:], **kwargs))
        is_assignment = function is torch.Tensor.__setitem__ and _on_device(args[0])
        if is_assignment and not torch.is_tensor(args[2]):
            args = (*args[:2], DeviceTensor(torch.tensor(args[2], dtype=args[0].dtype)))
        return function(*args, **kwargs)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _keeping_parameters(apply):
    """On CUDA, `Module.to` keeps each parameter's identity, and an optimizer relies on that."""

    def swapping(*args, **kwargs):
        with mock.patch.object(torch.__future__, "_swap_module_params_on_conversion", True):
            return apply(*args, **kwargs)

    return swapping


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    nn.Module._apply = _keeping_parameters(nn.Module._apply)
    _Factories().__enter__()
    _Literals().__enter__()
