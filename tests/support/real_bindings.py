"""Check the NVIDIA fakes against the real bindings. .ci/check-bindings runs this for each version, with no GPU.

The other tests run the whole backend on the fakes, so it suffices that the fakes' API is a subset of the real API.
"""

import enum
import inspect
import re

import cuda.bindings
import pytest
import tensorrt_bindings as tensorrt
from cuda.bindings import runtime as cudart

from edgeface.inference.cuda_stream import _REMEDIES, CudaStream
from edgeface.inference.gpu import DeviceError, Gpu
from edgeface.inference.trt_engine_cache import EngineCache, _get_tensorrt_logger
from edgeface.inference.trt_network import _convert_dims_to_tuple
from support import fake_nvidia


def parse_signatures(function, name):
    """Yield a list of (parameter name, has default) for each overload in a compiled function's docstring."""
    for parameter_list in re.findall(rf"^(?:\d+\. )?{name}\((.*?)\)(?: ->|$)", function.__doc__, re.MULTILINE):
        parameters = [parameter for parameter in re.sub(r"\[.*?\]|<.*?>", "", parameter_list).split(", ") if parameter]
        yield [
            (re.split("[:=]", parameter)[0].split()[-1], "=" in parameter)
            for parameter in parameters
            if not parameter.startswith("self")
        ]


def assert_api_subset(fake, real):
    """Assert that each public member of the class `fake` matches one of `real`, and return how many were checked."""
    if issubclass(fake, enum.Enum):
        for member in fake:
            real_member = getattr(real, member.name)
            assert not isinstance(member, int) or int(real_member) == member, member
        return len(fake)
    name_count = 0
    for name, member in vars(fake).items():
        if name.startswith("_") and not (name == "__init__" and fake in fake_nvidia.TENSORRT_CLASSES):
            continue
        real_member, name_count = getattr(real, name), name_count + 1
        if inspect.isclass(member):
            name_count += assert_api_subset(member, real_member)
        elif inspect.isfunction(member):
            fake_parameters = list(inspect.signature(member).parameters)[1:]
            assert any(
                [parameter for parameter, _ in overload[: len(fake_parameters)]] == fake_parameters
                and all(has_default for _, has_default in overload[len(fake_parameters) :])
                for overload in parse_signatures(real_member, name)
            ), f"{fake.__name__}.{name}{fake_parameters} matches none of these signatures:\n{real_member.__doc__}"
        else:
            assert isinstance(real_member, property) or real_member == member, name
    return name_count


def main():
    classes = fake_nvidia.TENSORRT_CLASSES + fake_nvidia.TENSORRT_RETURN_TYPES
    name_count = sum(1 + assert_api_subset(fake, getattr(tensorrt, fake.__name__)) for fake in classes)
    name_count += assert_api_subset(fake_nvidia.Cudart, cudart)
    assert set(_REMEDIES) <= set(cudart.cudaError_t.__members__)

    # Run as much of the backend's own code as is possible without a GPU and NVIDIA's native libraries.
    assert _convert_dims_to_tuple(tensorrt.Dims((1, 2, 3))) == (1, 2, 3)
    logger = _get_tensorrt_logger(tensorrt)
    for name, severity in tensorrt.ILogger.Severity.__members__.items():
        logger.log(severity, name)
    assert list(logger.errors) == ["INTERNAL_ERROR", "ERROR"]
    with pytest.raises(DeviceError, match="does not start on no GPU"):
        EngineCache(tensorrt, Gpu("no GPU", (0, 0), 0, 0, False, (0, 0)))
    with pytest.raises(DeviceError, match=r"CUDA failed: \w.* \(cudaError\w+\)"):
        CudaStream(cudart)
    print(f"TensorRT {tensorrt.__version__}, cuda-bindings {cuda.bindings.__version__}: {name_count} names agree")


if __name__ == "__main__":
    main()
